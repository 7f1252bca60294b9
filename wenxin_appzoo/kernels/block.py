"""A dense block as one compiled call, for inference on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.kv_cache import DecodeBatch
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.quantized_matmul import QuantizedMatrix
from wenxin_appzoo.kernels.quantized_weight import KINDS

_FLOATS, _BF16 = -2, -1  # A `Storage` of cpu/block.h.
Product = tuple[Panels | QuantizedMatrix, Tensor | None]  # With any bias.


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
        # NumPy gets the bits of bf16.
        self._layers = [(Panels(it.numpy()) if it.ndim == 2 else it, bias) for it, bias in layers]
        table = [_layer(*layer) for layer in self._layers]
        self._table, self._width = paddle.to_tensor(table, "int64"), table[0][-1]

    def __call__(self, hidden: Tensor, layout: Packed) -> Tensor:
        shape = int(layout.bounds[-1]), self._width
        native.require_shape(hidden, *shape)
        out, settings = native.empty(*shape), (len(layout.lengths), self._heads, self._epsilon)
        native.library.encoder_block(hidden, out, self._table, layout.table, *settings)
        return out


def _layer(matrix: Panels | QuantizedMatrix | Tensor, bias: Tensor | None) -> list[int]:
    """A `Layer` of cpu/block.h. A tensor is a norm's gain."""
    offsets = 0 if bias is None else bias.data_ptr()
    if isinstance(matrix, QuantizedMatrix):
        places = matrix.packed.data_ptr(), matrix.scales.data_ptr(), offsets
        return [*places, KINDS.index(matrix.kind), matrix.outputs, matrix.inputs]
    if isinstance(matrix, Panels):
        storage = _BF16 if matrix.is_bf16 else _FLOATS
        return [matrix.address, 0, offsets, storage, matrix.outputs, matrix.inputs]
    return [matrix.data_ptr(), 0, offsets, _FLOATS, *matrix.shape * 2]
