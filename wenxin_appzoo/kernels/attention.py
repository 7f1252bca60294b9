"""Attention, the only operation that knows where rows begin and end.

Hidden states are flat, and a layout says which tokens form a row. It turns a fused projection into
`[tokens, hidden]`, or with `first_only` into `[rows, hidden]`, for each row's first token.
"""

from functools import cached_property, partial
from itertools import pairwise
from typing import Protocol

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from wenxin_appzoo.kernels import flash, plain_attention
from wenxin_appzoo.kernels.fast_paths import Case
from wenxin_appzoo.kernels.heads import Heads, attend_natively
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.plain_attention import Block, PlainAttention, in_blocks

_MASKED = -1e4  # Far enough below any score, and finite in fp16.


class Layout(Protocol):
    def first(self, hidden: Tensor) -> Tensor:
        """The state of each row's first token."""

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, first_only: bool) -> Tensor: ...


class Padded:
    """Rows of one length under a 0/1 mask. It is what a static graph runs, in fp32."""

    def __init__(self, mask: Tensor) -> None:
        shape = paddle.shape(mask)
        self.rows, self.mask = shape[0], mask
        self.bias = ((1.0 - mask.astype("float32")) * _MASKED).unsqueeze([1, 2])

    def by_row(self, hidden: Tensor) -> Tensor:
        return hidden.reshape([self.rows, -1, hidden.shape[-1]])

    def first(self, hidden: Tensor) -> Tensor:
        return self.by_row(hidden)[:, 0]

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, first_only: bool) -> Tensor:
        def by_head(x: Tensor) -> Tensor:
            return x.reshape([self.rows, -1, heads.queries, heads.size]).transpose([0, 2, 1, 3])

        query, key, value = heads.split(qkv)
        query = (self.first(heads.join(query)) if first_only else query) * heads.score_scale
        scores = paddle.matmul(by_head(query), by_head(key), transpose_y=True)
        weights = F.softmax(scores + self.bias.astype(scores.dtype))
        if dropout:
            weights = F.dropout(weights, dropout)
        return heads.join(paddle.matmul(weights, by_head(value)).transpose([0, 2, 1, 3]))


class Packed:
    """Rows end to end, with no padding. What it puts on the device serves every layer."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        self.bounds = np.concatenate([[0], np.cumsum(lengths)])
        self._plain: dict[tuple[Heads, bool], PlainAttention] = {}

    def first(self, hidden: Tensor) -> Tensor:
        return paddle.gather(hidden, self._starts)

    def by_row(self, hidden: Tensor) -> Tensor:
        """Padded to `[rows, longest, width]` with values that only `mask` tells from real ones."""
        places = self.bounds[:-1, None] + np.arange(self.lengths.max()) * self._is_real
        return paddle.gather(hidden, paddle.to_tensor(places.ravel())).reshape([*places.shape, -1])

    @property
    def mask(self) -> Tensor:
        return paddle.to_tensor(self._is_real)

    def attend(self, qkv: Tensor, heads: Heads, dropout: float, first_only: bool) -> Tensor:
        if runs_natively(qkv):
            bounds, forks = self.bounds.tolist(), [0] * len(self.lengths)
            return attend_natively(qkv, heads, bounds, forks, 1, False, first_only, dropout)
        if flash.runs_flash(FLASH_DROPOUT if dropout else FLASH_ATTENTION, qkv, heads):
            return self.attend_flash(qkv, heads, dropout, first_only)
        return self.attend_reference(qkv, heads, dropout, first_only)

    def attend_flash(
        self, qkv: Tensor, heads: Heads, dropout: float = 0.0, first_only: bool = False
    ) -> Tensor:
        (query, key, value), longest = flash.padded_heads(qkv, heads), int(self.lengths.max())
        mixed, _ = flash_attn_unpadded(
            self.first(query) if first_only else query,
            key,
            value,
            cu_seqlens_q=self._one_each if first_only else self._edges,
            cu_seqlens_k=self._edges,
            max_seqlen_q=1 if first_only else longest,
            max_seqlen_k=longest,
            scale=heads.score_scale,
            dropout=dropout,
        )
        return flash.joined_heads(mixed, heads)

    def attend_reference(
        self, qkv: Tensor, heads: Heads, dropout: float = 0.0, first_only: bool = False
    ) -> Tensor:
        if (heads, first_only) not in self._plain:
            blocks = [
                Block(queries, np.arange(start, stop), np.full(len(queries), stop - start - 1))
                for start, stop in pairwise(self.bounds.tolist())
                for queries in in_blocks(start, start + 1 if first_only else stop)
            ]
            self._plain[heads, first_only] = PlainAttention(blocks, heads)
        # The scores of a text are worth keeping. Those of an image would take tens of gigabytes.
        keep_scores = first_only or self.lengths.max() <= plain_attention.QUERIES_AT_ONCE
        return self._plain[heads, first_only](qkv, dropout, keep_scores)

    @cached_property
    def table(self) -> Tensor:
        """For a compiled block: the bounds, and that no row forks."""
        return paddle.to_tensor(np.concatenate([self.bounds, 0 * self.lengths]), "int64")

    @cached_property
    def _is_real(self) -> np.ndarray:
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    @cached_property
    def _starts(self) -> Tensor:
        return paddle.to_tensor(self.bounds[:-1])

    @cached_property
    def _edges(self) -> Tensor:
        return paddle.to_tensor(self.bounds, "int32")

    @cached_property
    def _one_each(self) -> Tensor:
        return paddle.to_tensor(np.arange(len(self.bounds)), "int32")


def _flash_cases(dtype: str, size: int) -> list[Case]:
    layout, heads = Packed(np.array([1, 131])), Heads(1, 1, size)
    both = layout.attend_flash, layout.attend_reference
    pairs = ([partial(it, heads=heads, first_only=only) for it in both] for only in (False, True))
    return [Case(fast, plain, [(132, heads.width)]) for fast, plain in pairs]


def _dropout_cases(dtype: str, size: int) -> list[Case]:
    attend = Packed(np.array([size])).attend_flash
    return [flash.dropout_case(attend, dtype, size, causal=False), *_flash_cases(dtype, size)]


FLASH_ATTENTION = flash.flash_path("FlashAttention", _flash_cases)
FLASH_DROPOUT = flash.flash_path("FlashAttention with dropout", _dropout_cases)
