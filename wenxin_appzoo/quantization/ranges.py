"""How large each layer's inputs get, which gives their static scales."""

import math
from collections.abc import Callable

import paddle
from paddle import Tensor

from wenxin_appzoo.quantization.options import Quantization

Ranges = dict[str, float]  # By layer.


class RangeObserver:
    """They change only between updates, and alike on all ranks, so any layout gives the same."""

    def __init__(self, options: Quantization) -> None:
        self.options = options
        self.values: dict[str, float] = {}
        self.version = 0  # Of the weights.
        self.live = False  # Whether each input is scaled by its own range.
        self.watching = False
        self._seen: list[tuple[str, Tensor]] = []  # Left on their device until the update.

    def begin(self, step: int, counts: bool = True) -> None:
        """Before a micro-batch. One that does not count only keeps its rank in step."""
        self.live, self.watching = step < self.options.live_scale_steps, counts

    def note(self, layer: str, largest: Tensor) -> None:
        if self.watching:
            self._seen.append((layer, largest))

    def settle(self, step: int, over_ranks: Callable[[Ranges], Ranges] = dict) -> None:
        """After an update, on every rank. `over_ranks` gives the largest that any has seen."""
        rate = 1 / (step + 1) if self.live else self.options.scale_moving_rate
        for layer, largest in sorted(over_ranks(self._largest()).items()):
            self.values[layer] = rate * largest + (1 - rate) * self.values.get(layer, largest)
        self._seen, self.live, self.watching = [], False, False
        self.version += 1

    def _largest(self) -> dict[str, float]:
        """For each layer, leaving out what overflowed."""
        found: dict[str, float] = {}
        values = paddle.concat([value for _, value in self._seen]).tolist() if self._seen else []
        for (layer, _), value in zip(self._seen, values, strict=True):
            if math.isfinite(value):
                found[layer] = max(value, found.get(layer, 0.0))
        return found
