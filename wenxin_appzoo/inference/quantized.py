"""Writing a quantized model with its codes as they are."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16, cast
from wenxin_appzoo.checkpoints.quantized import as_tensors
from wenxin_appzoo.checkpoints.weights import write_shards
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.vocabulary import TOKEN_AXES
from wenxin_appzoo.quantization.layers import linear_layers
from wenxin_appzoo.quantization.matmuls import FakeQuantLinear


@paddle.no_grad()
def round_vocabulary(model: Model) -> None:
    """To bf16, which loses nothing of most published models, and far less than the blocks do."""
    for table in _vocabulary(model).values():
        table.set_value(table.astype("bfloat16").astype("float32"))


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
                yield from table(layer, cast(tensor.numpy(), BFLOAT16), TOKEN_AXES[name])
                continue
            if layer not in layers:
                yield name, tensor.numpy()
                continue
            matmul = layers[layer].matmul
            if isinstance(matmul, FakeQuantLinear):
                matmul.refresh(tensor)
            matrix = matmul.matrix
            described[layer] = {
                "kind": matrix.kind,
                "inputs": matrix.inputs,
                "block": matmul.block,
            }
            yield from as_tensors(layer, matrix.codes())

    write_shards(folder, tensors(), shard_bytes, "pt")
    return described


def _vocabulary(model: Model) -> dict[str, Tensor]:
    return {name: it for name, it in model.state_dict().items() if name in model.config.bf16_params}
