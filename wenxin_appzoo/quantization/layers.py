"""Quantizing the linear layers of a network's blocks, and undoing that.

A layer keeps its `weight`, and gets another `matmul`. So it can be split and adapted as before.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.formats.rows import chunks_of
from wenxin_appzoo.checkpoints.param_state import (
    Source,
    fill_all,
    set_source,
    state_of,
    stored_source_of,
)
from wenxin_appzoo.checkpoints.quantized import unmixed_weight
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels import weight_only
from wenxin_appzoo.kernels.fast_paths import capability
from wenxin_appzoo.kernels.quantized_matmul import Matrix, QuantizedMatrix
from wenxin_appzoo.kernels.quantized_weight import Kind, QuantizedWeight
from wenxin_appzoo.networks.layers.basic import Linear, float_matmul
from wenxin_appzoo.networks.params import OUTPUTS
from wenxin_appzoo.quantization.lazy import LazyMatrix
from wenxin_appzoo.quantization.matmuls import FakeQuantLinear, WeightOnlyLinear
from wenxin_appzoo.quantization.options import Quantization


def linear_layers(network: nn.Layer) -> Iterator[tuple[str, Linear]]:
    """Those that can be quantized, and that this rank holds."""
    for path, layer in network.named_sublayers("network"):
        is_quantizable = isinstance(layer, Linear) and layer.spec.quantizable
        if is_quantizable and not state_of(layer.weight).elsewhere:
            yield path, layer


def quantize_layers(model: Any, *, for_kernels: bool = True, lazily: bool = False) -> None:
    """For a model that is split, but not yet filled. A frozen float weight never will be.

    One that will be streamed, and is not split, gets its codes `lazily`.
    """
    options: Quantization = model.options.quantization
    for name, layer in linear_layers(model.network):
        state, kind = state_of(layer.weight), options.kind_for(experts=bool(layer.spec.experts))
        stored, whole = state.stored_codes, partial(finite, name, stored_source_of(layer.weight))
        state.source = state.stored_codes = None
        if not options.rounds_activations:
            read = stored or partial(_nearest, kind, whole)
            if lazily:
                layer.matmul = WeightOnlyLinear(LazyMatrix(read, partial(_laid_out, for_kernels)))
                continue
            freeze(layer, _own_part(codes := read(), layer.weight), for_kernels=for_kernels)
            _fill_adapters(layer, codes)
            del codes  # Before the next are made.
            continue
        block, state.is_master = options.block_for(layer.spec.inputs), True
        layer.matmul = FakeQuantLinear(name, kind, block, model.ranges, state)
        if stored:
            of = QuantizedMatrix.of
            own: Any = LazyMatrix(stored, of) if lazily else of(_own_part(stored(), layer.weight))
            layer.matmul.matrix, layer.matmul.stored = own, True
        else:
            state.source = whole


def _nearest(kind: Kind, source: Source) -> QuantizedWeight:
    return QuantizedWeight.nearest(kind, source().swapaxes(-1, -2))


def _fill_adapters(layer: Linear, codes: QuantizedWeight) -> None:
    """Those that start from the weight see it as it is rounded."""
    set_source(layer.weight, lambda: codes.values().swapaxes(-1, -2))
    for params in layer.children():
        fill_all(params)
    set_source(layer.weight, None)


def finite(layer: str, source: Source) -> np.ndarray:
    """Rounding would turn a NaN into a level like any other."""
    values = source()
    if not all(np.isfinite(rows).all() for _, rows in chunks_of(values)):
        raise UserError(
            f"{layer} has weights that are NaN or infinite, and cannot be quantized. Use an "
            "earlier checkpoint, or copy the model again."
        )
    return values


def freeze(layer: Any, codes: QuantizedWeight, *, for_kernels: bool) -> None:
    """Codes that are laid out `for_kernels` of a GPU cannot be saved."""
    layer.matmul = WeightOnlyLinear(_laid_out(for_kernels, codes))
    if layer.weight._is_initialized():
        layer.weight._clear_data()


def _laid_out(for_kernels: bool, codes: QuantizedWeight) -> Matrix:
    is_fused = for_kernels and weight_only.takes(codes)
    return weight_only.WeightOnly(codes, capability()) if is_fused else QuantizedMatrix.of(codes)


def round_sources(network: nn.Layer, options: Quantization) -> None:
    """The network will be in float, but with the values that an adapter was trained on."""

    def rounded(kind: Kind, source: Source) -> np.ndarray:
        return np.ascontiguousarray(_nearest(kind, source).values().swapaxes(-1, -2))

    for _, layer in linear_layers(network):
        kind = options.kind_for(experts=layer.weight.ndim == 3)
        set_source(layer.weight, partial(rounded, kind, stored_source_of(layer.weight)))


def restore_floats(network: nn.Layer) -> None:
    """Each layer gets its float matmul again, and unless it has a master weight, its codes' values
    as a source.
    """
    for _, layer in linear_layers(network):
        matmul, layer.matmul = layer.matmul, float_matmul
        if matmul is not float_matmul and (isinstance(matmul, WeightOnlyLinear) or matmul.stored):
            set_source(layer.weight, partial(_values, matmul.matrix, matmul.block))


def _values(matrix: QuantizedMatrix, block: int) -> np.ndarray:
    return unmixed_weight(matrix.codes(), block)


def _own_part(codes: QuantizedWeight, weight: Tensor) -> QuantizedWeight:
    """The scales are those of the whole matrix, so that every layout rounds alike."""
    if (part := state_of(weight).part) is None:
        return codes
    if state_of(weight).by_expert:
        return replace(codes, levels=part.take(codes.levels), scales=part.take(codes.scales))
    if state_of(weight).is_split(OUTPUTS):
        return codes.outputs(part.indices())
    return codes.inputs(*part.ranges[0])
