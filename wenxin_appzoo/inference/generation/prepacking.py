"""Prepacking a decoder's weights for a CPU, where a token costs the time that they take to read.

They come to lie in the order in which they are read. A matrix whose values are all exact in bf16,
as those of most published models are, is held so. Arithmetic stays fp32.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import paddle
from paddle import Tensor, nn

from wenxin_appzoo.adapters.adapter import Adapter
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.param_state import on_host, to_array
from wenxin_appzoo.common.registry import ADAPTERS
from wenxin_appzoo.inference.compiling import is_stock
from wenxin_appzoo.kernels.block import CompiledBlock
from wenxin_appzoo.kernels.dense import folded
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.kv_cache import DecodeBatch
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.quantized_matmul import CodedTable
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight
from wenxin_appzoo.networks.layers.basic import Embedding, Linear, float_matmul
from wenxin_appzoo.networks.layers.decoder import Context, Decoder, DecoderBlock
from wenxin_appzoo.quantization.matmuls import WeightOnlyLinear


def prepack_weights(network: Decoder) -> None:
    """Afterwards the network can only generate: it cannot be trained or saved."""
    if _can_prepack(network):
        for layer in filter(is_stock, _linear_layers(network)):
            pack = _packed_table if layer is network.head else packed
            layer.matmul = _Packed(pack(to_array(layer.weight)))
            layer.weight._clear_data()
        _compile(network)


@contextmanager
def prepacked_copy(network: Decoder) -> Iterator[None]:
    """Within it, a network that is being trained generates from a copy, with adapters merged."""
    with ExitStack() as undo:
        if _can_prepack(network):
            undo.callback(network.embeddings.update, {"word": network.embeddings["word"]})
            for block in network.blocks:
                undo.callback(_restore, block, vars(block).pop("forward", None))  # Of recompute.
            for layer in _linear_layers(network):
                if (weight := _merged(layer)) is not None:
                    for name in ("matmul", "wrappers"):
                        undo.callback(setattr, layer, name, getattr(layer, name))
                    layer.matmul, layer.wrappers = _Packed(packed(weight)), []
            _compile(network)
        yield


def packed(matrix: np.ndarray) -> Panels:
    def is_exact(values: np.ndarray) -> bool:
        return np.bitwise_or.reduce(values.view(np.uint32), axis=None) & 0xFFFF == 0

    if matrix.dtype == np.float32 and is_exact(matrix[:1]) and is_exact(matrix):
        matrix = matrix.astype(BFLOAT16)
    return Panels(matrix)


def _packed_table(matrix: np.ndarray) -> Panels | CodedTable:
    """GPTQ leaves an embedding or a head with values that 8 bits hold exactly."""
    codes = QuantizedWeight.exactly(matrix.T)
    return CodedTable(codes) if codes else packed(matrix)


def _run(compiled: CompiledBlock, block: DecoderBlock, hidden: Tensor, context: Context) -> Tensor:
    if any(it.wrappers for it in (block.qkv, block.attention_out, block.gate_up, block.down)):
        return DecoderBlock.forward(block, hidden, context)  # With this batch's adapters.
    angles = context.angles(block.spec.rope)
    return compiled(hidden, angles.cos, angles.sin, cast(DecodeBatch, context.layout))


def _can_prepack(network: Decoder) -> bool:
    return runs_natively(network.norm.weight) and is_stock(network)


def _linear_layers(layer: nn.Layer) -> Iterator[Linear]:
    """Any layer that is not ours may read the weights of those below it."""
    if isinstance(layer, Linear) and layer.matmul is float_matmul:
        yield layer
    for inner in layer.children():
        if is_stock(inner, wrappers=Adapter):
            yield from _linear_layers(inner)


@paddle.no_grad()
def _merged(layer: Linear) -> np.ndarray | None:
    """None under a user's adapter, which need not be able to merge."""
    if not layer.wrappers:
        return to_array(layer.weight)
    adapter: Any = layer.wrappers[0]
    if len(layer.wrappers) > 1 or not ADAPTERS.is_built_in(adapter.options.adapter_type):
        return None
    if layer.weight.ndim == 2 and (factors := adapter.low_rank()):
        return on_host(folded(layer.weight, *factors))
    return adapter.merged_source()()


def _compile(network: Decoder) -> None:
    if type(table := network.embeddings["word"]) is Embedding and is_stock(table):
        network.embeddings["word"] = _PackedEmbedding(_packed_table(to_array(table.weight).T))
    for block in list(network.blocks)[:-1]:  # The last computes fewer tokens.
        if compiled := _compiled(block):
            block.forward = partial(_run, compiled, block)


def _restore(block: nn.Layer, forward: Any) -> None:
    vars(block).pop("forward", None)
    if forward:
        block.forward = forward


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
    matrix: Panels | CodedTable

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        return self.matrix.product(x, addend, groups)


class _PackedEmbedding(nn.Layer):
    def __init__(self, table: Panels | CodedTable) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: Tensor) -> Tensor:
        return paddle.to_tensor(self.table.of_outputs(ids.numpy()))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.table.product(hidden)
