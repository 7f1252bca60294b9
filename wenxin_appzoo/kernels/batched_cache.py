"""One KV cache for all the sequences of a batch, wherever the compiled kernels do not run.

A layer's keys, and its values, are `[rows, KV heads, capacity, size]`, with a row for each
sequence. They are held flat, as `[slots, 1, size]`, which is how they are written.

A matmul rounds its scores to 16 bits, which the huge biases of Qwen2's keys would swamp or
overflow. So without FlashAttention, keys are held less their sequence's first. That changes all of
a query's scores alike, and softmax not at all.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels.batched_attention import FLASH_DECODING, BatchedAttention, NewTokens
from wenxin_appzoo.kernels.causal import FLASHMASK, SharedPrefix
from wenxin_appzoo.kernels.flash import runs_flash
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.kv_cache import Caches, Span, room_for

_MOST_WASTE = 4  # A cache shrinks once it is so many times what its sequences need.


class BatchedCache(Caches):
    """The sequences are in the order of their rows. One that leaves frees its row for the next."""

    pads = True

    def __init__(self) -> None:
        super().__init__()
        self.rows = self.capacity = 0
        self._is_relative = False  # Whether keys are held less the first.
        self._taken: list[int] = []
        self._layers: dict[int, list[Tensor]] = {}
        self._first_keys: dict[int, Tensor] = {}

    def add(self, limit: int) -> int:
        row = next((i for i, taken in enumerate(self._taken) if taken != i), len(self._taken))
        for column, value in ((self._taken, row), (self.lengths, 0), (self.limits, limit)):
            column.insert(row, value)
        if row < self.rows:  # No mask would hide a NaN that the last sequence left there.
            for tensor in (tensor for pair in self._layers.values() for tensor in pair):
                slots = tensor.shape[0] // self.rows
                tensor[row * slots : (row + 1) * slots] = 0
        return row

    def keep(self, indices: Sequence[int]) -> None:
        super().keep(indices)
        self._taken = [self._taken[index] for index in indices]
        if all(row >= self.rows for row in self._taken):
            self.rows, self.capacity, self._layers, self._first_keys = 0, 0, {}, {}

    def extend(self, counts: Sequence[int]) -> "BatchedLayout":
        past = self.advance(counts)
        count, longest = len(self._taken), max(self.lengths)
        room = -(-room_for(longest, max(self.limits)) // 8) * 8  # For the tensor cores.
        if self._taken[-1] >= self.rows:
            self._resize(max(count, self.rows + self.rows // 2), room)
        elif longest > self.capacity or _MOST_WASTE * count * room <= self.rows * self.capacity:
            self._resize(count, room)
        columns = (np.array(it)[np.flatnonzero(counts)] for it in (self._taken, past, counts))
        return BatchedLayout(self, NewTokens(*columns))

    def read(self, index: int, start: int, stop: int) -> Span:
        """The first key is zero where keys are held less it, so it travels in its own place."""
        row, layers = self._taken[index], range(len(self._layers))
        parts = ([self._by_row(layer, it)[row, :, start:stop] for layer in layers] for it in (0, 1))
        span = Span(*map(paddle.stack, parts))
        if self._is_relative and not start:
            span.keys[:, :, 0] = paddle.stack([self._first_keys[it][row] for it in layers])
        return span

    def append(self, index: int, span: Span) -> None:
        start = self.lengths[index]
        self.extend(self._only(index, span))
        row, (layers, kv_heads, count, size) = self._taken[index], span.keys.shape
        heads, dtype = Heads(kv_heads, kv_heads, size), span.keys.dtype
        new = NewTokens(*np.array([[row], [start], [count]]))
        slots = BatchedAttention(new, heads, self.rows, self.capacity).slots
        for layer in range(layers):
            key, value = (it[layer].transpose([1, 0, 2]).clone() for it in span)
            if self._is_relative and not start:
                self.first_keys(layer, heads, dtype)[row] = key[0]
                key[0] = 0
            for tensor, part in zip(self.layer(layer, heads, dtype), (key, value), strict=True):
                tensor.scatter_(slots, part.reshape([-1, 1, size]))

    @property
    def token_bytes(self) -> int:
        tensors = (tensor for pair in self._layers.values() for tensor in pair)
        return sum(int(it.size) * it.element_size() for it in tensors) // self.rows // self.capacity

    def layer(self, index: int, heads: Heads, dtype: paddle.dtype) -> list[Tensor]:
        """Its keys and its values."""
        if index not in self._layers:
            shape = [self.rows * heads.kv_heads * self.capacity, 1, heads.size]
            self._layers[index] = [paddle.zeros(shape, dtype) for _ in range(2)]
        return self._layers[index]

    def first_keys(self, index: int, heads: Heads, dtype: paddle.dtype) -> Tensor:
        """A layer's, as `[rows, KV heads, size]`."""
        self._is_relative = True
        if index not in self._first_keys:
            self._first_keys[index] = paddle.zeros([self.rows, heads.kv_heads, heads.size], dtype)
        return self._first_keys[index]

    def _by_row(self, layer: int, part: int) -> Tensor:
        tensor = self._layers[layer][part]
        return tensor.reshape([self.rows, -1, self.capacity, tensor.shape[-1]])

    def _resize(self, rows: int, capacity: int) -> None:
        """A tensor at a time, so that memory never holds two caches."""
        kept = paddle.to_tensor([row for row in self._taken if row < self.rows], "int64")
        used = slice(min(capacity, self.capacity))
        for pair, index in product(self._layers.values(), range(2)):
            size = pair[index].shape[-1]
            old = pair[index].reshape([self.rows, -1, self.capacity, size])
            new = paddle.zeros([rows, old.shape[1], capacity, size], old.dtype)
            new[: len(kept), :, used] = paddle.gather(old, kept)[:, :, used]
            pair[index] = new.reshape([-1, 1, size])
        for index, old in self._first_keys.items():
            self._first_keys[index] = paddle.zeros([rows, *old.shape[1:]], old.dtype)
            self._first_keys[index][: len(kept)] = paddle.gather(old, kept)
        self.rows, self.capacity, self._taken = rows, capacity, list(range(len(self._taken)))


class BatchedLayout:
    """New tokens of several sequences, end to end. Each continues its row of the cache."""

    def __init__(self, cache: BatchedCache, new: NewTokens) -> None:
        self._cache, self._new = cache, new
        self._attentions: dict[Heads, BatchedAttention] = {}
        self.positions = new.past.repeat(new.counts) + new.offsets

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, layer: int) -> Tensor:
        cache, new = self._cache, self._new
        if heads not in self._attentions:
            self._attentions[heads] = BatchedAttention(new, heads, cache.rows, cache.capacity)
        attention, cached = self._attentions[heads], cache.layer(layer, heads, qkv.dtype)
        query, key, value = heads.split(qkv)
        # Asked with the prompt, so that its line in the log does not break into a streamed reply.
        has_flash = runs_flash(FLASH_DECODING, qkv, heads)
        if key.dtype != paddle.float32 and not has_flash:
            key = self._less_first(key, cache.first_keys(layer, heads, key.dtype))
        for tensor, part in zip(cached, (key, value), strict=True):
            tensor.scatter_(attention.slots, part.reshape([-1, 1, heads.size]))
        if new.is_decoding and has_flash:
            return attention.attend_flash(query, *cached)
        # Paddle's causal kernels line the first query up with the first key, so they cannot
        # continue a prompt.
        if not new.past.any() and runs_flash(FLASHMASK, qkv, heads):
            return self._prompts.attend_flash(qkv, heads)
        return attention.attend_plain(query, *cached)

    def _less_first(self, key: Tensor, first_keys: Tensor) -> Tensor:
        if self._openings:
            rows, tokens = self._openings
            first_keys.scatter_(rows, paddle.gather(key, tokens))
        return key - paddle.gather(first_keys, self._rows)

    @cached_property
    def _rows(self) -> Tensor:
        return paddle.to_tensor(self._new.rows.repeat(self._new.counts))

    @cached_property
    def _openings(self) -> list[Tensor]:
        """The rows whose sequences begin here and the tokens that begin them, or nothing."""
        rows, tokens = self._new.rows[self._new.past == 0], np.flatnonzero(self.positions == 0)
        return [paddle.to_tensor(it) for it in (rows, tokens) if len(it)]

    @cached_property
    def _prompts(self) -> SharedPrefix:
        return SharedPrefix(self._new.counts[:, None])
