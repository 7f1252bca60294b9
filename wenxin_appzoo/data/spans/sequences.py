"""A text's tokens as a row. A text too long for the model becomes several sequences of one row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import MOST_SEQUENCES, Examples

Span = tuple[int, int]
_SENTENCE_ENDS, _CLAUSE_ENDS = frozenset("。！？!?；;."), frozenset("，,、：:")


def lay_out(
    text: str,
    ids: Sequence[int],
    spans: Sequence[Span],
    limit: int,
    assets: Assets,
    most: int = MOST_SEQUENCES,
) -> dict[str, Any]:
    """`spans` are the characters of each token. `places` says where in the row each one went.

    It is shorter than `ids` if even `most` sequences could not hold them.
    """
    tokenizer, start = assets.tokenizer, 0
    room, opening = limit - tokenizer.special_count(pair=False), tokenizer.wrap([-1])[0].index(-1)
    row: dict[str, Any] = {"input_ids": [], "sequence_lengths": [], "places": []}
    for _ in range(most):
        end = len(ids) if len(ids) - start <= room else _cut(text, spans, start, start + room)
        first = len(row["input_ids"]) + opening
        sequence = tokenizer.wrap(ids[start:end])[0] or [tokenizer.pad_id]
        row["places"] += range(first, first + end - start)
        row["input_ids"] += sequence
        row["sequence_lengths"].append(len(sequence))
        if (start := end) == len(ids):
            break
    return row | {
        "token_type_ids": [0] * len(row["input_ids"]),
        "characters": characters_of(text),
    }


def characters_of(text: str) -> np.ndarray:
    """For a row's column `characters`."""
    return np.frombuffer(text.encode("utf-32-le"), np.int32)


def texts_of(batch: Examples) -> list[str]:
    return [row.astype("<i4").tobytes().decode("utf-32-le") for row in batch.each("characters")]


def _cut(text: str, spans: Sequence[Span], start: int, latest: int) -> int:
    """After a sentence or a clause if one ends late enough, so that no entity is cut in two."""
    ends = range(latest, (start + latest) // 2, -1)
    for marks in (_SENTENCE_ENDS, _CLAUSE_ENDS):
        for end in ends:
            if spans[end - 1] != spans[end] and text[slice(*spans[end - 1])][-1:] in marks:
                return end
    return next((end for end in ends if spans[end - 1] != spans[end]), latest)
