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
    """Whether `adapted_linear` pays: a pass over the weight is cheaper than one over the output."""
    return (
        runs_natively(x)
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
    return _product(paddle.ones([1, x.shape[0]]), x).reshape([-1])


@differentiable
def _linear(x: Tensor, weight: Tensor, addend: Tensor | None) -> tuple[Tensor, Backward]:
    # A frozen weight's input is not kept, and neither is the addend.
    to_x, inputs = requires_grad(x), save_for_backward(x) if requires_grad(weight) else None
    to_bias = addend is not None and requires_grad(addend) and addend.ndim == 1

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        return (
            _product(dy, weight, transpose_b=True) if to_x else None,
            _product(inputs(), dy, transpose_a=True) if inputs else None,
            column_sums(dy) if to_bias else dy,
        )

    return _product(x, weight, addend), backward


@differentiable
def adapted_linear(
    x: Tensor, weight: Tensor, down: Tensor, up: Tensor, addend: Tensor | None
) -> tuple[Tensor, Backward]:
    """`linear` with `weight + down @ up`, where `can_fold_lora` allows. A bias must be frozen."""
    to_x, inputs = requires_grad(x), save_for_backward(x)

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        x = inputs()
        return (
            _product(dy, folded(weight, down, up), transpose_b=True) if to_x else None,
            None,
            _product(x, _product(dy, up, transpose_b=True), transpose_a=True),
            _product(_product(x, down), dy, transpose_a=True),
            dy,
        )

    return _product(x, folded(weight, down, up), addend), backward


def folded(weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
    if weight.dtype != paddle.bfloat16:
        return _product(down, up, weight)
    wide = native.empty(*weight.shape)
    native.library.widen(weight, wide, int(weight.size))
    return _product(down, up, wide, out=wide)


def _product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    m, k = reversed(a.shape) if transpose_a else a.shape
    depth, n = reversed(b.shape) if transpose_b else b.shape
    bf16 = b.dtype == paddle.bfloat16
    if depth != k or not (bf16 or b.dtype == paddle.float32):
        raise ValueError(f"Cannot multiply float32 of {[m, k]} by {b.dtype} of {[depth, n]}.")
    c = native.empty(m, n) if out is None else out
    addend_row = native.addend_row(addend, m, n)
    native.library.matmul(a, b, addend, c, m, n, k, transpose_a, transpose_b, addend_row, bf16)
    return c
