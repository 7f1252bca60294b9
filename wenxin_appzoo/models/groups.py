"""GRPO's groups: from completions and their rewards to the rows that its loss reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from wenxin_appzoo.data.conversations.layout import NO_TARGET
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.models.grpo_options import GrpoOptions

_LEAST_SPREAD = 1e-4  # As in `trl`.
_OF_IMAGES = ("pictures", "picture_sources")


@dataclass
class Group:
    """Those completions of a prompt that have a gradient. It is JSON, for a checkpoint."""

    completions: list[list[int]]
    advantages: list[float]
    divisor: int = 0  # Its part of what the update's loss is divided by.
    log_probs: dict[str, list[float]] = field(default_factory=dict)  # `old` and `reference`.


def make_groups(
    completions: Sequence[Completion], rewards: np.ndarray, options: GrpoOptions
) -> list[Group]:
    """Of a whole update. `rewards` is `[prompts, num_generations]`, with NaN where unscored."""
    advantages = advantages_of(rewards, options.scale_rewards)
    truncated = np.reshape([it.truncated for it in completions], rewards.shape)
    counted = ~(truncated & options.mask_truncated_completions)
    learned = counted & ((advantages != 0) | bool(options.beta))
    groups = []
    for row, chosen in enumerate(map(np.flatnonzero, learned)):
        ids = [list(completions[row * rewards.shape[1] + index].ids) for index in chosen]
        groups.append(Group(ids, advantages[row, chosen].tolist()))
    lengths = np.reshape([len(it.ids) for it in completions], rewards.shape)
    divisors = {
        "grpo": rewards.size,
        "dr_grpo": rewards.size * options.max_completion_length,
        "dapo": int(lengths[counted].sum()),
    }
    groups[int(learned.any(axis=1).argmax())].divisor = divisors[options.loss_type]
    return groups


def advantages_of(rewards: np.ndarray, scale: str) -> np.ndarray:
    """0 for a completion that is unscored, and throughout a group of equal rewards."""
    known = np.ma.masked_invalid(rewards)
    advantages = known - known.mean(axis=1, keepdims=True)
    if scale != "none":
        spread = known.std(axis=1 if scale == "group" else None, ddof=1, keepdims=True)
        advantages /= spread + _LEAST_SPREAD
    return advantages.filled(0) * have_spread(rewards)[:, None]  # A mean of equals may be inexact.


def have_spread(rewards: np.ndarray) -> np.ndarray:
    """For each group, whether its rewards differ."""
    return np.ma.masked_invalid(rewards).ptp(axis=1).filled(0) > 0


def group_rows(prompts: Examples, groups: Sequence[Group]) -> Examples:
    """A row for each group that has a completion. Each branch begins on the prompt's last token."""
    rows, images = [], {name: prompts.rows(name) for name in _OF_IMAGES if name in prompts.names}
    for index, (prompt, group) in enumerate(zip(prompts.each("input_ids"), groups, strict=True)):
        if completions := group.completions:
            trunk = prompt[:-1]
            branches = [[prompt[-1], *ids[:-1]] for ids in completions]
            row = {
                "input_ids": np.concatenate([trunk, *branches]),
                "targets": np.concatenate([np.full(len(trunk), NO_TARGET), *completions]),
                "branches": [it for ids in completions for it in (len(trunk), len(ids))],
                "advantages": group.advantages,
                "divisor": group.divisor,
            }
            rows.append(row | group.log_probs | {name: it[index] for name, it in images.items()})
    return Examples.of(rows) if rows else Examples({})


def idle_row() -> Examples:
    """Two tokens with no advantage. With them AdamW still steps, on its momentum, as in `trl`."""
    return group_rows(Examples.of([{"input_ids": [0, 0]}]), [Group([[0]], [0.0], 1)])
