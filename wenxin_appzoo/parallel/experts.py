"""Expert parallelism: each rank has some of the experts, and tokens travel to them and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels.dispatch import Dispatch
from wenxin_appzoo.kernels.native import requires_grad
from wenxin_appzoo.networks.layers.moe import RoutedExperts
from wenxin_appzoo.parallel.adjoints import Map, mapped
from wenxin_appzoo.parallel.collectives import Group


def spread_experts(network: Any, group: Group) -> None:
    for layer in network.sublayers():
        if isinstance(layer, RoutedExperts):
            layer.dispatcher = partial(AllToAll, group)


@contextmanager
def called_once(network: Any) -> Iterator[None]:
    """The backward passes of two calls would interleave, in an order that depends on the rows."""
    calls = count(1)

    def check(*_: object) -> None:
        if paddle.is_grad_enabled() and next(calls) > 1:
            raise UserError(
                "trainer.parallel.ep_size: this Model calls its network twice for one batch, which "
                "replicas that share experts cannot do in step. Give it all sequences in one call, "
                "or use an ep_size that divides tp_size x cp_size."
            )

    hook = network.register_forward_pre_hook(check)
    try:
        yield
    finally:
        hook.remove()


class AllToAll(Dispatch):
    """Sorted by expert, a rank's rows are also sorted by the rank that they go to.

    It sends every rank one more row, of zeros. So no message is empty, and a rank whose experts no
    token picks still runs them, and takes part in every exchange of the backward pass.
    """

    def __init__(self, group: Group, chosen: Tensor, experts: int, weights: int) -> None:
        self._own = own = experts // group.size
        super().__init__(chosen, experts, weights)
        sizes = group.all_gather(paddle.to_tensor(self.groups.sizes)).numpy()
        sizes = sizes.reshape(group.size, group.size, own)  # By sender, receiver and its expert.
        self._there = partial(group.all_to_all, counts=sizes.sum(axis=2))
        self._back = partial(group.all_to_all, counts=sizes.sum(axis=2).T)
        arriving = np.tile(np.arange(own), group.size).repeat(sizes[:, group.rank].ravel())
        self._local = Dispatch(paddle.to_tensor(arriving[:, None]), own, weights)
        self.groups = self._local.groups

    def sizes(self, weights: int) -> tuple[np.ndarray, int]:
        return self.loads + (np.arange(len(self.loads)) % self._own == 0), 1

    def to_experts(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        arrived = _Together.apply(self._there, self._back, *super().to_experts(x, weights))
        return self._local.to_experts(*arrived)

    def combine(self, results: Tensor) -> Tensor:
        return super().combine(mapped(self._local.combine(results), self._back, self._there))


class _Together(PyLayer):
    """As two nodes, their order in the backward pass could differ between ranks."""

    @staticmethod
    def forward(context: Any, there: Map, back: Map, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.back, context.learning = back, list(map(requires_grad, tensors))
        return tuple(map(there, tensors))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(gradients, context.learning, strict=True)
        return tuple(context.back(gradient) if wanted else None for gradient, wanted in pairs)
