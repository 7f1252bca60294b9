"""A quantized matrix on its device, and products with it. No float copy outlives a call."""

from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.grouped import Chosen, Groups, batched_products, taken
from wenxin_appzoo.kernels.native import Backward, differentiable, requires_grad, runs_natively
from wenxin_appzoo.kernels.precision import lowered
from wenxin_appzoo.kernels.quantized_weight import (
    APART,
    BITS,
    GROUP,
    KINDS,
    Kind,
    QuantizedWeight,
    has_nibbles,
    row_sizes,
    table,
)


class Matrix(Protocol):
    """A product has the type of its input, and so must an addend."""

    def weight(self) -> Tensor:
        """In fp32, as `[..., inputs, outputs]`."""

    def forward(self, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor: ...

    def backward(self, dy: Tensor, groups: Groups) -> Tensor: ...


class QuantizedMatrix:
    """`packed` and `scales` are those of `QuantizedWeight`. A stack of experts takes `groups`.

    On an accelerator, the two weights of a byte are neighbors, which makes decoding one lookup.
    """

    def __init__(self, kind: Kind, packed: Tensor, scales: Tensor, inputs: int) -> None:
        *stack, self.outputs, width = packed.shape
        row_bytes, row_scales = row_sizes(kind, inputs)
        if packed.dtype != paddle.int8 or width != row_bytes:  # The kernels see only addresses.
            raise ValueError(f"{packed.dtype} of {packed.shape} are no codes of {inputs} inputs.")
        native.require_shape(scales, *stack, self.outputs, row_scales)
        self.kind, self.packed, self.scales, self.inputs = kind, packed, scales, inputs
        self._count = stack[0] if stack else 1
        self._apart = _apart(packed)

    @classmethod
    def of(cls, codes: QuantizedWeight) -> "QuantizedMatrix":
        scales = paddle.to_tensor(np.ascontiguousarray(codes.scales))
        packed = paddle.to_tensor(codes.packed(_apart(scales)))
        return cls(codes.kind, packed, scales, codes.levels.shape[-1])

    def codes(self) -> QuantizedWeight:
        stored = self.packed.numpy(), self.scales.numpy()
        return QuantizedWeight.unpacked(self.kind, *stored, self.inputs, self._apart)

    def weight(self) -> Tensor:
        return self._rows(paddle.float32).mT

    def forward(self, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        return self._product(x, addend, groups, backward=False)

    def backward(self, dy: Tensor, groups: Groups) -> Tensor:
        return self._product(dy, None, groups, backward=True)

    def _rows(self, dtype: Any, chosen: Chosen | None = None) -> Tensor:
        """Decoded straight into `dtype`, as `[..., outputs, inputs]`."""
        # Paddle gets the offset wrong if a slice is viewed as a wider type, so the view is first.
        packed = self.packed.view("int16") if has_nibbles(self.kind) else self.packed
        scales = self.scales
        if chosen is not None:
            packed, scales = taken(packed, chosen), taken(scales, chosen)
        if has_nibbles(self.kind):
            values = self._levels(packed, dtype)
        else:
            values = (packed.view("float8_e4m3fn") if self.kind == "e4m3" else packed).astype(dtype)
        groups = values.reshape([*scales.shape, -1])
        groups.multiply_(scales.astype(dtype).unsqueeze(-1))
        return groups.flatten(-2)[..., : self.inputs]

    def _levels(self, words: Tensor, dtype: Any) -> Tensor:
        """Of codes below 8 bits, read as int16. Each lookup decodes a whole word."""

        def looked_up(values: Tensor, words: Tensor) -> Tensor:
            return paddle.gather(values, words.flatten().astype("int32").scale_(bias=2**15))

        planes, device = [], paddle.get_device()
        if lower := BITS[self.kind] - 4:
            widths = [GROUP // 4] + [GROUP // 16] * lower
            words, *planes = words.astype("int32").reshape([-1, sum(widths)]).split(widths, axis=1)
        levels = looked_up(_fours(self.kind, dtype, device), words)
        if self._apart > 1:
            levels = levels.reshape([-1, self._apart, 2]).mT
        for plane in planes:
            levels = levels.reshape([-1, 16]).scale_(2)
            levels.add_(looked_up(_sixteens(dtype, device), plane))
        return levels

    def _product(self, x: Tensor, addend: Tensor | None, groups: Groups, backward: bool) -> Tensor:
        rows, shape = x.shape[0], (self.outputs, self.inputs)
        if not runs_natively(x):
            decode = partial(self._rows, x.dtype)
            if groups is None:
                y = paddle.matmul(x, decode(), transpose_y=not backward)
            else:
                y = batched_products(x, groups, decode, shape, transposed=not backward)
            return y if addend is None else y + addend
        if groups is None and self._count > 1:
            raise ValueError(f"A stack of {self._count} matrices needs its groups.")
        native.require_shape(x, rows, shape[not backward])
        y, sizes = native.empty(rows, shape[backward]), groups and groups.counts(self._count, rows)
        native.library.coded_matmul(
            *(x, self.packed, self.scales, addend, y, sizes, self._count, rows, *shape),
            *(KINDS.index(self.kind), backward, native.addend_row(addend, rows, self.outputs)),
            native.IN_BF16.get(),
        )
        return y


class CodedTable:
    """An embedding or a head in int8, for generation on a CPU. It is used as `Panels` is."""

    def __init__(self, codes: QuantizedWeight) -> None:
        self._matrix, self._scales = QuantizedMatrix.of(codes), codes.scales
        self._levels = np.from_dlpack(self._matrix.packed)[:, : self._matrix.inputs]

    def product(self, x: Tensor, addend: Tensor | None = None, groups: Groups = None) -> Tensor:
        return self._matrix.forward(x, addend, groups)

    def of_outputs(self, indices: np.ndarray) -> np.ndarray:
        if not ((indices >= 0) & (indices < len(self._scales))).all():
            raise ValueError(f"An index is not below {len(self._scales)}.")
        return self._levels[indices] * self._scales[indices]


def frozen_linear(x: Tensor, addend: Tensor | None, matrix: Matrix, groups: Groups) -> Tensor:
    """In the autocast type. A bias must be frozen too. Nothing is kept for the backward pass."""
    return _frozen_linear(lowered(x), None if addend is None else lowered(addend), matrix, groups)


@differentiable
def _frozen_linear(
    x: Tensor, addend: Tensor | None, matrix: Matrix, groups: Groups
) -> tuple[Tensor, Backward]:
    to_x = requires_grad(x)

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        return matrix.backward(dy, groups) if to_x else None, dy

    return matrix.forward(x, addend, groups), backward


def _apart(stored: Tensor) -> int:
    return APART if stored.place.is_cpu_place() else 1


@cache
def _fours(kind: Kind, dtype: Any, device: str) -> Tensor:
    """The four weights in each pair of bytes, read as an int16, from the least upward."""
    pairs = _every_word().view(np.int8)
    levels = np.stack([(pairs << 4) >> 4, pairs >> 4], axis=-1).reshape(-1, 4)
    return paddle.to_tensor(table(kind)[levels.view(np.uint8)]).astype(dtype)


@cache
def _sixteens(dtype: Any, device: str) -> Tensor:
    """The bits of each int16, likewise."""
    bits = np.unpackbits(_every_word().view(np.uint8), bitorder="little")
    return paddle.to_tensor(bits.reshape(-1, 16).astype(np.float32)).astype(dtype)


def _every_word() -> np.ndarray:
    return np.arange(-(2**15), 2**15).astype(np.int16)
