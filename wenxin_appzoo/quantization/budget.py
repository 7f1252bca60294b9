"""Mixed precision: a budget of bits goes to the matrices whose rounding raises the loss most."""

import heapq
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.kernels.quantized_weight import LARGEST, Kind, in_groups
from wenxin_appzoo.quantization.layers import finite, linear_layers
from wenxin_appzoo.quantization.sizes import MIXED_KINDS, matrix_bytes, spare_bytes

_BATCHES = 4  # Two sums for each side of a matrix need far less text than GPTQ does.


def choose_kinds(model: Any, batches: Sequence[Examples], bits: float) -> dict[str, Kind]:
    """For each linear layer of a float decoder, so that its export has at most `bits` a weight."""
    layers = dict(linear_layers(model.network))
    for parameter in model.parameters():
        parameter.stop_gradient = True
    for layer in layers.values():
        layer.matmul = _Probed(layer.matmul)
    for batch in batches[:: -(-len(batches) // _BATCHES)]:
        _backward(model, batch)
    costs = {}
    for name, layer in layers.items():
        probe, layer.matmul = layer.matmul, layer.matmul.inner
        rows = finite(name, layer.weight.numpy).swapaxes(-1, -2)
        sizes = (matrix_bytes(layer.weight.shape, kind) for kind in MIXED_KINDS)
        costs[name] = list(zip(sizes, map(partial(probe.harm, rows), MIXED_KINDS), strict=True))
    chosen = allocate(costs, spare_bytes(model.config, bits))
    return {name: MIXED_KINDS[index] for name, index in chosen.items()}


def allocate(costs: Mapping[str, Sequence[tuple[int, float]]], spare: int) -> dict[str, int]:
    """Each name has choices of bytes and harm, and starts at its first. The change that saves the
    most harm for a byte is made next, as long as the `spare` bytes last.
    """
    chosen, changes = dict.fromkeys(costs, 0), list[tuple[float, str, int, int]]()

    def offer(name: str) -> None:
        size, harm = costs[name][now := chosen[name]]
        for index, (larger, less) in enumerate(costs[name]):
            if larger > size and less < harm:
                heapq.heappush(changes, ((less - harm) / (larger - size), name, now, index))

    for name in costs:
        offer(name)
    while changes:
        _, name, old, new = heapq.heappop(changes)
        added = costs[name][new][0] - costs[name][old][0]
        if old == chosen[name] and added <= spare:
            chosen[name], spare = new, spare - added
            offer(name)
    return chosen


def _backward(model: Any, batch: Examples) -> None:
    """Of the loss of every next token. Only one block's activations are held at a time."""
    network, (ids, *rest) = model.network, model.every_token(batch)
    (embed, *steps), context = network.steps(), network.context(*rest)
    has_next = np.ones(len(ids), np.float32)
    has_next[np.cumsum(batch.lengths) - 1] = 0
    steps.append(lambda hidden, _: network.log_probs(hidden, paddle.roll(ids, -1)))
    with paddle.no_grad():
        states = [embed(ids, context)]
        for step in steps[:-1]:
            states.append(step(states[-1], context))
    gradient = paddle.to_tensor(has_next)
    for step in reversed(steps):
        hidden = states.pop().detach()
        hidden.stop_gradient = False
        step(hidden, context).backward(gradient)
        gradient = hidden.grad


class _Probed:
    """Sums the squares of a matmul's inputs, and of its outputs' gradients."""

    def __init__(self, inner: Any) -> None:
        self.inner, self._tokens = inner, 0
        self._inputs: Any = 0
        self._gradients: Any = 0

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        y = self.inner(x, weight, addend, groups)
        if not y.stop_gradient and x.shape[0]:
            self._tokens += x.shape[0]
            self._inputs += _squares(x)
            y.register_hook(self._note)
        return y

    def _note(self, gradient: Tensor) -> None:
        self._gradients += _squares(gradient)

    def harm(self, rows: np.ndarray, kind: Kind) -> float:
        """In proportion to the loss that independent rounding errors add, to the second order."""
        if not self._tokens:  # As for the experts of images, under text.
            return 0.0
        energy = in_groups(self._inputs[None], kind).sum(axis=-1)[0] / self._tokens
        matrices = rows.reshape(-1, *rows.shape[-2:])
        steps = (np.abs(in_groups(it, kind)).max(axis=-1) / (LARGEST[kind] + 1) for it in matrices)
        return float(np.mean([self._gradients @ np.square(it) @ energy for it in steps]))


def _squares(x: Tensor) -> np.ndarray:
    return x.detach().square().sum(axis=0).numpy().astype(float)
