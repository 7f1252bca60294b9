"""Prepacking a decoder's weights for a CPU, where a token costs the time that they take to read.

They come to lie in the order in which they are read. A matrix whose values are all exact in bf16,
as those of most published models are, is held so. Arithmetic stays fp32, unless bf16 is asked for.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from wenxin_appzoo.adapters.adapter import Adapter
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.param_state import on_host, to_array
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.registry import ADAPTERS, MODELS
from wenxin_appzoo.inference.compiling import is_stock
from wenxin_appzoo.inference.generation.compiled_steps import PackedLinear, compiled_steps
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.dense import folded
from wenxin_appzoo.kernels.native import runs_natively
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.quantized_matmul import CodedTable
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight
from wenxin_appzoo.models.model_options import saved_adapter
from wenxin_appzoo.networks.layers.basic import Embedding, Linear, float_matmul
from wenxin_appzoo.networks.layers.decoder import Decoder


def keeps_adapter(saved: SavedModel, dtype: str) -> bool:
    """Whether to load it unmerged. Merged, a base of bf16 would take twice the time to read."""
    model = saved.described.model
    if not (native.library and paddle.get_device() == "cpu" and saved.generates):
        return False
    is_plain = model.get("lora") and saved_adapter(saved)[0].adapter_type == "Lora"
    is_ours = MODELS.is_built_in(model["type"]) and ADAPTERS.is_built_in("Lora")
    return bool(is_plain and is_ours and dtype == "auto" and not model.get("quantization"))


def prepack_weights(network: Decoder, in_bf16: bool = False) -> None:
    """Afterwards the network can only generate: it cannot be trained or saved."""
    if _can_prepack(network):
        for layer in _linear_layers(network):
            pack = _packed_table if layer is network.head else packed
            if matrix := _beside_its_adapter(layer) or _packed_layer(layer, pack, in_bf16):
                layer.matmul, layer.wrappers = PackedLinear(matrix), []
                for parameter in layer.parameters():  # Those of its adapter too.
                    if parameter is not layer.bias:
                        parameter._clear_data()
        _compile(network, in_bf16)


@contextmanager
def prepacked_copy(network: Any) -> Iterator[None]:
    """Within it, a network that is being trained generates from a copy, with adapters merged."""
    with ExitStack() as undo:
        if _can_prepack(network):
            undo.callback(network.embeddings.update, {"word": network.embeddings["word"]})
            undo.callback(lambda: vars(network).pop("steps", None))
            for block in network.blocks:
                if "forward" in vars(block):  # Of recompute.
                    undo.callback(setattr, block, "forward", vars(block).pop("forward"))
            for layer in _linear_layers(network):
                if matrix := _packed_layer(layer, packed, in_bf16=False):
                    for name in ("matmul", "wrappers"):
                        undo.callback(setattr, layer, name, getattr(layer, name))
                    layer.matmul, layer.wrappers = PackedLinear(matrix), []
            _compile(network, in_bf16=False)
        yield


def packed(matrix: np.ndarray, in_bf16: bool = False) -> Panels:
    def is_exact(values: np.ndarray) -> bool:
        return np.bitwise_or.reduce(values.view(np.uint32), axis=None) & 0xFFFF == 0

    if matrix.dtype == np.float32 and is_exact(matrix[:1]) and is_exact(matrix):
        matrix = matrix.astype(BFLOAT16)
    return Panels(matrix, in_bf16)


def _packed_table(matrix: np.ndarray, in_bf16: bool) -> Panels | CodedTable:
    """GPTQ leaves an embedding or a head with values that 8 bits hold exactly."""
    codes = QuantizedWeight.exactly(matrix.T)
    return CodedTable(codes) if codes else packed(matrix, in_bf16)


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
def _beside_its_adapter(layer: Any) -> Panels | None:
    """Where that is much less to read than the two merged."""
    if layer.weight.ndim != 2 or layer.weight.dtype != paddle.bfloat16:
        return None
    if not (len(layer.wrappers) == 1 and (factors := layer.wrappers[0].low_rank())):
        return None
    down, up = (it.numpy() for it in factors)
    is_small = 4 * (down.size + up.size) <= layer.weight.size
    return Panels(to_array(layer.weight), lora=(down, up)) if is_small else None


@paddle.no_grad()
def _packed_layer(layer: Linear, pack: Callable[..., Any], in_bf16: bool) -> Any:
    """With its adapter merged. None under a user's, which need not be able to merge."""
    if not layer.wrappers:
        return pack(to_array(layer.weight), in_bf16)
    adapter: Any = layer.wrappers[0]
    if len(layer.wrappers) > 1 or not ADAPTERS.is_built_in(adapter.options.adapter_type):
        return None
    if layer.weight.ndim == 2 and (factors := adapter.low_rank()):
        return pack(on_host(folded(layer.weight, *factors)), in_bf16)
    return pack(adapter.merged_source()(), in_bf16)


def _compile(network: Any, in_bf16: bool) -> None:
    if type(table := network.embeddings["word"]) is Embedding and is_stock(table):
        matrix = _packed_table(to_array(table.weight).T, in_bf16)
        network.embeddings["word"] = _PackedEmbedding(matrix)
    network.steps = partial(list, compiled_steps(network))


class _PackedEmbedding(nn.Layer):
    def __init__(self, table: Panels | CodedTable) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: Tensor) -> Tensor:
        return paddle.to_tensor(self.table.of_outputs(ids.numpy()))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.table.product(hidden)
