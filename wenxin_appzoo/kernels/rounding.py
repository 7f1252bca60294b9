"""Activation quantization to FP8 (E4M3) or int8, and the Hadamard transform against outliers."""

import math
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.fast_paths import Case, FastPath, capability
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.kernels.quantized_weight import GROUP, KINDS, LARGEST, Kind, hadamard_matrix

Scale: TypeAlias = float | Tensor  # As a tensor, it need not be copied to the host.


def hadamard(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Each block of the last axis times the matrix, and the largest magnitude in the result."""
    if not runs_natively(x):
        y = mixed(x, block)
        return y, y.abs().max().astype("float32").reshape([1])
    _require_blocks(x, block)
    y, largest = native.empty(*x.shape), native.empty(1)
    native.library.hadamard(x, y, largest, math.prod(x.shape), block)
    return y, largest


def mixed(x: Tensor, block: int) -> Tensor:
    """What `hadamard` gives first."""
    if block == 1:
        return x
    if runs_natively(x):
        return hadamard(x, block)[0]
    _require_blocks(x, block)
    matrix = _hadamard_matrix(block, x.dtype, paddle.get_device())
    return paddle.matmul(x.reshape([-1, block]), matrix).reshape(x.shape)


def _require_blocks(x: Tensor, block: int) -> None:
    if x.shape[-1] % block:
        raise ValueError(f"{x.shape[-1]} values make no blocks of {block}.")


@cache
def _hadamard_matrix(block: int, dtype: Any, device: str) -> Tensor:
    return paddle.to_tensor(hadamard_matrix(block)).astype(dtype)


def encoded(x: Tensor, scale: Scale, kind: Kind) -> Tensor:
    """The nearest levels, ties to even. What is too large becomes the largest."""
    scaled = (x.astype("float32") / scale).clip(-LARGEST[kind], LARGEST[kind])
    if kind == "e4m3":
        return scaled.astype("float8_e4m3fn")
    return ((scaled + 12582912.0) - 12582912.0).astype("int8")  # `round` takes ties away from 0.


def rounded(x: Tensor, scale: Scale | None, kind: Kind) -> Tensor:
    """Still in float. Without a `scale`, each row has its own."""
    if scale is not None and runs_natively(x):
        y = native.empty(*x.shape)
        native.library.round_to(x, y, math.prod(x.shape), scale, KINDS.index(kind))
        return y
    if scale is None:
        scale = x.abs().max(axis=-1, keepdim=True).astype("float32") / LARGEST[kind] + 1e-30
    return (encoded(x, scale, kind).astype("float32") * scale).astype(x.dtype)


def padded(levels: Tensor) -> Tensor:
    """What `encoded` gave, as `QuantizedMatrix` takes it."""
    levels, missing = levels.view("int8"), -levels.shape[-1] % GROUP
    return F.pad(levels.astype("int32"), [0, 0, 0, missing]).astype("int8") if missing else levels


def rounded_linear(
    x: Tensor, scale: Scale | None, matrix: QuantizedMatrix, addend: Tensor | None, groups: Groups
) -> Tensor:
    """Both factors are in 8 bits. Where no kernel multiplies those, their values are."""
    if groups is None and matrix.kind == "int8" and runs_natively(x):
        sizes = x.shape[0], matrix.outputs, matrix.inputs
        native.require_shape(x, sizes[0], sizes[2])
        y, addend_row = native.empty(*sizes[:2]), native.addend_row(addend, *sizes[:2])
        native.library.int8_matmul(
            x, matrix.packed, matrix.scales, addend, y, *sizes, scale or 0.0, addend_row
        )
        return y
    fits = matrix.kind == "e4m3" and not (matrix.inputs % GROUP or matrix.outputs % 16)
    if fits and groups is None and scale is not None and FP8.runs_on(x):
        y = _fp8_product(x, scale, matrix)
        return y if addend is None else y + addend
    return matrix.forward(rounded(x, scale, matrix.kind), addend, groups)


def _fp8_product(x: Tensor, scale: Scale, matrix: QuantizedMatrix) -> Tensor:
    """The kernel wants its scale on the host, so it is applied afterward. bf16 has the range."""
    factors = encoded(x, scale, "e4m3"), matrix.packed.view("float8_e4m3fn")
    y = paddle.linalg.fp8_fp8_half_gemm_fused(*factors, transpose_y=True, output_dtype="bfloat16")
    both = matrix.scales[0] * scale
    if x.dtype == paddle.bfloat16:
        return y.multiply_(both.astype(y.dtype))
    return y.astype("float32").multiply_(both).astype(x.dtype)


def _fp8_obstacle(dtype: str) -> str | None:
    if capability() >= 89:
        return None
    return f"it needs compute capability 8.9, and this GPU's is {capability() / 10}"


def _fp8_cases(dtype: str) -> list[Case]:
    rows = paddle.to_tensor(np.random.default_rng(1).normal(size=(48, 128)), "float32")
    packed, scale = padded(encoded(rows, 0.01, "e4m3")), 2**-6
    matrix = QuantizedMatrix("e4m3", packed, paddle.full([48, 1], 0.01, "float32"), 128)

    def plain(x: Tensor) -> Tensor:
        return matrix.forward(rounded(x, scale, "e4m3"), None, None)

    fused = partial(_fp8_product, scale=scale, matrix=matrix)
    return [Case(fused, plain, [(37, 128)], gradients=False, tolerance=0.02)]  # It gives bf16.


FP8 = FastPath("FP8 matmul", _fp8_cases, obstacle=_fp8_obstacle)
