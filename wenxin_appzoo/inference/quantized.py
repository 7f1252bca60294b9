"""Writing a quantized model with its codes as they are."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from paddle import Tensor

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16, cast
from wenxin_appzoo.checkpoints.param_state import Source, set_source, source_of, stored_source_of
from wenxin_appzoo.checkpoints.quantized import as_tensors
from wenxin_appzoo.checkpoints.weights import write_shards
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.streaming import filled
from wenxin_appzoo.networks.vocabulary import TOKEN_AXES
from wenxin_appzoo.quantization.layers import linear_layers
from wenxin_appzoo.quantization.matmuls import FakeQuantLinear


def round_vocabulary(model: Model) -> None:
    """To bf16, which loses nothing of most published models, and far less than the blocks do."""
    for table in _vocabulary(model).values():
        set_source(table, partial(_in_bf16, stored_source_of(table)))


def write_quantized(model: Model, folder: Path, shard_bytes: int) -> dict[str, dict[str, Any]]:
    """Returns what the manifest must say of each quantized layer."""
    layers, narrow = dict(linear_layers(model.network)), _vocabulary(model)
    described: dict[str, dict[str, Any]] = {}

    def table(layer: str, values: np.ndarray, axis: int) -> Iterable[tuple[str, np.ndarray]]:
        if (codes := QuantizedWeight.exactly(values.swapaxes(0, axis))) is None:
            return [(f"{layer}.weight", values)]
        described[layer] = {"kind": codes.kind, "inputs": codes.levels.shape[1], "token_axis": axis}
        return as_tensors(layer, codes)

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, tensor in model.state_dict().items():
            layer = name.removesuffix(".weight")
            if name in narrow:
                yield from table(layer, _in_bf16(stored_source_of(tensor)), TOKEN_AXES[name])
                continue
            if layer not in layers:
                yield name, source_of(tensor)()
                continue
            matmul = layers[layer].matmul
            with filled(layers[layer]):
                if isinstance(matmul, FakeQuantLinear):
                    matmul.refresh(tensor)
                codes = matmul.matrix.codes()
            inputs = codes.levels.shape[-1]
            described[layer] = {"kind": codes.kind, "inputs": inputs, "block": matmul.block}
            yield from as_tensors(layer, codes)

    write_shards(folder, tensors(), shard_bytes, "pt")
    return described


def _in_bf16(read: Source) -> np.ndarray:
    return cast(read(), BFLOAT16)


def _vocabulary(model: Model) -> dict[str, Tensor]:
    return {name: it for name, it in model.state_dict().items() if name in model.config.bf16_params}
