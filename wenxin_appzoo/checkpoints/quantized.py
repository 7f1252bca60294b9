"""The weights of a `quantized` export: `codes` and `scales` in place of a layer's `weight`."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels.quantized_weight import (
    KINDS,
    QuantizedWeight,
    hadamard_matrix,
    row_chunks,
    row_sizes,
)

# For each layer its `kind` and `inputs`; and its `block`, or for an embedding or head `token_axis`.
Described = Mapping[str, Mapping[str, Any]]


def as_tensors(layer: str, codes: QuantizedWeight) -> Iterator[tuple[str, np.ndarray]]:
    yield f"{layer}.codes", codes.packed()
    narrow = codes.scales.astype(BFLOAT16)
    yield f"{layer}.scales", narrow if (narrow == codes.scales).all() else codes.scales


def unmixed_weight(codes: QuantizedWeight, block: int) -> np.ndarray:
    """As float `[..., inputs, outputs]`, with any Hadamard mixing of `block` inputs undone."""
    rows = codes.values()
    if block > 1:
        rows = (rows.reshape(-1, block) @ hadamard_matrix(block)).reshape(rows.shape)
    return rows.swapaxes(-1, -2)


class QuantizedFiles:
    def __init__(self, folder: Path, layers: Described) -> None:
        self._folder, self._layers, self._tensors = folder, layers, open_tensors(folder)

    def codes(self, layer: str) -> QuantizedWeight:
        kind, inputs = self._layers[layer].get("kind", ""), self._layers[layer].get("inputs")
        packed, scales = (self._tensors.get(f"{layer}.{part}") for part in ("codes", "scales"))
        if kind in KINDS and type(inputs) is int and packed is not None and scales is not None:
            shapes = tuple((*packed.shape[:-1], size) for size in row_sizes(kind, inputs))
            if (packed.shape, scales.shape) == shapes and packed.dtype == np.int8:
                return QuantizedWeight.unpacked(kind, packed, scales, inputs)
        raise UserError(f"{self._folder}: the codes of {layer} are damaged. Copy the folder again.")

    def as_floats(self) -> LazyTensors:
        """So that the export can stand wherever a float model can."""
        plain = (name for name in self._tensors if not name.endswith((".codes", ".scales")))
        loaders = {name: partial(self._tensors.as_stored().__getitem__, name) for name in plain}
        weights = {f"{layer}.weight": partial(self._weight, layer) for layer in self._layers}
        return LazyTensors(self._folder, {**loaders, **weights})

    def _weight(self, layer: str) -> np.ndarray:
        codes, described = self.codes(layer), self._layers[layer]
        if "token_axis" not in described:
            return unmixed_weight(codes, described["block"])
        table = np.empty(codes.levels.shape, BFLOAT16)  # Which is exact: see `binary_scales`.
        for part in row_chunks(table):
            table[part] = codes.levels[part] * codes.scales[part]
        return table.swapaxes(0, described["token_axis"])
