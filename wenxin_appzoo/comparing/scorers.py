"""The scorers that `--scorer` names: by type, as JSON, or as a config lists them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.config.block import Origin
from wenxin_appzoo.common.config.sources import read_value
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.registry import SCORERS
from wenxin_appzoo.config import config_as_written
from wenxin_appzoo.evaluation.scorer import ScorerOptions, Scorers

Named = str | os.PathLike[str] | Mapping[str, Any]
TOTAL = "reward"
_FLAG = "--scorer"
_USUAL = ("ExactMatch", "TokenF1")


def named_scorers(named: Sequence[Named]) -> tuple[Scorers | None, list[str]]:
    """With the names of those that a config has as rewards."""
    listed: list[ScorerOptions] = []
    rewards: list[ScorerOptions] = []
    for each in named:
        if isinstance(each, Mapping):
            listed.append(checked(ScorerOptions, dict(each), _FLAG))
        elif (text := os.fspath(each).strip()).startswith("{"):
            listed.append(checked(ScorerOptions, read_value(text, Origin(_FLAG)), _FLAG))
        elif type := _type_called(text):
            listed.append(checked(ScorerOptions, {"type": type}, f"{_FLAG} {text}"))
        else:
            scorers, own = _in_config(text)
            listed, rewards = listed + scorers, rewards + own
    # A config may score with what it also rewards. The reward's weight then counts.
    listed = rewards + [it for it in listed if not any(_is_same(it, own) for own in rewards)]
    if len(rewards) > 1 and any(it.metric == TOTAL for it in listed):
        raise UserError(f"{_FLAG}: '{TOTAL}' is the rewards' total. Give that scorer another name.")
    return Scorers(listed, _FLAG) if listed else None, [it.metric for it in rewards]


def usual_scorers() -> Scorers:
    """For rows that have references."""
    return Scorers([checked(ScorerOptions, {"type": type}) for type in _USUAL], _FLAG)


def _type_called(name: str) -> str | None:
    bare = name.replace("_", "").casefold()
    alike = (type for type in SCORERS.names if type.replace("_", "").casefold() == bare)
    return name if name in SCORERS.names else next(alike, None)


def _in_config(path: str) -> tuple[list[ScorerOptions], list[ScorerOptions]]:
    if not Path(path).is_file():
        raise UserError(
            f"{_FLAG} {path}: this is neither a config file nor one of {', '.join(SCORERS.names)}."
            f"{did_you_mean(path, SCORERS.names)} For a class of your own, add --imports."
        )
    config = config_as_written(path, ())

    def listed(section: str, key: str) -> list[ScorerOptions]:
        block = config.peek(section)
        entries = block.get(key) or []
        if not isinstance(entries, list) or not all(isinstance(it, Mapping) for it in entries):
            raise UserError(f'{block.where(key)}: expected a list, as in [{{"type": "Length"}}].')
        return [checked(ScorerOptions, entry, path) for entry in entries]

    scorers, rewards = listed("trainer", "scorers"), listed("model", "rewards")
    if not (scorers or rewards):
        raise UserError(
            f"{path} has neither trainer.scorers nor model.rewards. Name a scorer's type."
        )
    return scorers, rewards


def _is_same(a: ScorerOptions, b: ScorerOptions) -> bool:
    return vars(a) | {"weight": 1} == vars(b) | {"weight": 1}
