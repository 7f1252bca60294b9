"""LayerNorm and RMSNorm, of `[tokens, hidden]`."""

from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import Tensor
from paddle.incubate.nn.functional import fused_rms_norm_ext

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.dense import column_sums
from wenxin_appzoo.kernels.fast_paths import Case, FastPath
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.native import (
    Backward,
    differentiable,
    recomputable,
    requires_grad,
    runs_natively,
)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    if runs_natively(x) and x.ndim == 2:
        native.require_shape(bias, x.shape[1])
        return _norm(x, weight, bias, epsilon)
    if native.is_eager_on_cpu(x) and requires_grad(x) and not requires_grad(weight):
        # Paddle's CPU kernel leaves a frozen weight out of the input's gradient.
        return F.layer_norm(x, weight.shape, epsilon=epsilon) * weight + bias
    return F.layer_norm(x, weight.shape, weight, bias, epsilon=epsilon)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if runs_natively(x) and x.ndim == 2:
        return _norm(x, weight, None, epsilon)
    return (rms_norm_fused if RMS_NORM.runs_on(x) else rms_norm_reference)(x, weight, epsilon)


def rms_norm_fused(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The kernel has no fp16. It sums in fp32 in any case."""
    dtype = paddle.bfloat16 if x.dtype == weight.dtype == paddle.bfloat16 else paddle.float32
    return fused_rms_norm_ext(x.astype(dtype), weight.astype(dtype), epsilon)[0]


def rms_norm_reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.astype("float32")
    squares = x.square() if native.is_eager_on_cpu(x) else x.pow(2)  # There, 20 times as fast.
    return x * paddle.rsqrt(squares.mean(axis=-1, keepdim=True) + epsilon) * weight.astype(x.dtype)


def _rms_norm_cases(dtype: str) -> list[Case]:
    fused, plain = (partial(norm, epsilon=1e-5) for norm in (rms_norm_fused, rms_norm_reference))
    return [Case(fused, plain, [shape, shape[-1:]]) for shape in [(37, 1024), (37, 3, 64)]]


RMS_NORM = FastPath("Fused RMSNorm", _rms_norm_cases)


def rms_norm_heads(
    qkv: Tensor, heads: Heads, query_weight: Tensor, key_weight: Tensor, epsilon: float
) -> Tensor:
    """RMSNorm of each query head and each key head of a fused projection (QK norm)."""
    if runs_natively(qkv):
        return _norm_heads(qkv, query_weight, key_weight, heads, epsilon)
    query, key, value = heads.split(qkv)
    query, key = (
        rms_norm(x, weight, epsilon).astype(qkv.dtype)
        for x, weight in ((query, query_weight), (key, key_weight))
    )
    return paddle.concat([query, key, value], axis=1).reshape([-1, heads.width])


@differentiable
def _norm_heads(
    qkv: Tensor, query_weight: Tensor, key_weight: Tensor, heads: Heads, epsilon: float
) -> tuple[Tensor, Backward]:
    rows, weights = qkv.shape[0], (query_weight, key_weight)
    native.require_shape(qkv, rows, heads.width)
    for weight in weights:
        native.require_shape(weight, heads.size)
    y, sizes = native.empty(*qkv.shape), (rows, heads.queries, heads.kv_heads, heads.size)
    native.library.norm_heads(qkv, *weights, y, *sizes, epsilon)

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, shares = native.empty(*qkv.shape), native.empty(rows, 2 * heads.size)
        native.library.norm_heads_backward(qkv, *weights, dy, dx, shares, *sizes, epsilon)
        # Cloned, as a gradient that is a view would share its memory with the other.
        return dx, *(half.clone() for half in column_sums(shares).chunk(2))

    return y, backward


@recomputable
@differentiable
def _norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Backward]:
    rows, width = x.shape
    native.require_shape(weight, width)
    y = native.empty(rows, width)
    native.library.norm(x, weight, bias, y, rows, width, epsilon)

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = native.empty(rows, width)
        shares = native.empty(rows, width) if requires_grad(weight) else None
        native.library.norm_backward(
            x, weight, dy, dx, shares, rows, width, epsilon, bias is not None
        )
        d_weight = None if shares is None else column_sums(shares)
        return dx, d_weight, column_sums(dy) if requires_grad(bias) else None

    return y, backward
