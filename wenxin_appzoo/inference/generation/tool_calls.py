"""Finding tool calls in a reply, in the form that the model's own chat template writes them."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from wenxin_appzoo.data.conversations.formats import read_conversation
from wenxin_appzoo.data.conversations.keys import Json, Reading
from wenxin_appzoo.data.conversations.reasoning import Thought
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.conversations.tools import read_calls
from wenxin_appzoo.inference.generation.reply import possible_start

PYTHON_TAG = "<|python_tag|>"  # Llama 3 may begin a call with it, though its template does not.
_NAME, _ARGUMENTS = "wenxin_probe", {"key": "value"}
_QUESTION = {"role": "user", "content": "?"}
_TOOL = {"name": _NAME, "description": "?", "parameters": {"properties": {}}}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON.
    id: str


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object between two marks. With no `opening`, it is the whole reply."""

    opening: str
    closing: str
    arguments_key: str
    several: bool  # Whether a turn can have more than one.
    between: str = ""  # Two of them.
    has_id: bool = False  # After the arguments. Mistral's template takes only nine characters.

    @classmethod
    def of(cls, template: ChatTemplate) -> "CallFormat | None":
        """Learned by having the template write a call. None if that is no JSON object."""
        text, twice = _probe(template, 1), _probe(template, 2)
        spans = [(start, stop) for start, stop, it in _objects(twice) if it.get("name") == _NAME]
        between = twice[spans[0][1] : spans[1][0]] if len(spans) > 1 else ""
        for start, stop, found in _objects(text):
            keys = [key for key, value in found.items() if value == _ARGUMENTS]
            if found.get("name") == _NAME and keys:
                opening = text[:start].strip().rpartition("\n")[2]
                return cls(
                    opening, text[stop:].strip(), keys[0], len(spans) > 1, between, "id" in found
                )
        return None


BARE = CallFormat("", "", "arguments", several=False)  # For a template that has no form of its own.


def shows_tools(template: ChatTemplate) -> bool:
    asked = read_conversation({"messages": [_QUESTION], "tools": [_TOOL]})
    with suppress(ValueError):
        return _NAME in template.text.prompt(asked)
    return False


class CallReader:
    """Passes a reply's text on as it comes, but holds what may be calls until the reply ends."""

    def __init__(self, format: CallFormat, names: Collection[str]) -> None:
        self._format, self._names = format, names
        self._held, self._has_spoken = "", False

    def add(self, text: str) -> str:
        held, opening = self._held + text, self._format.opening
        if opening:
            cut = held.index(opening) if opening in held else possible_start(held, [opening])
        else:
            begun = held.lstrip().removeprefix(PYTHON_TAG).lstrip()
            cut = 0 if begun[:1] in ("", "{") and not self._has_spoken else len(held)
        settled = held[:cut].rstrip()  # Space in front of a call is not part of the text.
        self._held, self._has_spoken = held[len(settled) :], self._has_spoken or bool(settled)
        return settled

    def finish(self) -> tuple[str, list[Call]]:
        """The rest of the text, and the calls. What is no valid call of a known tool stays text."""
        format, calls, rest, done = self._format, [], "", 0
        for start, stop, found in _objects(self._held):
            if (call := _call_of(found, format)) is None or call.name not in self._names:
                return self._held, []
            calls.append(call)
            rest, done = rest + self._held[done:start], stop
        rest += self._held[done:]
        if not calls or "{" in rest:
            return self._held, []
        for mark in filter(None, (format.opening or PYTHON_TAG, format.closing)):
            rest = rest.replace(mark, "")
        return rest.rstrip() if rest.strip(" \n,;") else "", calls


def calls_in(answer: str, format: CallFormat, tools: Sequence[Json]) -> list[Json]:
    """Each with its `name` and `arguments`."""
    reader = CallReader(format, {tool["function"]["name"] for tool in tools})
    reader.add(answer)
    return [{"name": it.name, "arguments": json.loads(it.arguments)} for it in reader.finish()[1]]


def _call_of(found: dict[str, Any], format: CallFormat) -> Call | None:
    """Read as in training data, since a model may say `parameters` for `arguments`."""
    if "arguments" not in found:
        found = {"arguments" if k == format.arguments_key else k: v for k, v in found.items()}
    with suppress(ValueError, RecursionError):
        function = read_calls([found], Reading())[0]["function"]
        if isinstance(function["arguments"], dict):
            arguments = json.dumps(function["arguments"], ensure_ascii=False, allow_nan=False)
            identifier = uuid4().hex[:9] if format.has_id else f"call_{uuid4().hex[:24]}"
            return Call(function["name"], arguments, identifier)
    return None


def _probe(template: ChatTemplate, calls: int) -> str:
    call = {"id": "call00000", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    turns = [_QUESTION, {"role": "assistant", "tool_calls": [call] * calls}]
    try:
        text = template.last_reply(read_conversation({"messages": turns, "tools": [_TOOL]}))
    except ValueError:
        return ""
    return Thought.of_text(text).answer


def _objects(text: str) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """Each outermost JSON object, with where it starts and stops."""
    stop = 0
    for brace in re.finditer("{", text):
        if brace.start() >= stop:
            with suppress(ValueError, RecursionError):
                found, stop = json.JSONDecoder().raw_decode(text, brace.start())
                yield brace.start(), stop, found
