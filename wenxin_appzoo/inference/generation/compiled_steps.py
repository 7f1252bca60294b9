"""Running a decoder's prepacked blocks in one compiled call, on a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import paddle
from paddle import Tensor

from wenxin_appzoo.inference.compiling import is_stock
from wenxin_appzoo.kernels.block import BlockWeights, CompiledBlocks
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.kv_cache import DecodeBatch
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.quantized_matmul import CodedTable
from wenxin_appzoo.networks.layers.decoder import Context, Decoder, DecoderBlock
from wenxin_appzoo.quantization.matmuls import WeightOnlyLinear

Step = Callable[[Tensor, Context], Tensor]


@dataclass(frozen=True)
class PackedLinear:
    matrix: Panels | CodedTable

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        return self.matrix.product(x, addend, groups)


def compiled_steps(network: Decoder) -> list[Step]:
    """Its `steps`, with each run of like blocks as one."""
    embed, *blocks, last, norm = network.steps()
    steps = [embed]
    for settings, alike in groupby(blocks, _settings):
        run = list(alike)
        steps += [_Run(run)] if settings else run
    if _settings(block := network.blocks[len(blocks)]):
        last = _Last(_Run([block]), last)
    return [*steps, last, norm]


class _Run:
    def __init__(self, blocks: Sequence[Any]) -> None:
        self._blocks, self._layers = blocks, [it for block in blocks for it in _linears(block)]
        self._rope, *settings = _settings(blocks[0])
        self._compiled = CompiledBlocks(list(map(_weights, blocks)), *settings)

    @property
    def is_adapted(self) -> bool:
        """By the adapters of this batch."""
        return any(layer.wrappers for layer in self._layers)

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        if self.is_adapted:
            for block in self._blocks:
                hidden = block(hidden, context)
            return hidden
        angles = context.angles(self._rope)
        return self._compiled(hidden, angles.cos, angles.sin, cast(DecodeBatch, context.layout))


@dataclass(frozen=True)
class _Last:
    """Layer by layer, it leaves out the tokens that are not wanted."""

    whole: _Run
    plain: Step

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        if context.wanted.shape[0] < hidden.shape[0] or self.whole.is_adapted:
            return self.plain(hidden, context)
        return paddle.gather(self.whole(hidden, context), context.wanted)


def _settings(block: Any) -> tuple[Any, ...]:
    """What the blocks of a run share. Empty if it cannot be compiled."""
    is_ours = type(block) is DecoderBlock and all(map(is_stock, block.sublayers(True)))
    if not (is_ours and block.is_llama_like()):
        return ()
    if not all(isinstance(it.matmul, PackedLinear | WeightOnlyLinear) for it in _linears(block)):
        return ()
    spec = block.spec
    heads = block.heads(spec.qkv.outputs)._replace(window=None)
    return spec.rope, heads, spec.rope.interleaved, spec.mlp_norm.epsilon


def _linears(block: Any) -> list[Any]:
    return [block.qkv, block.attention_out, block.gate_up, block.down]


def _weights(block: Any) -> BlockWeights:
    spec, norms = block.spec, (block.attention_norm.weight, block.mlp_norm.weight)
    products = [(layer.matmul.matrix, layer.bias) for layer in _linears(block)]
    head_norms = (block.query_norm.weight, block.key_norm.weight) if spec.query_norm else None
    return BlockWeights(products, norms, spec.index, spec.window, head_norms)
