"""Whether a reply makes the right tool calls."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.data.conversations.formats import read_conversation
from wenxin_appzoo.data.conversations.keys import Json, Reading
from wenxin_appzoo.data.conversations.reasoning import final_answer
from wenxin_appzoo.data.conversations.tools import read_calls
from wenxin_appzoo.data.tables import is_empty, structured
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorer, ScorerOptions

_OBJECT = re.compile(r'\{\s*"')


@register
class ToolCall(Scorer):
    optional = True  # A row may have no tools.

    @dataclass(frozen=True, kw_only=True)
    class Options(ScorerOptions):
        never_paths = ("column",)

        column: str | None = option(
            None, "The column with the right calls. Unset: those of the row's last reply."
        )
        arguments: bool = option(True, "Whether the arguments must be right, as well as the names.")
        ordered: bool = option(False, "Whether several calls must come in the same order.")

    def check(self, row: Completion) -> None:
        for call in self._wanted(row):
            if call["name"] not in (offered := _names_offered(row)):
                raise ValueError(
                    f"the right answer calls '{call['name']}', but the row offers "
                    f"{', '.join(offered) or 'no tool'}. Add it to the row's `tools`"
                )

    def score(self, completion: Completion) -> float | None:
        if not (wanted := self._wanted(completion)) and not completion.tools:
            return None  # No reply could be wrong.
        ours, theirs = ([*map(self._key, calls)] for calls in (completion.tool_calls, wanted))
        return float(ours == theirs if self.options.ordered else Counter(ours) == Counter(theirs))

    def _key(self, call: Json) -> Hashable:
        return call["name"], self.options.arguments and _comparable(call["arguments"])

    def _wanted(self, row: Completion) -> list[Json]:
        reading = Reading(tools=list(row.tools))
        if (name := self.options.column) is not None:
            cell = structured(row.column(name))
            if isinstance(cell, str):
                cell = list(_calls_written(cell, row)) or cell
            try:
                calls = [] if is_empty(cell) else read_calls(cell, reading)
            except ValueError as error:
                raise ValueError(f"in the column '{name}', {error}") from None
        elif row.reference is None:
            raise row.lacks("a reply to compare with", "Name the right calls' in `column`")
        else:
            written = list(_calls_written(final_answer(row.reference), row))
            calls = read_calls(written, reading) or _calls_beside_text(row)
        return [call["function"] for call in calls]


def _names_offered(row: Completion) -> list[str]:
    return [tool["function"]["name"] for tool in row.tools]


def _calls_written(text: str, row: Completion) -> Iterator[Json]:
    """As JSON lines, or between a template's tags. A reply may also be other JSON."""
    end = 0
    for start in _OBJECT.finditer(text):
        if start.start() >= end:
            with suppress(ValueError):
                found, end = json.JSONDecoder().raw_decode(text, start.start())
                call = found["function"] if isinstance(found.get("function"), dict) else found
                if call.get("name") in _names_offered(row) or {"name", "arguments"} <= call.keys():
                    yield found


def _calls_beside_text(row: Completion) -> list[Json]:
    """The reference of a reply that has both is its text."""
    with suppress(ValueError):
        last = read_conversation(dict(row.columns), Reading()).turns[-1]
        return last.message.get("tool_calls", [])
    return []


def _comparable(value: Any) -> Hashable:
    """The order of keys and the width of characters do not count. 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", *map(_comparable, value)
    if isinstance(value, bool):
        return "bool", value
    return unicodedata.normalize("NFKC", value) if isinstance(value, str) else value
