"""A user's reward function, called as `trl` calls it."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.common.errors import UserError, did_you_mean, one_line
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import import_user_module, register
from wenxin_appzoo.data.conversations.turns import are_messages
from wenxin_appzoo.data.options import Tags
from wenxin_appzoo.data.tables import structured
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorer, ScorerOptions

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_HELD_BACK = {"prompt": "prompts", "completion": "completions"}  # Columns that `trl` does not pass.
_NOT_TRAINING = {"global_step": 0, "max_steps": 1, "epoch": 0.0}  # A schedule divides by the 1.


@register
class Function(Scorer):
    optional = True  # As in `trl`.

    @dataclass(frozen=True, kw_only=True)
    class Options(ScorerOptions):
        needs_trust = "it would run code"

        function: str = option(
            REQUIRED,
            "A reward function in `trl`'s form, as `rewards.py:name` or `module:name`. Its name "
            "is the score's default name.",
        )

        @property
        def metric(self) -> str:
            return self.name or self.function.rpartition(":")[2]

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._function = _imported(options.function)
        parameters = inspect.signature(self._function).parameters.values()
        named = [it for it in parameters if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)]
        takes_all = any(it.kind is it.VAR_KEYWORD for it in parameters)
        self._taken = None if takes_all else {it.name for it in named}
        self._needed = [it.name for it in named if it.default is it.empty and it.name not in _GIVEN]
        for name in _HELD_BACK.keys() & self._needed:
            raise ValueError(
                f"{options.function} takes `{name}`, but it is given a list, `{_HELD_BACK[name]}`, "
                "and must return a list of scores"
            )
        self._columns: set[str] = set()  # Of all the data, so that every call has the same.
        self._logged: set[str] = set()

    def check(self, row: Completion) -> None:
        self._columns.update(row.columns)
        for name in self._needed:
            if name not in row.columns:
                raise row.lacks(
                    f"the column '{name}', which {self.options.function} takes",
                    "Rename the parameter, or add the column, with null where it does not apply",
                )

    def score(self, completion: Completion) -> float | None:
        return self.score_batch([completion])[0]

    def score_batch(self, completions: Sequence[Completion]) -> Sequence[float | None]:
        given = self._keywords(completions)
        taken = given.keys() if self._taken is None else given.keys() & self._taken
        scores = self._function(**{name: given[name] for name in taken})
        if inspect.isawaitable(scores):
            from wenxin_appzoo.evaluation.background import result_of  # asyncio is slow to import.

            scores = result_of(scores)
        if isinstance(scores, str | Mapping) or not isinstance(scores, Iterable):
            raise UserError(
                f"{self.options.function} returned {scores!r:.60}. Return a list, with a number "
                "or None for each of the `completions`"
            )
        return list(scores)

    def _keywords(self, completions: Sequence[Completion]) -> dict[str, Any]:
        names = self._columns.union(*(it.columns for it in completions)) - _HELD_BACK.keys()
        lists = {name: [it.columns.get(name) for it in completions] for name in names}
        lists["prompts"], lists["completions"] = map(
            list, zip(*map(_pair, completions), strict=True)
        )
        lists["completion_ids"] = [list(map(int, it.ids)) for it in completions]
        state = SimpleNamespace(**{**_NOT_TRAINING, **completions[0].trainer_state})
        # Copies, since other scorers read the same rows.
        return deepcopy(lists) | {
            "trainer_state": state,
            "log_extra": lambda column, values: self._drop(column),
            "log_metric": lambda name, value: self._drop(name),
        }

    def _drop(self, name: str) -> None:
        if name not in self._logged:
            self._logged.add(name)
            log.warning(
                f"{self.options.function} logs '{name}', which is not recorded. To follow a "
                "number, return it from a scorer of its own, with a `weight` of 0."
            )


def _pair(completion: Completion) -> tuple[Any, Any]:
    """The prompt and the reply: both texts, or if the row has messages, both lists of them."""
    is_chat = any(are_messages(structured(it), Tags()) for it in completion.columns.values())
    if len(completion.prompt) == 1 and not is_chat:
        return completion.prompt[0]["content"], completion.text
    reply: dict[str, Any] = {"role": "assistant", "content": completion.text}
    if calls := completion.tool_calls:
        reply["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return list(completion.prompt), [reply]


def _imported(spec: str) -> Callable[..., Any]:
    source, _, name = spec.rpartition(":")
    if not (source and name):
        raise ValueError(f"`function` is '{spec}'. Write it as rewards.py:name or module:name")
    try:
        import_user_module(source)
    except UserError:
        raise
    except Exception as error:
        raise ValueError(f"importing {source} raised {one_line(error)}") from error
    module = sys.modules[Path(source).resolve().stem if source.endswith(".py") else source]
    try:
        function = attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"{source} has no '{name}'.{did_you_mean(name, dir(module))}") from None
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"{spec} is no function. Name one, or an object that can be called")
    return function
