"""Attention over packed rows in plain operations, for where no kernel does it.

Rows are cut into blocks of queries, so that memory is linear in a row's length. Blocks of like
size are padded into one batched matmul, so that many short rows take no more launches than one.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.distributed.fleet.utils import recompute

from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.native import requires_grad

QUERIES_AT_ONCE = 512
SCORES_AT_ONCE = 1 << 25  # Unless one block has more.
# A group's padded scores may be so many times its real ones, and so many more. On an accelerator,
# padding costs less than another round of launches.
_PADDING, _CPU_PADDING = (2.0, 1 << 20), (1.1, 1 << 15)


class Block(NamedTuple):
    """Tokens, by index. Query i sees the keys up to `keys[last[i]]`, within any window."""

    queries: np.ndarray
    keys: np.ndarray
    last: np.ndarray


class PlainAttention:
    """Holds its indices on the device, for all layers. Outputs are in the order of `blocks`."""

    def __init__(self, blocks: Sequence[Block], heads: Heads) -> None:
        self._heads, self._groups, total = heads, [], 0
        starts = np.zeros(len(blocks), int)
        for members in _grouped(blocks, heads.queries):
            parts = zip(*(blocks[i] for i in members), strict=True)
            queries, keys, last = map(_stacked, parts)
            indices = (
                queries.ravel(),
                keys.ravel(),
                np.arange(keys.shape[1]),
                last[:, :, None, None],
            )
            self._groups.append([paddle.to_tensor(it, "int32") for it in indices])
            starts[members] = total + queries.shape[1] * np.arange(len(members))
            total += queries.size
        real = (start + np.arange(len(it.last)) for start, it in zip(starts, blocks, strict=True))
        self._real = paddle.to_tensor(np.concatenate(list(real)))

    def __call__(self, qkv: Tensor, dropout: float, keep_scores: bool) -> Tensor:
        """Without `keep_scores`, the backward pass makes them again, a group at a time."""
        parts, results = [x.contiguous() for x in self._heads.split(qkv)], []
        again = not keep_scores and paddle.is_grad_enabled() and requires_grad(qkv)
        for indices in self._groups:
            run = partial(self._attend, *indices, dropout)
            results.append(recompute(run, *parts) if again else run(*parts))
        return paddle.gather(paddle.concat(results), self._real)

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        slots: Tensor,
        last: Tensor,
        dropout: float,
        *qkv: Tensor,
    ) -> Tensor:
        heads, (blocks, count, _, _) = self._heads, last.shape
        length, share = slots.shape[0], heads.queries // heads.kv_heads

        def by_key_head(x: Tensor, tokens: Tensor) -> Tensor:
            """The queries that share a key head become more rows of one matmul."""
            x = paddle.gather(x, tokens).reshape([tokens.shape[0], heads.kv_heads, -1])
            # On a CPU, a transpose takes ten times as long where an axis is 1, as `blocks` may be.
            return x.transpose([1, 0, 2]).reshape([heads.kv_heads, blocks, -1, heads.size])

        query, key, value = map(by_key_head, qkv, (queries, keys, keys))
        with paddle.amp.auto_cast(enable=False):  # Scores overflow fp16, and are coarse in bf16.
            distance = last - slots
            hidden = (distance < 0) | (distance >= heads.window) if heads.window else distance < 0
            bias = (hidden.astype("float32") * -1e30).expand([-1, -1, share, -1])
            query = query.astype("float32") * heads.score_scale
            scores = paddle.matmul(query, key.astype("float32"), transpose_y=True)
            weights = F.softmax(scores + bias.reshape([blocks, -1, length])).astype(value.dtype)
            mixed = paddle.matmul(F.dropout(weights, dropout) if dropout else weights, value)
        return heads.join(mixed.reshape([heads.kv_heads, blocks * count, -1]).transpose([1, 0, 2]))


def in_blocks(start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, QUERIES_AT_ONCE):
        yield np.arange(first, min(first + QUERIES_AT_ONCE, stop))


def _grouped(blocks: Sequence[Block], heads: int) -> Iterator[list[int]]:
    """Largest first, for as long as a group is not too large, nor mostly padding."""
    sizes = [(len(block.keys), len(block.queries)) for block in blocks]
    members: list[int] = []
    length = count = real = 0
    factor, more = _CPU_PADDING if paddle.get_device() == "cpu" else _PADDING
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        keys, queries = sizes[index]
        padded = heads * (len(members) + 1) * length * max(count, queries)
        if padded > min(SCORES_AT_ONCE, factor * heads * (real + keys * queries) + more):
            yield members
            members, length, count, real = [], 0, 0, 0
        members.append(index)
        length, count, real = max(length, keys), max(count, queries), real + keys * queries
    yield members


def _stacked(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Each is padded with its own last entry, so that a NaN stays within its row."""
    rows = list(rows)
    lengths = np.array([len(row) for row in rows])[:, None]
    starts = np.cumsum(lengths, axis=0) - lengths
    return np.concatenate(rows)[starts + np.minimum(np.arange(lengths.max()), lengths - 1)]
