"""A dense block as one compiled call, for inference on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.kv_cache import DecodeBatch
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.kernels.quantized_weight import KINDS

# Rows of fp32 or bf16, or codes; and any bias.
Product = tuple[Tensor | QuantizedMatrix, Tensor | None]


@dataclass
class CompiledBlock:
    """`products` are qkv, attention_out, gate_up and down. The second and last have no bias."""

    products: Sequence[Product]
    norms: tuple[Tensor, Tensor]
    index: int
    heads: Heads
    interleaved: bool
    epsilon: float
    head_norms: tuple[Tensor, Tensor] | None = None  # Of queries and of keys, before RoPE.

    def __post_init__(self) -> None:
        layers = [_layer(*product) for product in self.products]
        self._table, self._width = paddle.to_tensor(layers, "int64"), layers[0][-1]
        self._widest = max(size for layer in layers for size in layer[-2:])
        for weight in self.head_norms or ():
            native.require_shape(weight, self.heads.size)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: DecodeBatch) -> Tensor:
        rows = len(layout.positions)
        native.require_shape(hidden, rows, self._width)
        for angles in (cos, sin):
            native.require_shape(angles, rows, 1, self.heads.size // 2)
        out, scratch = native.empty(rows, self._width), native.empty(3 * rows, self._widest)
        native.library.decoder_block(
            *(hidden, out, scratch, self._table, *self.norms),
            *(*(self.head_norms or (None, None)), cos, sin),
            *(layout.table, layout.sequences, rows, self.index, *self.heads.arguments),
            *(self.interleaved, self.epsilon),
        )
        return out


class CompiledEncoderBlock:
    """`layers` are the weight and bias of qkv, attention_out, its norm, up, down and its norm.

    It keeps a packed copy of each matrix.
    """

    def __init__(self, layers: Sequence[tuple[Tensor, Tensor]], heads: int, epsilon: float) -> None:
        self._heads, self._epsilon = heads, epsilon
        self._layers = [(_panels(it) if it.ndim == 2 else it, bias) for it, bias in layers]
        sizes = ([weight.shape[-1], weight.shape[0]] for weight, _ in layers)
        table = [_layer(*it)[:4] + own for it, own in zip(self._layers, sizes, strict=True)]
        self._table, self._width = paddle.to_tensor(table, "int64"), table[0][-1]

    def __call__(self, hidden: Tensor, layout: Packed) -> Tensor:
        shape = int(layout.bounds[-1]), self._width
        native.require_shape(hidden, *shape)
        out, settings = native.empty(*shape), (len(layout.lengths), self._heads, self._epsilon)
        native.library.encoder_block(hidden, out, self._table, layout.table, *settings)
        return out


def _panels(matrix: Tensor) -> Tensor:
    """`[inputs, outputs]` as `[panels, inputs, columns]`, in its own type."""
    values, columns = matrix.numpy(), native.library.panel_columns  # Of bf16, its bits.
    values = np.pad(values, [(0, 0), (0, -values.shape[1] % columns)])
    panels = values.reshape(len(values), -1, columns).swapaxes(0, 1)
    return paddle.to_tensor(np.ascontiguousarray(panels), matrix.dtype)


def _layer(matrix: Tensor | QuantizedMatrix, bias: Tensor | None) -> list[int]:
    """A `Layer` of cpu/block.h."""
    offsets = 0 if bias is None else bias.data_ptr()
    if isinstance(matrix, QuantizedMatrix):
        places = matrix.packed.data_ptr(), matrix.scales.data_ptr(), offsets
        return [*places, KINDS.index(matrix.kind), matrix.outputs, matrix.inputs]
    storage = -1 if matrix.dtype == paddle.bfloat16 else -2
    return [matrix.data_ptr(), 0, offsets, storage, *matrix.shape]
