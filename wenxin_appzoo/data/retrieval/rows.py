"""A query with its documents, and the columns of `Examples` that say which text is which."""

import math
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from wenxin_appzoo.common.text import require_whole_characters
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.labels import label_key
from wenxin_appzoo.data.tables import is_empty, structured

# In the column `roles`, which has one for each sequence. A corpus's texts are negatives.
QUERY, POSITIVE, NEGATIVE = 0, 1, 2
IN_PROMPT = -1  # In `token_type_ids`, so that a static graph too can leave it out of the pooling.


class Group(NamedTuple):
    """A scored pair's second text is its one positive."""

    query: str
    positives: list[str]
    negatives: list[str]
    score: float | None = None

    @classmethod
    def of(cls, values: dict[str, Any], scored: bool) -> "Group":
        """From a list of cells for each role. Raises ValueError for a bad row."""
        query, positives, negatives = (
            list(_texts(role, values[role])) for role in ("query", "positive", "negative")
        )
        if len(query) != 1:
            raise ValueError("the query is a list" if query else "the query is empty")
        if not positives:
            raise ValueError("the second text is empty" if scored else "the query has no positive")
        if not scored:
            if values["score"]:
                raise ValueError("this row has a score, and the first rows have none")
            return cls(query[0], positives, negatives)
        if len(positives) > 1 or negatives:
            raise ValueError("a score is for one pair of texts, but this row has more")
        return cls(query[0], positives, [], _score(values["score"]))

    @property
    def documents(self) -> list[str]:
        return self.positives + self.negatives

    @property
    def roles(self) -> list[int]:
        """Of its documents."""
        return [POSITIVE] * len(self.positives) + [NEGATIVE] * len(self.negatives)


class WithCorpus(Examples):
    """After the rows, each text of a corpus as a row without a query."""

    def __init__(self, rows: Examples, corpus: Examples) -> None:
        super().__init__(Examples.joined([rows, corpus])._columns)
        self._rows, self._corpus = rows, corpus

    @property
    def from_data_path(self) -> Examples:
        return self._rows

    def shortened(self, rows: int) -> Examples:
        """Fewer queries search the whole of it."""
        return WithCorpus(self._rows.shortened(rows), self._corpus)


def identity(text: str) -> int:
    """Equal for texts that differ only in case, width or spacing."""
    digest = blake2b(" ".join(label_key(text).split()).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def identity_column(texts: list[str]) -> np.ndarray:
    """In halves, as `Examples` hold 32 bits."""
    return np.array(list(map(identity, texts)), np.int64).view(np.int32)


def identities(batch: Examples) -> np.ndarray:
    """Of each row's query and documents. So a reranker's row has one more than its sequences."""
    return np.ascontiguousarray(batch["identities"]).view(np.int64)


def first_texts(batch: Examples) -> np.ndarray:
    """The place of each row's query among the `identities`."""
    counts = np.array([len(row) // 2 for row in batch.each("identities")])
    return np.cumsum(counts) - counts


def askers(batch: Examples) -> np.ndarray:
    """For each sequence, the identity of its row's query."""
    return np.repeat(identities(batch)[first_texts(batch)], batch.sequence_counts)


def is_scored(rows: Examples) -> bool:
    return "score" in rows.names


def _texts(role: str, cells: list[Any]) -> Iterator[str]:
    for cell in cells:
        listed = cell if role == "query" else structured(cell)
        if isinstance(cell, str) and not _lists_texts(listed):  # Such as the text `[1, 2]`.
            listed = cell
        for item in listed if isinstance(listed, list) else [listed]:
            if isinstance(item, dict) and isinstance(item.get("text"), str):  # Tevatron's, DPR's.
                item = " ".join(filter(None, [str(item.get("title") or ""), item["text"]]))
            if isinstance(item, bool | list | dict | bytes):
                raise ValueError(f"the {role} is not text")
            if not is_empty(item):
                require_whole_characters(text := str(item))
                yield text


def _lists_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | dict | None) for item in value)


def _score(cells: list[Any]) -> float:
    if not cells or is_empty(cells[0]):
        raise ValueError("the score is missing")
    try:
        score = float(cells[0])
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not abs(score) < 1e38:
        raise ValueError(
            f"the score is {str(cells[0])[:40]!r}, not a number; if that column is no score, name "
            "only the query and the positive in config.columns"
        )
    return score
