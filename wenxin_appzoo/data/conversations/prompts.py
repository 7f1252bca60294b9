"""Prompts to generate from, which keep their whole row for the Scorers."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from wenxin_appzoo.data.conversations.keys import Json, plain
from wenxin_appzoo.data.conversations.names import DIALOGUE_KEYS, REPLY_KEYS
from wenxin_appzoo.data.examples import Examples


def without_answer_keys(values: Json) -> Json:
    """A scorer may read any `label`, or an `answer` that is a list: these are no replies."""
    if any(plain(key) in DIALOGUE_KEYS[:2] for key in values):
        return values
    return {
        key: value
        for key, value in values.items()
        if plain(key) != "label"
        and (plain(key) not in REPLY_KEYS or type(value) in (str, int, float) or _is_chat(value))
    }


def record_columns(where: str, **fields: Any) -> dict[str, np.ndarray]:
    """The place is apart, since a file that has moved holds the same data."""
    texts = {"record_json": json.dumps(fields, default=str), "record_place": json.dumps(where)}
    return {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}


def records_in(prompts: Examples) -> Iterator[Json]:
    """What `record_columns` was given for each row."""
    for fields, place in zip(*map(prompts.each, ("record_json", "record_place")), strict=True):
        yield json.loads(fields.tobytes()) | {"where": json.loads(place.tobytes())}


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(it, dict) and "role" in it for it in value)
