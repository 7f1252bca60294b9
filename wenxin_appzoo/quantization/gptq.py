"""GPTQ (Frantar et al., 2022): each input's rounding error is made up for by the later inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels.dense import matmul
from wenxin_appzoo.kernels.grouped import Groups, grouped_outer
from wenxin_appzoo.kernels.quantized_weight import (
    GROUP,
    LARGEST,
    Kind,
    QuantizedWeight,
    binary_scales,
    has_nibbles,
    in_groups,
    row_chunks,
    spread,
)
from wenxin_appzoo.networks.vocabulary import TOKEN_AXES
from wenxin_appzoo.quantization.layers import finite, freeze, linear_layers

_DAMPING = 0.01
_CLIPS = np.linspace(1.06, 0.76, 16, dtype=np.float32)[:, None, None]
_IN_CACHE = 2**15  # Weights whose scales are searched together.
_AT_ONCE = 128  # Inputs whose errors reach the later ones in one product.


@paddle.no_grad()
def calibrate(model: Any, batches: Sequence[Examples], kinds: Mapping[str, Kind]) -> Iterator[None]:
    """Quantize a float decoder, yielding after each block. Each sees what the rounded ones give."""
    network, states, contexts = model.network, [], []
    for batch in batches:
        ids, *rest = model.every_token(batch)
        contexts.append(network.context(*rest))
        states.append(network.steps()[0](ids, contexts[-1]))
    layers = dict(linear_layers(network))
    for index, block in enumerate(network.blocks):
        own = {name: layer for name, layer in layers.items() if name.split(".")[2] == str(index)}
        for layer in own.values():
            layer.matmul = _Watched(layer.matmul)
        for hidden, context in zip(states, contexts, strict=True):
            block(hidden, context)
        for name, layer in own.items():
            rows = finite(name, layer.weight.numpy).swapaxes(-1, -2)
            moments = np.asarray(layer.matmul.moments)
            if rows.ndim == 2:
                codes = solve(rows, moments, kinds[name])
            else:  # Text reaches no experts for images.
                pairs = zip(rows, moments if moments.ndim else [None] * len(rows), strict=True)
                codes = QuantizedWeight.stacked([solve(*pair, kinds[name]) for pair in pairs])
            freeze(layer, codes, for_kernels=False)
        states = [block(*pair) for pair in zip(states, contexts, strict=True)]
        yield
    moments = np.asarray(sum(matmul(x, x, True) for x in map(network.norm, states)))
    for name, table in model.state_dict().items():
        if name in model.config.bf16_params:
            _round_table(name, table, moments if name == model.config.output_weight else None)


def _round_table(name: str, table: Tensor, moments: np.ndarray | None) -> None:
    """An embedding or head stays a float tensor, whose values are those of 8-bit codes."""
    rows = finite(name, table.numpy).swapaxes(0, TOKEN_AXES[name])
    codes = solve(rows, moments, "int8", binary_scales(rows))
    table.set_value(np.ascontiguousarray(codes.values().swapaxes(0, TOKEN_AXES[name])))


def solve(
    rows: np.ndarray, moments: np.ndarray | None, kind: Kind, scales: np.ndarray | None = None
) -> QuantizedWeight:
    """`rows` is `[outputs, inputs]`, and `moments` the sum of its inputs' outer products."""
    inputs = rows.shape[1]
    if moments is None or not moments.any():  # No token reached it, as may happen to an expert.
        scales = _best_scales(rows, np.ones(inputs, np.float32), kind) if scales is None else scales
        levels = _nearest(rows / spread(scales, inputs), kind)
        return QuantizedWeight(kind, levels.astype(np.int8), scales)
    energy = moments.diagonal()
    order = np.argsort(-energy, kind="stable")  # The inputs that matter most are rounded first.
    damped = moments[np.ix_(order, order)] + _DAMPING * energy.mean() * np.eye(inputs)
    # damped = effects @ effects.T, in an upper triangle. That saves the paper's inverse.
    effects = np.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1].astype(np.float32)
    lasting = effects.diagonal().copy()  # Of an input's error, what later ones cannot make up for.
    effects /= lasting
    if scales is None:
        scales = _best_scales(rows, np.square(lasting)[np.argsort(order)], kind)
    errors = np.ascontiguousarray(rows.T[order])  # Each input's weights, until it is rounded.
    steps, levels = np.ascontiguousarray(scales.T), np.empty(errors.shape, np.int8)
    for start in range(0, inputs, _AT_ONCE):
        stop = min(start + _AT_ONCE, inputs)
        wanted = errors[start:stop] + effects[:start, start:stop].T @ errors[:start]
        for i, own in enumerate(wanted, start):
            step = steps[order[i] // GROUP if has_nibbles(kind) else 0]
            level = _nearest((own + effects[start:i, i] @ errors[start:i]) / step, kind)
            levels[order[i]] = level
            errors[i] -= level * step
    return QuantizedWeight(kind, np.ascontiguousarray(levels.T), scales)


def _nearest(scaled: np.ndarray, kind: Kind) -> np.ndarray:
    """In place. Below 8 bits, the one further level below zero is used too."""
    return np.rint(scaled, scaled).clip(-LARGEST[kind] - has_nibbles(kind), LARGEST[kind], scaled)


def _best_scales(rows: np.ndarray, importance: np.ndarray, kind: Kind) -> np.ndarray:
    """Exact in bf16. A group's scale has the sign that puts its largest weight on the side with
    the further level. Clipping that weight may buy more for the others than it costs.
    """
    if len(parts := row_chunks(rows, _IN_CACHE)) > 1:
        return np.concatenate([_best_scales(rows[part], importance, kind) for part in parts])
    groups = in_groups(np.ascontiguousarray(rows), kind)
    above, below = groups.max(axis=-1), -groups.min(axis=-1)
    largest = np.maximum(np.maximum(above, below), np.float32(1e-30))
    if not has_nibbles(kind):
        return _in_bf16(largest / LARGEST[kind])
    tried = _in_bf16(np.where(above > below, -largest, largest) / (LARGEST[kind] + 1) * _CLIPS)
    weights = in_groups(importance[None], kind)[0]

    def error(scales: np.ndarray) -> np.ndarray:
        lost = _nearest(groups / scales[..., None], kind)
        lost *= scales[..., None]
        lost -= groups
        return np.einsum("ogi,gi->og", np.square(lost, lost), weights)

    return np.take_along_axis(tried, np.argmin(list(map(error, tried)), axis=0)[None], 0)[0]


def _in_bf16(values: np.ndarray) -> np.ndarray:
    return values.astype(BFLOAT16).astype(np.float32)


class _Watched:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self.moments: Any = 0

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        self.moments += (
            matmul(x, x, True) if groups is None else grouped_outer(x, x, groups, weight.shape[0])
        )
        return self._inner(x, weight, addend, groups)
