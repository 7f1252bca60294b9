"""ZeRO-3 (Rajbhandari et al., 2020): a block's matrices are whole only while it runs."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import paddle
from paddle import nn

from wenxin_appzoo.kernels.native import requires_grad
from wenxin_appzoo.kernels.ordering import passed_on
from wenxin_appzoo.parallel.gradients import blocks_of
from wenxin_appzoo.parallel.shards import Shard, start_gather, weight_buckets

_OUTSIDE = -1  # In place of a block's number: the embedding, the head and their like.


class Gathering:
    """A block is gathered for its forward pass and for its backward pass, each time while the one
    before it runs. The hooks are outside `forward`, so gradient checkpointing gathers no more.

    What is outside the blocks may be read anywhere, as by the loss, and stays until `release`.
    """

    def __init__(self, model: Any, shards: Mapping[str, Shard]) -> None:
        layers, rest, blocks = dict(model.named_sublayers()), dict(shards), blocks_of(model)
        self._last, self._buckets = len(blocks) - 1, {}
        for number, step in enumerate(blocks):
            self._buckets[number] = weight_buckets(map(rest.pop, step.among(rest)))
            layers[step.layers[0]].register_forward_pre_hook(partial(self._enter, number))
            layers[step.layers[0]].register_forward_post_hook(partial(self._leave, number))
        self._buckets[_OUTSIDE] = weight_buckets(rest.values())
        model.network.register_forward_pre_hook(lambda *_: self.gather())
        self._held: dict[int, list[Callable[[], None]]] = {}  # With what is still to wait for.
        self._awaited: Counter[int] = Counter()  # Backward passes.

    def gather(self, number: int = _OUTSIDE) -> None:
        self._start(number)
        while self._held[number]:
            self._held[number].pop(0)()

    def release(self, blocks_only: bool = False) -> None:
        self._awaited.clear()
        for number in [it for it in self._held if not (blocks_only and it == _OUTSIDE)]:
            self._release(number)

    def _start(self, number: int) -> None:
        if number not in self._held:
            self._held[number] = list(map(start_gather, self._buckets[number]))

    def _release(self, number: int) -> None:
        for finish in self._held.pop(number, ()):
            finish()
        for shard in (shard for bucket in self._buckets[number] for shard in bucket):
            shard.parameter._clear_data()

    def _enter(self, number: int, _: nn.Layer, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        self.gather(number)
        if number < self._last:
            self._start(number + 1)
        if passed := passed_on(inputs):  # So it goes before the block below asks for another.
            passed[0].register_hook(lambda _: self._after_backward(number))
        return passed

    def _leave(self, number: int, _: nn.Layer, inputs: Any, outputs: Any) -> None:
        learning = list(filter(requires_grad, paddle.utils.flatten(outputs)))
        self._awaited[number] += bool(learning)
        for output in learning:
            output.register_hook(lambda _: self._before_backward(number))
        if not (learning and number == self._last):  # That one is needed again at once.
            self._release(number)

    def _before_backward(self, number: int) -> None:
        self.gather(number)
        if self._awaited[number - 1]:
            self._start(number - 1)

    def _after_backward(self, number: int) -> None:
        self._awaited[number] -= 1
        if not self._awaited[number]:
            self._release(number)
