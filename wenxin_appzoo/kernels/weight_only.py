"""Integer weights in the layout of Paddle's weight-only kernels, which need a GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import quant

from wenxin_appzoo.kernels.fast_paths import Case, FastPath, capability
from wenxin_appzoo.kernels.grouped import Chosen, Grouping, Groups, batched_products, joined, taken
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.kernels.quantized_weight import GROUP, LARGEST, Kind, QuantizedWeight

_ARCHITECTURES = (80, 86, 89, 90)  # They share one layout.
_INTERLEAVED = {"int8": 2, "int4": 4}  # Outputs whose groups take turns in memory.
_LARGE_EXPERT = 2**22  # Weights that take longer to decode than a kernel takes to launch.


def takes(codes: QuantizedWeight) -> bool:
    """Whether the current device has kernels for these that work."""
    fits = codes.kind in _INTERLEAVED and not any(n % GROUP for n in codes.levels.shape[-2:])
    return fits and not WEIGHT_ONLY.why_not("bfloat16", codes.kind)


def laid_out(levels: np.ndarray, kind: str, arch: int) -> Tensor:
    """Paddle lays out only what it rounds itself. A further group of the largest level makes its
    scales 1, so that it keeps our levels, and is then cut off.
    """
    if kind == "int4" and (lowest := levels == -8).any():
        # Its rounding stops at -7, though its kernels read -8. A nibble holds its level plus 8.
        parts = levels + lowest, lowest.view(np.int8)
        rest, ones = (laid_out(part, kind, arch).numpy() for part in parts)
        return paddle.to_tensor(rest - (ones & 0x11))
    (outputs, inputs), together = levels.shape, _INTERLEAVED[kind]
    padded = np.pad(levels.T, [(0, GROUP), (0, 0)], constant_values=LARGEST[kind])
    whole, _ = quant.weight_quantize(
        paddle.to_tensor(padded.astype("f2")), f"weight_only_{kind}", arch
    )
    groups = whole.reshape([outputs // together, inputs // GROUP + 1, -1])
    return groups[:, :-1].reshape([-1, inputs]).contiguous()


class WeightOnly:
    """A `Matrix`. The kernels compute in bf16, whatever the input's type."""

    def __init__(self, codes: QuantizedWeight, arch: int) -> None:
        self._kind, self._arch, self._stacked = codes.kind, arch, codes.levels.ndim == 3
        self._sides = outputs, inputs = codes.levels.shape[-2:]
        each = [laid_out(it, codes.kind, arch) for it in codes.levels.reshape(-1, outputs, inputs)]
        self._packed = joined(each).reshape([len(each), -1, inputs])
        scales = codes.scales.reshape(len(each), outputs, -1).swapaxes(1, 2)
        self._scales = paddle.to_tensor(np.ascontiguousarray(scales)).astype("bfloat16")

    def weight(self) -> Tensor:
        with paddle.amp.auto_cast(False):
            stack = self._decoded(slice(None), "float32")
        return stack if self._stacked else stack[0]

    def forward(self, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        y = _in_bf16(partial(self._forward, groups=groups), x)
        return y if addend is None else y + addend

    def backward(self, dy: Tensor, groups: Groups) -> Tensor:
        return _in_bf16(partial(self._decoding, groups=groups, transposed=True), dy)

    def _forward(self, x: Tensor, groups: Groups) -> Tensor:
        """The kernel takes one matrix. Many rows of small experts are better batched."""
        if groups is None:
            return self._fused(x, 0)
        if groups.tile > 1 and self._sides[0] * self._sides[1] < _LARGE_EXPERT:
            return self._decoding(x, groups, transposed=False)
        return joined([self._fused(x[run.rows], run.groups.start) for run in groups.runs(1)])

    def _fused(self, x: Tensor, index: int) -> Tensor:
        in_groups, packed = self._kind == "int4", self._packed[index]
        scales, group = (self._scales[index], GROUP) if in_groups else (self._scales[index, 0], -1)
        return quant.weight_only_linear(x, packed, None, scales, self._kind, self._arch, group)

    def _decoding(self, x: Tensor, groups: Groups, transposed: bool) -> Tensor:
        if groups is None:
            return paddle.matmul(x, self._decoded(slice(None))[0], transpose_y=transposed)
        return batched_products(x, groups, self._decoded, self._sides, transposed=transposed)

    def _decoded(self, chosen: Chosen, dtype: str = "bfloat16") -> Tensor:
        """As `[matrices, inputs, outputs]`. To the kernel they are one, with all their outputs."""
        packed, scales = taken(self._packed, chosen).flatten(0, 1), taken(self._scales, chosen)
        (count, groups, outputs), algorithm = scales.shape, f"weight_only_{self._kind}"
        if self._kind == "int8" and dtype == "bfloat16":
            values = quant.weight_dequantize(packed, scales.flatten(), algorithm)
        else:  # Paddle takes the number of outputs from the scales' first axis, even in groups.
            ones = paddle.ones([count * outputs], "bfloat16")
            values = quant.weight_dequantize(packed, ones, algorithm).astype(dtype)
            values = values.reshape([groups, -1, count, outputs])
            values.multiply_(scales.astype(dtype).transpose([1, 0, 2]).unsqueeze(1))
        if count == 1:
            return values.reshape([1, -1, outputs])
        return values.reshape([-1, count, outputs]).transpose([1, 0, 2]).contiguous()


def _in_bf16(product: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Autocast to fp16 would cast the input and not the scales. A kernel needs one type."""
    if x.dtype == paddle.bfloat16:
        return product(x)
    with paddle.amp.auto_cast(False):
        return product(x.astype("bfloat16")).astype(x.dtype)


def _obstacle(dtype: str, kind: Kind) -> str | None:
    if capability() in _ARCHITECTURES:
        return None
    return f"it is used on compute capability 8.0 to 9.0, and this GPU's is {capability() / 10}"


def _cases(dtype: str, kind: Kind) -> Iterator[Case]:
    """Up to three rows take another kernel than more do."""
    random = np.random.default_rng(0)
    rows = random.normal(size=(2, 128, 192)) * random.uniform(0.2, 1, (2, 128, 3)).repeat(GROUP, -1)
    codes = QuantizedWeight.nearest(kind, rows.astype(np.float32))
    if kind == "int4":  # As GPTQ gives them: with the level -8, and scales of either sign.
        codes.levels[codes.levels == -7] = -8
        codes.scales[:, ::3] *= -1
    ours, plain = WeightOnly(codes, capability()), QuantizedMatrix.of(codes)
    for groups in (Grouping(np.array([1, 37])), Grouping(np.array([19, 19]), tile=19)):
        forward = (partial(it.forward, addend=None, groups=groups) for it in (ours, plain))
        yield Case(next(forward), next(forward), [(38, 192)], gradients=False)
        backward = (partial(it.backward, groups=groups) for it in (ours, plain))
        yield Case(next(backward), next(backward), [(38, 128)], gradients=False)


WEIGHT_ONLY = FastPath(
    "Weight-only matmul", _cases, ("bfloat16",), _obstacle, (("int8",), ("int4",))
)
