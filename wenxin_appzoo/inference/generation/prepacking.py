"""Prepacking a decoder's weights for a CPU, where a token costs the time that they take to read.

They come to lie in the order in which they are read. A matrix whose values are all exact in bf16,
as those of most published models are, is held so. Arithmetic stays fp32.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import paddle
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.param_state import to_array
from wenxin_appzoo.inference.compiling import is_stock
from wenxin_appzoo.kernels.block import CompiledBlock
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.kv_cache import DecodeBatch
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.networks.layers.basic import Embedding, Linear, float_matmul
from wenxin_appzoo.networks.layers.decoder import Context, Decoder, DecoderBlock
from wenxin_appzoo.quantization.matmuls import WeightOnlyLinear


def prepack_weights(network: Decoder) -> None:
    """Afterwards the network can only generate: it cannot be trained or saved."""
    if not (runs_natively(network.norm.weight) and is_stock(network)):
        return
    _prepack(network)
    if type(table := network.embeddings["word"]) is Embedding and is_stock(table):
        network.embeddings["word"] = _PackedEmbedding(packed(to_array(table.weight).T))
    for block in list(network.blocks)[:-1]:  # The last computes fewer tokens.
        if compiled := _compiled(block):
            block.forward = partial(_run, compiled, block)


def packed(matrix: np.ndarray) -> Panels:
    is_wide = matrix.dtype == np.float32
    if is_wide and np.bitwise_or.reduce(matrix.view(np.uint32), axis=None) & 0xFFFF == 0:
        matrix = matrix.astype(BFLOAT16)
    return Panels(matrix)


def _run(compiled: CompiledBlock, block: DecoderBlock, hidden: Tensor, context: Context) -> Tensor:
    if any(it.wrappers for it in (block.qkv, block.attention_out, block.gate_up, block.down)):
        return DecoderBlock.forward(block, hidden, context)  # With this batch's adapters.
    angles = context.angles(block.spec.rope)
    return compiled(hidden, angles.cos, angles.sin, cast(DecodeBatch, context.layout))


def _prepack(layer: nn.Layer) -> None:
    """Any other layer may read the weights of those below it."""
    if isinstance(layer, Linear) and layer.matmul is float_matmul:
        layer.matmul = _Packed(packed(to_array(layer.weight)))
        layer.weight._clear_data()
    for inner in filter(is_stock, layer.children()):
        _prepack(inner)


def _compiled(block: nn.Layer) -> CompiledBlock | None:
    is_ours = type(block) is DecoderBlock and all(map(is_stock, block.sublayers(True)))
    if not (is_ours and block.is_llama_like()):
        return None
    products: list[Any] = []
    for layer in (block.qkv, block.attention_out, block.gate_up, block.down):
        if not isinstance(layer.matmul, _Packed | WeightOnlyLinear):
            return None
        products.append((layer.matmul.matrix, layer.bias))
    spec, norms = block.spec, (block.attention_norm.weight, block.mlp_norm.weight)
    settings = block.heads(spec.qkv.outputs), spec.rope.interleaved, spec.mlp_norm.epsilon
    head_norms = (block.query_norm.weight, block.key_norm.weight) if spec.query_norm else None
    return CompiledBlock(products, norms, spec.index, *settings, head_norms)


@dataclass(frozen=True)
class _Packed:
    matrix: Panels

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        return self.matrix.product(x, addend, groups)


class _PackedEmbedding(nn.Layer):
    def __init__(self, table: Panels) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: Tensor) -> Tensor:
        return paddle.to_tensor(self.table.of_outputs(ids.numpy()))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.table.product(hidden)
