"""The KV caches of a batch. Here are those of the compiled kernels and of a static graph."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, compress
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import causal, native
from wenxin_appzoo.kernels.heads import Heads

_LEAST_SPARE = 256


class Span(NamedTuple):
    """Some tokens' keys and values, each `[layers, KV heads, tokens, size]`, in a cache's form."""

    keys: Any
    values: Any

    def between(self, start: int, stop: int) -> "Span":
        return Span(self.keys[:, :, start:stop], self.values[:, :, start:stop])


class Caches:
    """Those of some sequences, which may join and leave between two tokens."""

    pads = False  # Whether a call's sequences all cost as much as the one with the most tokens.

    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.limits: list[int] = []

    def add(self, limit: int) -> int:
        """An empty sequence that will hold at most so many tokens. Returns where it was put."""
        raise NotImplementedError

    def keep(self, indices: Sequence[int]) -> None:
        """Drop all sequences but these, which are in ascending order."""
        self.lengths = [self.lengths[index] for index in indices]
        self.limits = [self.limits[index] for index in indices]

    def extend(self, counts: Sequence[int]) -> Any:
        """The layout of so many new tokens for each sequence. One with none is left out."""
        raise NotImplementedError

    def truncate(self, index: int, length: int) -> None:
        """Forget what a sequence has beyond so many tokens. Later ones overwrite it."""
        self.lengths[index] = min(length, self.lengths[index])

    def read(self, index: int, start: int, stop: int) -> Span:
        """A copy of some tokens of a sequence."""
        raise NotImplementedError

    def append(self, index: int, span: Span) -> None:
        """As if its tokens had been fed. They must have followed the same ones."""
        raise NotImplementedError

    @property
    def token_bytes(self) -> int:
        """What a token takes, once any has been fed."""
        raise NotImplementedError

    def _only(self, index: int, span: Span) -> list[int]:
        return [span.keys.shape[2] * (each == index) for each in range(len(self.lengths))]

    def advance(self, counts: Sequence[int]) -> list[int]:
        """Count the new tokens in, and return the lengths before them."""
        past = self.lengths
        for old, count, limit in zip(past, counts, self.limits, strict=True):
            if old + count > limit:
                raise ValueError(f"A cache for {limit} tokens cannot take {old + count}.")
        self.lengths = [old + count for old, count in zip(past, counts, strict=True)]
        return past


def room_for(length: int, limit: int) -> int:
    """Most replies end far below their limit, so a cache grows in a few steps."""
    return min(length + max(_LEAST_SPARE, length // 2), limit)


class SeparateCaches(Caches):
    """For the compiled kernels, which read each sequence's own memory."""

    def __init__(self, layers: int, groups: int, size: int) -> None:
        super().__init__()
        self._shape = layers, groups, size
        self._caches: list[KVCache] = []

    def add(self, limit: int) -> int:
        layers, groups, size = self._shape
        self._caches.append(KVCache(layers, groups, 0, size))
        self.lengths.append(0)
        self.limits.append(limit)
        return len(self._caches) - 1

    def keep(self, indices: Sequence[int]) -> None:
        super().keep(indices)
        self._caches = [self._caches[index] for index in indices]

    def extend(self, counts: Sequence[int]) -> "DecodeBatch":
        self.advance(counts)
        for index, (length, limit) in enumerate(zip(self.lengths, self.limits, strict=True)):
            if length > self._caches[index].capacity:
                self._caches[index] = self._caches[index].enlarged(room_for(length, limit))
        return DecodeBatch(list(compress(self._caches, counts)), list(filter(None, counts)))

    def truncate(self, index: int, length: int) -> None:
        super().truncate(index, length)
        self._caches[index].length = self.lengths[index]

    def read(self, index: int, start: int, stop: int) -> Span:
        return Span(*(it.copy("K") for it in self._caches[index].span.between(start, stop)))

    def append(self, index: int, span: Span) -> None:
        start = self.lengths[index]
        self.extend(self._only(index, span))
        self._caches[index].write(start, span)

    @property
    def token_bytes(self) -> int:
        return 2 * 4 * math.prod(self._shape)


class KVCache:
    """A sequence's keys and values, with room for more. Keys lie transposed, ready to multiply."""

    def __init__(self, layers: int, groups: int, capacity: int, size: int) -> None:
        # The compiled kernel reads whole vectors, from rows an odd number of cache lines apart.
        self.capacity = -(-capacity // 32) * 32 + 16
        self.keys = native.aligned([layers, groups, size, self.capacity], np.float32)
        self.values = native.aligned([layers, groups, self.capacity, size], np.float32)
        self.addresses = self.keys.ctypes.data, self.values.ctypes.data
        self.span, self.length = Span(self.keys.swapaxes(2, 3), self.values), 0

    def write(self, start: int, span: Span) -> None:
        for ours, theirs in zip(self.span, span, strict=True):
            ours[:, :, start : start + theirs.shape[2]] = theirs

    def enlarged(self, capacity: int) -> "KVCache":
        layers, groups, size, _ = self.keys.shape
        larger = KVCache(layers, groups, capacity, size)
        larger.write(0, self.span.between(0, self.length))
        larger.length = self.length
        return larger


class DecodeBatch:
    """New tokens of several sequences, end to end. Each continues its own cache."""

    def __init__(self, caches: Sequence[KVCache], counts: Sequence[int]) -> None:
        starts = accumulate(counts[:-1], initial=0)
        self._rows = [
            (cache, cache.length, start, count)
            for cache, start, count in zip(caches, starts, counts, strict=True)
        ]
        self.sequences = len(self._rows)
        self.positions = np.concatenate([old + np.arange(count) for _, old, _, count in self._rows])
        for cache, old, _, count in self._rows:
            if old + count > cache.capacity:
                raise ValueError(f"A cache for {cache.capacity} tokens cannot take {old + count}.")
            cache.length += count

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, layer: int) -> Tensor:
        native.require_shape(qkv, len(self.positions), heads.width)
        mixed = native.empty(len(self.positions), heads.queries * heads.size)
        native.library.attend_cached(
            qkv, mixed, self.table, self.sequences, layer, *heads.arguments
        )
        return mixed

    @cached_property
    def table(self) -> Tensor:
        """A `Continuation` of cpu/attention.h for each row."""
        rows = [(*cache.addresses, cache.capacity, *rest) for cache, *rest in self._rows]
        return paddle.to_tensor(rows, "int64")


class PaddedCache:
    """For a static graph: `[rows, groups, length, size]` tensors come in, and go out longer.

    `mask` is `[rows, past + new]`. `past` and `present` hold each layer's keys, then its values.
    """

    def __init__(self, mask: Tensor, new: Tensor, past: Sequence[Tensor]) -> None:
        self._rows, length = paddle.shape(mask)[0], paddle.shape(mask)[1]
        places = paddle.arange(length, dtype="int64")
        asking = paddle.arange(new, dtype="int64") + (length - new).astype("int64")
        earlier = (places.unsqueeze(0) <= asking.unsqueeze(1)).astype("float32")
        visible = (earlier * mask.astype("float32").unsqueeze(1)).unsqueeze([1, 2])
        self._visible: dict[int, Tensor] = {0: visible}  # By window; 0 is none.
        self._of_keys = mask.cumsum(axis=1) - 1  # Their positions, in which padding has no part.
        self._of_queries = paddle.gather(self._of_keys, asking, axis=1)
        self.positions = self._of_queries.reshape([-1])
        self._past = past
        self.present: list[Tensor] = []

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, layer: int) -> Tensor:
        def by_row(x: Tensor) -> Tensor:
            return x.reshape([self._rows, -1, *x.shape[1:]])

        query, key, value = heads.split(qkv)
        for index, part in enumerate((key, value)):  # With no `past`, the rows are whole.
            past = self._past[2 * layer + index : 2 * layer + index + 1]
            self.present.append(
                paddle.concat([*past, by_row(part).transpose([0, 2, 1, 3])], axis=2)
            )
        if heads.window and heads.window not in self._visible:
            distance = self._of_queries.unsqueeze(2) - self._of_keys.unsqueeze(1)
            near = (distance < heads.window).astype("float32").unsqueeze([1, 2])
            self._visible[heads.window] = self._visible[0] * near
        (key, value), visible = self.present[-2:], self._visible[heads.window or 0]
        mixed = causal.attend_masked(by_row(query), key, value, visible, heads.score_scale)
        return heads.join(mixed)
