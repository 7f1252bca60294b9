"""The keys and values of sequences that have ended, for later prompts that begin alike."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from wenxin_appzoo.kernels.kv_cache import Span

# What a run of tokens follows: a scope or another run, up to a position; and its first token.
_Place = tuple[Hashable, int, int]


@dataclass(frozen=True, eq=False)
class _Run:
    place: _Place
    tokens: np.ndarray
    span: Span


class PrefixCache:
    """A tree of runs of tokens, which may branch after any token.

    Only sequences of one `scope` share. A run counts as used later than those that continue it, so
    the least recently used is always a leaf.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self.bytes = most_bytes, 0
        self._runs: OrderedDict[_Place, _Run] = OrderedDict()

    def spans(self, scope: Hashable, tokens: np.ndarray, start: int) -> Iterator[Span]:
        """All that it holds of them, from a position on."""
        self._touch(path := self._path(scope, tokens))
        for run, count in path:
            if (skipped := start - run.place[1]) < count:
                yield run.span.between(max(0, skipped), count)

    def add(
        self, scope: Hashable, tokens: np.ndarray, read: Callable[[int, int], Span], each: int
    ) -> None:
        """`read` gives the span between two positions, in which a token takes `each` bytes."""
        self._touch(path := self._path(scope, tokens))
        start, kept = sum(count for _, count in path), sum(len(run.tokens) for run, _ in path)
        stop = min(len(tokens), start + self._most_bytes // each - kept)
        if stop <= start:
            return
        while self.bytes + (stop - start) * each > self._most_bytes:
            self.bytes -= len(self._runs.popitem(last=False)[1].tokens) * each
        place = path[-1][0] if path else scope, start, int(tokens[start])
        self._runs[place] = _Run(place, tokens[start:stop].copy(), read(start, stop))
        self.bytes += (stop - start) * each
        self._touch(path)

    def clear(self) -> None:
        self._runs, self.bytes = OrderedDict(), 0

    def _path(self, scope: Hashable, tokens: np.ndarray) -> list[tuple[_Run, int]]:
        """The runs that they begin with, and how many tokens of each."""
        path, before, done = [], scope, 0
        while done < len(tokens) and (run := self._runs.get((before, done, int(tokens[done])))):
            path.append((run, count := shared_length(run.tokens, tokens[done:])))
            before, done = run, done + count
        return path

    def _touch(self, path: list[tuple[_Run, int]]) -> None:
        for run, _ in reversed(path):
            self._runs.move_to_end(run.place)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Of their common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
