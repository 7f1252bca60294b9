"""Chunked prefill: which prompts a step reads, and how far."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K")
_BESIDE_OTHERS = 8  # A long prompt gets the budget over this, while it would hold others up.
_LEAST_CHUNK = 12  # It saves up for so many tokens, since each chunk reads its whole KV cache.


class Progress(NamedTuple):
    """Of a prompt, in tokens."""

    done: int
    left: int


@dataclass
class Scheduler(Generic[K]):
    """`budget` is the prompt tokens of one step. A token counts double after `depth` others, where
    its attention costs as much as its matmuls.
    """

    budget: int
    depth: int
    _chunks: int = 0
    _credit: float = 0

    def plan(
        self, prompts: Mapping[K, Progress], replies: int, shared: Callable[[K, K], int]
    ) -> dict[K, int]:
        """`prompts` are in order of arrival. `shared` is the length of a common prefix."""
        chunks: dict[K, int] = {}

        def can_wait(key: K) -> bool:
            """Most of what it lacks is being read for another, and can be copied next time."""
            done, left = prompts[key]
            return any(2 * (shared(key, other) - done) > left for other in chunks)

        spent, shortest_first = 0.0, sorted(prompts, key=lambda key: prompts[key].left)
        for key in shortest_first:
            cost = prompts[key].left * self._cost(prompts[key])
            if spent + cost <= self.budget and not can_wait(key):
                chunks[key], spent = prompts[key].left, spent + cost
        # In turns, so that neither a short prompt nor an early one waits for good.
        order = prompts if self._chunks % 2 else shortest_first
        if not (rest := [key for key in order if key not in chunks and not can_wait(key)]):
            return chunks
        key = rest[0]
        share = max(self.budget / _BESIDE_OTHERS, replies) if replies or chunks else self.budget
        self._credit += min(share, self.budget)
        count = min(int(self._credit / self._cost(prompts[key])), prompts[key].left)
        if (replies or chunks) and count < min(_LEAST_CHUNK, self.budget, prompts[key].left):
            return chunks
        self._chunks, self._credit = self._chunks + 1, 0
        return chunks | {key: min(max(count, 1), self.budget)}

    def _cost(self, prompt: Progress) -> float:
        return 1 + prompt.done / self.depth
