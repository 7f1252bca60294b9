"""Matrix multiplication. The references are Paddle's `matmul` and `linear`."""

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
from wenxin_appzoo.kernels.precision import lowered

_FEW = 24  # `kFewRows` of cpu/matmul.h.


def linear(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """`x` is `[tokens, in]` and `weight` is `[in, out]`. `addend` is a bias, or `[tokens, out]`."""
    if runs_natively(x) and x.ndim == 2 and x.shape[1]:
        return _linear(x, weight, addend)
    x, weight = alike(x, weight)
    if addend is None or addend.ndim == 1:
        return F.linear(x, weight, None if addend is None else alike(x, addend)[1])
    return addend + paddle.matmul(x, weight)


def alike(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """In one type, as Paddle's operations need. A frozen weight may be held in a narrower one."""
    x, weight = lowered(x), lowered(weight)
    return x, weight if weight.dtype == x.dtype else weight.astype(x.dtype)


def can_fold_lora(x: Tensor, weight: Tensor) -> bool:
    """Whether `adapted_linear` pays: a pass over the weight is cheaper than one over the output.

    In bf16, the sum would round a small adapter away.
    """
    return (
        runs_natively(x)
        and not native.IN_BF16.get()
        and x.ndim == 2
        and x.shape[0] > x.shape[1] // 2
        and not requires_grad(weight)
    )


def matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    if runs_natively(a) and not (
        paddle.is_grad_enabled() and (requires_grad(a) or requires_grad(b))
    ):
        return _product(a, b, None, transpose_a, transpose_b)
    return paddle.matmul(*alike(a, b), transpose_a, transpose_b)


def column_sums(x: Tensor) -> Tensor:
    return _product(paddle.ones([1, x.shape[0]]), x, exact=True).reshape([-1])


@differentiable
def _linear(x: Tensor, weight: Tensor, addend: Tensor | None) -> tuple[Tensor, Backward]:
    # A frozen weight's input is not kept, and neither is the addend.
    to_x, inputs = requires_grad(x), save_for_backward(x) if requires_grad(weight) else None
    to_bias = addend is not None and requires_grad(addend) and addend.ndim == 1

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        return (
            _product(dy, weight, transpose_b=True) if to_x else None,
            _outer(inputs(), dy) if inputs else None,
            column_sums(dy) if to_bias else dy,
        )

    return _product(x, weight, addend), backward


@differentiable
def adapted_linear(
    x: Tensor, weight: Tensor, down: Tensor, up: Tensor, addend: Tensor | None
) -> tuple[Tensor, Backward]:
    """`linear` with `weight + down @ up`, where `can_fold_lora` allows. A bias must be frozen."""
    to_x, inputs, narrow = requires_grad(x), save_for_backward(x), _product(x, down)

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        d_narrow, d_up = _product(dy, up, transpose_b=True), _outer(narrow, dy)
        dx = _product(dy, weight, transpose_b=True, lora=(down, up)) if to_x else None
        return dx, None, _outer(inputs(), d_narrow), d_up, dy

    return _product(x, weight, addend, lora=(down, up)), backward


def folded(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    if weight.dtype != paddle.bfloat16:
        return _product(down, up, weight, exact=True)
    wide = native.empty(*weight.shape)
    native.library.widen(weight, wide, int(weight.size))
    return _product(down, up, wide, out=wide, exact=True)


def _outer(x: Tensor, dy: Tensor) -> Tensor:
    """A weight's gradient. A product of few rows is much faster than one of few columns."""
    if dy.shape[1] <= _FEW < x.shape[1]:
        return transposed(_product(dy, x, transpose_a=True))
    return _product(x, dy, transpose_a=True)


def transposed(weight: Tensor) -> Tensor:
    if not runs_natively(weight):
        return weight.T
    rows = native.empty(*reversed(weight.shape))
    native.library.transpose(weight, rows, *weight.shape)
    return rows


def _product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: Tensor | None = None,
    exact: bool = False,
    lora: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    m, k = reversed(a.shape) if transpose_a else a.shape
    depth, n = reversed(b.shape) if transpose_b else b.shape
    b_is_bf16, rank = b.dtype == paddle.bfloat16, lora[0].shape[1] if lora else 0
    if depth != k or not (b_is_bf16 or b.dtype == paddle.float32):
        raise ValueError(f"Cannot multiply float32 of {[m, k]} by {b.dtype} of {[depth, n]}.")
    if lora:
        native.require_shape(lora[0], b.shape[0], rank)
        native.require_shape(lora[1], rank, b.shape[1])
    c = native.empty(m, n) if out is None else out
    native.library.matmul(
        *(a, b, addend, c, m, n, k, transpose_a, transpose_b, native.addend_row(addend, m, n)),
        *(b_is_bf16, native.IN_BF16.get() and not exact, *(lora or (None, None)), rank),
    )
    return c
