"""Collectives that autograd goes through. Each pair is one another's gradient."""

from collections.abc import Callable

import numpy as np
from paddle import Tensor

from wenxin_appzoo.kernels.native import Backward, differentiable
from wenxin_appzoo.parallel.collectives import Group

Map = Callable[[Tensor], Tensor]


@differentiable
def mapped(x: Tensor, forward: Map, backward: Map) -> tuple[Tensor, Backward]:
    """For a linear `forward`, whose gradient needs nothing of `x` to be kept."""
    return forward(x), lambda gradient: (backward(gradient),)


def all_gather(x: Tensor, group: Group) -> Tensor:
    """For a layer of which each rank has a part."""
    return mapped(x, group.all_gather, group.reduce_scatter)


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    return mapped(x, group.reduce_scatter, group.all_gather)


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Of equal parts."""

    def exchange(x: Tensor) -> Tensor:
        return group.all_to_all(x, np.full((group.size, group.size), x.shape[0] // group.size))

    return mapped(x, exchange, exchange)


def join(x: Tensor, group: Group, scale: int = 1) -> Tensor:
    """For what all ranks then compute alike. The gradient is multiplied by `scale`."""
    if group.size == 1:
        return x
    return mapped(x, group.all_gather, lambda dy: group.own_part(dy) * scale)


def split(x: Tensor, group: Group, scale: int = 1) -> Tensor:
    """The inverse of `join`."""
    if group.size == 1:
        return x
    return mapped(x, group.own_part, lambda dy: group.all_gather(dy / scale))
