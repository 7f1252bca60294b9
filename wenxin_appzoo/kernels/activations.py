"""GELU, SwiGLU, GeGLU and dropout."""

import math
from collections.abc import Callable

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.fast_paths import Case, FastPath
from wenxin_appzoo.kernels.native import Backward, differentiable, recomputable, runs_natively

SWIGLU = FastPath("Fused SwiGLU", lambda _: [Case(_swiglu_fused, swiglu_reference, [(37, 256)])])


def gelu(x: Tensor) -> Tensor:
    return _gelu(x) if runs_natively(x) else F.gelu(x)


def swiglu(gate_and_up: Tensor) -> Tensor:
    if runs_natively(gate_and_up):
        return _gated(gate_and_up, native.library.swiglu)
    is_fused = native.is_eager_on_cpu(gate_and_up) or SWIGLU.runs_on(gate_and_up)
    return (_swiglu_fused if is_fused else swiglu_reference)(gate_and_up)


def _swiglu_fused(gate_and_up: Tensor) -> Tensor:
    return paddle._C_ops.swiglu(gate_and_up, None)  # Its public name moved between versions.


def swiglu_reference(gate_and_up: Tensor) -> Tensor:
    gate, up = paddle.split(gate_and_up, 2, axis=-1)
    return gate * F.sigmoid(gate) * up  # On a CPU, the gradient of `silu` is NaN far below zero.


def geglu(gate_and_up: Tensor) -> Tensor:
    """With GELU's tanh form."""
    if runs_natively(gate_and_up):
        return _gated(gate_and_up, native.library.geglu)
    gate, up = paddle.split(gate_and_up, 2, axis=-1)
    return F.gelu(gate, approximate=True) * up


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate:
        return x
    return _dropout(x, rate, native.draw_seed()) if runs_natively(x) else F.dropout(x, rate)


@recomputable
@differentiable
def _gelu(x: Tensor) -> tuple[Tensor, Backward]:
    def run(dy: Tensor | None) -> Tensor:
        out = native.empty(*x.shape)
        native.library.gelu(x, dy, out, math.prod(x.shape))
        return out

    return run(None), lambda dy: (run(dy),)


@recomputable
@differentiable
def _gated(x: Tensor, kernel: Callable[..., None]) -> tuple[Tensor, Backward]:
    rows, width = x.shape[:-1], x.shape[-1] // 2
    native.require_shape(x, *rows, 2 * width)

    def run(dy: Tensor | None, out: Tensor) -> Tensor:
        kernel(x, dy, out, math.prod(rows), width)
        return out

    return run(None, native.empty(*rows, width)), lambda dy: (run(dy, native.empty(*x.shape)),)


@differentiable
def _dropout(x: Tensor, rate: float, seed: int) -> tuple[Tensor, Backward]:
    def drop(values: Tensor) -> Tensor:
        out = native.empty(*values.shape)
        native.library.dropout(values, out, math.prod(values.shape), rate, seed)
        return out

    return drop(x), lambda dy: (drop(dy),)
