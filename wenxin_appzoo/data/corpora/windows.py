"""Rows of equal length, cut from documents that lie end to end."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from wenxin_appzoo.data.corpora.indexed import IndexedFile
from wenxin_appzoo.data.corpora.origin import require_known
from wenxin_appzoo.data.examples import Examples


@dataclass(frozen=True)
class Stretch:
    """Some documents of a file. `source` is the entry of `data_path` that it came from."""

    file: IndexedFile
    documents: range
    source: int
    most_tokens: int | None = None

    @cached_property
    def tokens(self) -> range:
        start, stop = map(self.file.start_of, (self.documents.start, self.documents.stop))
        return range(start, stop)[: self.most_tokens]

    @property
    def targets(self) -> int:
        """Nothing comes before the first token to predict it from."""
        return max(0, len(self.tokens) - 1)


class Windows(Examples):
    """A row is read only when it is taken. Each stretch ends in a shorter row, so none is lost."""

    def __init__(
        self, stretches: Sequence[Stretch], length: int, isolated: bool, vocab_size: int
    ) -> None:
        super().__init__({})
        self.stretches = [stretch for stretch in stretches if stretch.targets]
        self._length, self._isolated, self._vocab_size = length, isolated, vocab_size
        self._counts = np.array([-(-s.targets // length) for s in self.stretches], np.int64)
        self._ends = np.cumsum(self._counts)

    def __len__(self) -> int:
        return int(self._counts.sum())

    def __getitem__(self, name: str) -> np.ndarray:
        if name == "source":
            return np.repeat(np.array([s.source for s in self.stretches], np.int32), self._counts)
        return np.concatenate(self.rows(name))

    @cached_property
    def lengths(self) -> np.ndarray:
        lengths = np.full(len(self), self._length, np.int32)
        lengths[self._ends - 1] = [(s.targets - 1) % self._length + 1 for s in self.stretches]
        return lengths

    @property
    def datasets(self) -> np.ndarray:
        return self["source"]

    @property
    def names(self) -> list[str]:
        return ["input_ids", "targets", "parts"]

    def each(self, name: str) -> Iterator[np.ndarray]:
        return (np.array(self._row(row)[name]) for row in range(len(self)))

    def take(self, rows: np.ndarray) -> Examples:
        return Examples.of([self._row(row) for row in rows.tolist()])

    def shortened(self, rows: int) -> "Windows":
        """Each stretch keeps its share of the rows, so that a score speaks for a whole blend."""
        kept = np.diff(self._ends * rows // len(self), prepend=0).tolist()
        stretches = [
            replace(stretch, most_tokens=count * self._length + 1)
            for stretch, count in zip(self.stretches, kept, strict=True)
        ]
        return Windows(stretches, self._length, self._isolated, self._vocab_size)

    def fingerprint(self) -> str:
        parts = [
            (s.file.index_digest, s.file.tokens_digest, s.tokens, s.source) for s in self.stretches
        ]
        return hashlib.sha256(repr([parts, self._length, self._isolated]).encode()).hexdigest()[:16]

    def _row(self, row: int) -> dict[str, Any]:
        index = int(np.searchsorted(self._ends, row, side="right"))
        stretch, within = self.stretches[index], int(row - self._ends[index] + self._counts[index])
        start = stretch.tokens.start + within * self._length
        stop = min(start + self._length, stretch.tokens.stop - 1)
        tokens = stretch.file.tokens[start : stop + 1]
        require_known(tokens, stretch.file, self._vocab_size)
        cuts = stretch.file.starts_between(start, stop).tolist() if self._isolated else []
        ids = tokens.tolist()
        return {"input_ids": ids[:-1], "targets": ids[1:], "parts": np.diff([start, *cuts, stop])}
