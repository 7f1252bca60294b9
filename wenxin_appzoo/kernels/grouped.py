"""Grouped matmul, for MoE: each group of rows has its own matrix.

Without the compiled kernels, neighboring groups of one size share a batched matmul. Paddle's
`batched_gemm` would save no launches: it calls cuBLAS once for each group.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeAlias

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.native import (
    Backward,
    differentiable,
    requires_grad,
    runs_natively,
    save_for_backward,
)

GATHERED_AT_ONCE = 2**26  # Weights that may be copied to save launches.
DECODED_AT_ONCE = 2**26  # Weights of a stack that are widened or dequantized together.

Chosen: TypeAlias = slice | Tensor  # Of a stack's matrices.


class Run(NamedTuple):
    """Neighboring groups of one size."""

    groups: slice
    rows: slice

    def of(self, x: Tensor) -> Tensor:
        """Its rows, as `[groups, size, width]`."""
        return x[self.rows].reshape([self.groups.stop - self.groups.start, -1, x.shape[1]])


class Grouping:
    """The groups' rows lie end to end, and `sizes` counts them.

    On an accelerator they also form tiles of `tile` rows, and `owners` has each tile's group.
    Without `sizes`, no group has more than one tile, and the tiles are in any order.
    """

    def __init__(
        self, sizes: np.ndarray | None, owners: Tensor | None = None, tile: int = 1
    ) -> None:
        self.sizes, self.owners, self.tile = sizes, owners, tile

    @cached_property
    def _spans(self) -> list[tuple[int, int, int]]:
        """Each run's first group, its number of groups, and their size."""
        if self.sizes is None:
            return [(owner, 1, self.tile) for owner in self._owners.tolist()]
        spans, first = [], 0
        for size, equal in groupby(self.sizes.tolist()):
            spans.append((first, count := len(list(equal)), size))
            first += count
        return [span for span in spans if span[2]]

    @cached_property
    def _owners(self) -> Tensor:
        if self.owners is not None or self.sizes is None:
            return self.owners
        return paddle.to_tensor(np.arange(len(self.sizes)).repeat(self.sizes))

    @cached_property
    def _counts(self) -> Tensor:
        return paddle.to_tensor(self.sizes, "int64")

    def runs(self, longest: int = sys.maxsize) -> Iterator[Run]:
        row = 0
        for first, count, size in self._spans:
            for start in range(first, first + count, longest):
                stop = min(start + longest, first + count)
                yield Run(slice(start, stop), slice(row, row := row + (stop - start) * size))

    def gathers(self, inputs: int, outputs: int) -> bool:
        """Whether each tile had better get a copy of its matrix, so that one matmul does all."""
        if self.owners is None or (self.sizes is not None and len(self._spans) == 1):
            return False
        is_narrow = min(inputs, outputs) <= self.tile  # The copies are no larger than the rows.
        return is_narrow or self.owners.shape[0] * inputs * outputs <= GATHERED_AT_ONCE

    def tiles(self, x: Tensor) -> Tensor:
        return x.reshape([-1, self.tile, x.shape[1]])

    def scaled(self, x: Tensor, factors: Tensor) -> Tensor:
        """Each row times its group's row of `factors`."""
        own = paddle.gather(factors, self._owners).astype(x.dtype)
        return (self.tiles(x) * own.unsqueeze(1)).reshape(x.shape)

    def counts(self, groups: int, rows: int) -> Tensor:
        """For a compiled kernel, which sees only addresses."""
        if self.sizes is None or (len(self.sizes), self.sizes.sum()) != (groups, rows):
            raise ValueError(f"Expected {groups} groups of {rows} rows in all, not {self.sizes}.")
        return self._counts


Groups = Grouping | None  # None gives every row to every group.


def grouped_linear(x: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """`weight` is `[groups, in, out]`, and may be of a narrower type than `x`.

    A static graph knows no sizes. There the result is `[groups, rows, out]`.
    """
    return paddle.matmul(x, weight) if groups is None else _grouped(x, weight, groups)


def grouped_outer(a: Tensor, b: Tensor, groups: Grouping, count: int) -> Tensor:
    """For each of `count` groups, its rows of `a`, transposed, times those of `b`. No gradient."""
    (rows, height), width = a.shape, b.shape[1]
    if runs_natively(a):
        native.require_shape(b, rows, width)
        products = native.empty(count, height, width)
        sizes = groups.counts(count, rows), *products.shape
        native.library.grouped_outer(a, b, products, *sizes, native.IN_BF16.get())
        return products
    if groups.gathers(height, width):
        each = paddle.matmul(groups.tiles(a), groups.tiles(b), transpose_x=True).flatten(1)
        owned = F.one_hot(groups.owners, count).astype(a.dtype)  # A matmul sums in fp32.
        return paddle.matmul(owned, each, transpose_x=True).reshape([count, height, width])
    parts, done = [], 0
    for run in sorted(groups.runs(), key=lambda run: run.groups.start):
        if run.groups.start > done:
            parts.append(paddle.zeros([run.groups.start - done, height, width], a.dtype))
        parts.append(paddle.matmul(run.of(a), run.of(b), transpose_x=True))
        done = run.groups.stop
    if done < count:
        parts.append(paddle.zeros([count - done, height, width], a.dtype))
    return joined(parts)


def batched_products(
    x: Tensor,
    groups: Grouping,
    matrices: Callable[[Chosen], Tensor],
    sides: tuple[int, int],
    *,
    transposed: bool,
    decodes: bool = True,
) -> Tensor:
    """`matrices` gives those that are asked for, in the type of `x`.

    If it `decodes` them, it is asked for few at a time, and for many rows only once.
    """

    def product(rows: Tensor, chosen: Chosen) -> Tensor:
        return paddle.matmul(rows, matrices(chosen), transpose_y=transposed).flatten(0, 1)

    if groups.gathers(*sides) and not (decodes and groups.tile > 1):
        return product(groups.tiles(x), groups.owners)
    longest = max(1, DECODED_AT_ONCE // math.prod(sides)) if decodes else sys.maxsize
    return joined([product(run.of(x), run.groups) for run in groups.runs(longest)])


def taken(stack: Tensor, chosen: Chosen) -> Tensor:
    """A slice is a view."""
    if isinstance(chosen, slice):
        return stack[chosen]
    if stack.dtype == paddle.int8:  # A GPU's gather moves an element a thread.
        return paddle.gather(stack.view("int32"), chosen).view("int8")
    return paddle.gather(stack, chosen)


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(parts)


@differentiable
def _grouped(x: Tensor, weight: Tensor, groups: Grouping) -> tuple[Tensor, Backward]:
    to_x, inputs = requires_grad(x), save_for_backward(x) if requires_grad(weight) else None

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        return (
            _products(dy, weight, groups, transposed=True) if to_x else None,
            grouped_outer(inputs(), dy, groups, weight.shape[0]) if inputs else None,
        )

    return _products(x, weight, groups, transposed=False), backward


def _products(x: Tensor, weight: Tensor, groups: Grouping, transposed: bool) -> Tensor:
    (count, *sides), rows = weight.shape, x.shape[0]
    depth, width = reversed(sides) if transposed else sides
    if not runs_natively(x):
        widens = weight.dtype != x.dtype

        def matrices(chosen: Chosen) -> Tensor:
            return taken(weight, chosen).astype(x.dtype) if widens else taken(weight, chosen)

        sizes = depth, width
        return batched_products(x, groups, matrices, sizes, transposed=transposed, decodes=widens)
    bf16 = weight.dtype == paddle.bfloat16
    if not (bf16 or weight.dtype == paddle.float32):
        raise ValueError(f"Cannot multiply float32 by {weight.dtype} of {weight.shape}.")
    native.require_shape(x, rows, depth)
    y, counts = native.empty(rows, width), groups.counts(count, rows)
    settings = transposed, bf16, native.IN_BF16.get()
    native.library.grouped_matmul(x, weight, y, counts, count, depth, width, *settings)
    return y
