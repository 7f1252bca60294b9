"""GRPO's source of batches: completions that are sampled from the live weights, and scored."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.batching import BatchPlan
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.bootstrap import Columns
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorers
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.models.groups import Group, group_rows, have_spread, idle_row, make_groups
from wenxin_appzoo.training.callbacks.scoring import Scoring
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.options import CallbackOptions, TrainerOptions
from wenxin_appzoo.training.reference_policy import ReferencePolicy

_SHOWN = 200  # Characters of a sample.


class Rollouts(Scoring):
    """Its state has the `groups` that further iterations need, and the `sums` for the log."""

    def __init__(self, options: CallbackOptions, job: Job) -> None:
        super().__init__(options, job)
        self._grpo = grpo = job.model.options
        self._rewards = Scorers(grpo.rewards, "model.rewards")
        self.scorers.by_name = self._rewards.by_name | self.scorers.by_name
        length = grpo.max_completion_length
        self.generation = job.options.generation.settings(length, job.options.random_seed)
        self._sampling = Generation(
            max_new_tokens=length, temperature=grpo.temperature, top_p=grpo.top_p, top_k=grpo.top_k
        )
        self._reference: ReferencePolicy | None = None
        self.state = {"groups": [], "sums": {}, "samples": [], "completions": 0, "tokens": 0}

    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        return job.model.options.on_policy

    def prepare(self, checkpoint: Path | None, plan: BatchPlan | None, steps: int) -> None:
        super().prepare(checkpoint, plan, steps)
        if plan and self._grpo.beta:
            self._reference = ReferencePolicy(self.job, checkpoint)

    def batches_for_update(self, batches: list[Examples], step: int) -> list[Examples]:
        iterations, prompts = self._grpo.num_iterations, Examples.joined(batches)
        groups = [Group(**it) for it in self.state["groups"]]
        if step % iterations == 0 or len(groups) != len(prompts):  # As after `allow_changes`.
            groups = self._sample(prompts, step)
            if iterations > 1:
                self._add_log_probs("old", batches, groups)
            if self._reference:
                with self._reference.in_place():
                    self._add_log_probs("reference", batches, groups)
        self.state["groups"] = list(map(asdict, groups)) if (step + 1) % iterations else []
        rows = _rows_by_batch(batches, groups)
        return rows if any(rows) else [idle_row(), *rows[1:]]

    def named(self, scores: np.ndarray) -> Columns:
        rewards = scores[:, : len(self._rewards.by_name)]
        total = {"reward": self._rewards.total(rewards)} if rewards.shape[1] else {}
        return total | dict(zip(self.scorers.by_name, scores.T, strict=False))

    def metrics(self, training: bool) -> dict[str, Any]:
        if not (training and (sums := self.state["sums"])):
            return {}
        self.state["sums"], scores = {}, {}
        for name, (count, total, squares) in sums.items():
            scores[name] = total / count if count else math.nan
            if name in ("reward", *self._rewards.by_name):
                variance = (squares - total * scores[name]) / (count - 1) if count > 1 else math.nan
                scores[f"{name}_std"] = math.sqrt(max(variance, 0))
        if scores["frac_reward_zero_std"] == 1:
            _warn_of_equal_rewards()
        for sample in self.state["samples"]:
            log.info(
                f"  reward {sample['reward']:.4g}: {sample['prompt']!r} -> {sample['reply']!r}"
            )
        return scores | {"samples": self.state["samples"]}

    def on_save(self, folder: Path) -> None:
        if self._reference:
            self._reference.save(folder)

    def summary(self) -> dict[str, Any]:
        return {"completions": self.state["completions"], "completion_tokens": self.state["tokens"]}

    def _sample(self, prompts: Examples, step: int) -> list[Group]:
        """A completion's seed depends on its place in the update, and not on any rank or batch."""
        shape = len(prompts), self._grpo.num_generations
        entropy = np.random.SeedSequence([self.job.options.random_seed, step])
        seeds = entropy.generate_state(math.prod(shape), np.uint64).reshape(shape)
        completions, scores = self.generate(prompts, self._sampling, self._rewards, seeds)
        by_name = self.named(scores)
        rewards = by_name["reward"].reshape(shape)
        groups = make_groups(completions, rewards, self._grpo)
        if not (step or have_spread(rewards).any()):
            _warn_of_equal_rewards()
        if self._grpo.mask_truncated_completions and all(it.truncated for it in completions):
            log.warning(
                "Every completion was truncated, and so masked. Raise max_completion_length."
            )
        self._note(completions, rewards, by_name)
        return groups

    def _note(self, completions: list[Completion], rewards: np.ndarray, by_name: Columns) -> None:
        lengths = [len(it.ids) for it in completions]
        logged: dict[str, Any] = by_name | {
            "frac_reward_zero_std": ~have_spread(rewards),
            "unscored": np.isnan(list(by_name.values())).any(axis=0),
            "completion_length": lengths,
            "truncated": [it.truncated for it in completions],
        }
        for name, values in logged.items():
            known = np.ma.masked_invalid(np.array(values, float)).compressed()
            sums = np.add(self.state["sums"].get(name, 0), [len(known), known.sum(), known @ known])
            self.state["sums"][name] = sums.tolist()
        self.state["samples"] = _best_and_worst(completions, rewards)
        self.state["completions"] += len(completions)
        self.state["tokens"] += sum(lengths)

    def _add_log_probs(self, name: str, batches: list[Examples], groups: list[Group]) -> None:
        """Those that the weights give now, in the micro-batches of the update."""
        if not (rows := list(filter(None, _rows_by_batch(batches, groups)))):
            return
        data, own = Examples.joined(rows), {}
        numbers = np.split(
            np.arange(len(data)), np.cumsum([len(it) for it in rows[:-1]], dtype=int)
        )

        def note(_: Examples, at: np.ndarray, outputs: Any) -> None:
            own[int(at[0])] = outputs.tolist()

        list(self.job.parallel.eval_batches(data, numbers, note))
        parts = sorted(part for of_rank in self.ranks.gather(own) for part in of_rank.items())
        values = (value for _, part in parts for value in part)
        for group in groups:
            group.log_probs[name] = list(islice(values, sum(map(len, group.completions))))


def _rows_by_batch(batches: Sequence[Examples], groups: Sequence[Group]) -> list[Examples]:
    remaining = iter(groups)
    return [group_rows(batch, list(islice(remaining, len(batch)))) for batch in batches]


def _best_and_worst(completions: Sequence[Completion], rewards: np.ndarray) -> list[dict[str, Any]]:
    """Of the group whose rewards differ most."""
    known = np.ma.masked_invalid(rewards)
    row = int(known.ptp(axis=1).argmax())
    picked = dict.fromkeys([known[row].argmax(), known[row].argmin()] if known.count() else [])
    return [
        {
            "prompt": (it := completions[row * rewards.shape[1] + at]).prompt[-1]["content"][
                -_SHOWN:
            ],
            "reply": it.text[:_SHOWN],
            "reward": float(rewards[row, at]),
        }
        for at in picked
    ]


def _warn_of_equal_rewards() -> None:
    log.warning(
        "No group's rewards differed, so nothing could be learned from them. Unless the task is "
        "solved, add a reward for partial success, raise num_generations or the temperature, or "
        "start from an SFT run."
    )
