"""Prompts to generate from, which keep their whole row for the Scorers."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from wenxin_appzoo.data.conversations.keys import Json, tidy
from wenxin_appzoo.data.conversations.names import (
    DIALOGUE_KEYS,
    REPLY_KEYS,
    TURN_KEYS,
    with_usual_names,
)
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.tables import structured


def apart_from_columns(values: Json) -> tuple[Json, str | None]:
    """The keys that make its conversation, and any answer key that stands beside messages.

    The others are only for the Scorers: any `label`, an `answer` that is a list, or the
    `question` that a `prompt` was made of.
    """
    row = with_usual_names(tidy(values))
    if row.keys() & DIALOGUE_KEYS[:2]:
        return values, None
    prompt = structured(row.get("prompt"))
    if (
        _is_chat(prompt)
        and prompt[-1]["role"] == "assistant"
        and not row.keys() & {*TURN_KEYS, "chosen"}
    ):
        raise ValueError(
            "the prompt ends with a reply, which cannot be continued; remove that turn"
        )
    aside, has_turns = {"label"}, bool(row.keys() & TURN_KEYS)
    question = row.get("question")
    if (
        has_turns
        or _is_chat(prompt)
        or (isinstance(question, str) and question in str(prompt or ""))
    ):
        aside.add("question")
    keys = [key for key in REPLY_KEYS if key in row and not _is_chat(structured(row[key]))]
    texts = {key: text for key in keys if (text := _one_text(row[key])) is not None}
    aside |= {key for key in keys if has_turns or key not in texts}
    answer = next(iter(texts.values()), None)
    return {key: value for key, value in row.items() if key not in aside}, answer


def is_scored(prompts: Examples) -> np.ndarray:
    """A Reader may exempt rows."""
    return prompts["scored"] > 0 if "scored" in prompts.names else np.ones(len(prompts), bool)


def record_columns(where: str, **fields: Any) -> dict[str, np.ndarray]:
    """The place is apart, since a file that has moved holds the same data."""
    texts = {"record_json": json.dumps(fields, default=str), "record_place": json.dumps(where)}
    return {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}


def records_in(prompts: Examples) -> Iterator[Json]:
    """What `record_columns` was given for each row."""
    for fields, place in zip(*map(prompts.each, ("record_json", "record_place")), strict=True):
        yield json.loads(fields.tobytes()) | {"where": json.loads(place.tobytes())}


def _is_chat(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(it, dict) and "role" in it for it in value)


def _one_text(value: Any) -> str | None:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return str(value) if type(value) in (str, int, float) else None
