"""Dense blocks as one compiled call, for inference on a CPU. The tables are cpu/block.h's."""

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

Product = tuple[Panels | QuantizedMatrix, Tensor | None]  # With any bias.


@dataclass(frozen=True)
class BlockWeights:
    """`products` are qkv, attention_out, gate_up and down. The second and last have no bias."""

    products: Sequence[Product]
    norms: tuple[Tensor, Tensor]
    index: int
    window: int | None = None
    head_norms: tuple[Tensor, Tensor] | None = None  # Of queries and of keys, before RoPE.


@dataclass
class CompiledBlocks:
    """Neighboring blocks of a decoder, which differ only in their weights and windows."""

    blocks: Sequence[BlockWeights]
    heads: Heads
    interleaved: bool
    epsilon: float

    def __post_init__(self) -> None:
        matrices = [matrix for block in self.blocks for matrix, _ in block.products]
        self._width = matrices[0].inputs
        self._widest = max(max(matrix.inputs, matrix.outputs) for matrix in matrices)
        table = []
        for block in self.blocks:
            for weight in block.head_norms or ():
                native.require_shape(weight, self.heads.size)
            norms = *block.norms, *(block.head_norms or (None, None))
            table.append([*_fields(block.products, norms), block.index, block.window or 0])
        self._table = paddle.to_tensor(table, "int64")

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, layout: DecodeBatch) -> Tensor:
        rows, heads = len(layout.positions), self.heads
        native.require_shape(hidden, rows, self._width)
        for angles in (cos, sin):
            native.require_shape(angles, rows, 1, heads.size // 2)
        out, scratch = native.empty(rows, self._width), native.empty(3 * rows, self._widest)
        native.library.decoder_blocks(
            *(hidden, out, scratch, self._widest, self._table, len(self.blocks), cos, sin),
            *(layout.table, layout.sequences, rows, heads.queries, heads.kv_heads, heads.size),
            *(heads.scale or 0.0, self.interleaved, self.epsilon),
        )
        return out


@dataclass
class CompiledEncoderBlock:
    """`products` are qkv, attention_out, up and down. `norms` are two gains, each with its bias."""

    products: Sequence[Product]
    norms: Sequence[Tensor]
    heads: int
    epsilon: float

    def __post_init__(self) -> None:
        self._table = paddle.to_tensor(_fields(self.products, self.norms), "int64")

    def __call__(self, hidden: Tensor, layout: Packed) -> Tensor:
        shape = int(layout.bounds[-1]), self.products[0][0].inputs
        native.require_shape(hidden, *shape)
        out, settings = native.empty(*shape), (len(layout.lengths), self.heads, self.epsilon)
        native.library.encoder_block(hidden, out, self._table, layout.table, *settings)
        return out


def _fields(products: Sequence[Product], vectors: Sequence[Tensor | None]) -> list[int]:
    fields = []
    for matrix, bias in products:
        if isinstance(matrix, Panels):
            fields += [*matrix.fields, 0, _address(bias)]
        else:
            codes = matrix.packed.data_ptr(), KINDS.index(matrix.kind)
            fields += [*codes, matrix.outputs, matrix.inputs, 0, 0, 0]
            fields += map(_address, (matrix.scales, bias))
    return [*fields, *map(_address, vectors)]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
