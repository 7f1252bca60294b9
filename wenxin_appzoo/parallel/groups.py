"""Which ranks talk to each other.

Ranks are numbered by stage, then replica, then CP rank, then TP rank. So those that talk the most
are neighbors, and share a node.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet

from wenxin_appzoo.parallel.collectives import Alone, GlooGroup, Group
from wenxin_appzoo.parallel.options import Parallel

ALONE = Alone()
# Each costs connections and GPU memory, so they are shared. But a group has one stream, on which
# activations must not queue behind gradients: the key says which it carries, and its ranks.
_made: dict[tuple[bool, tuple[int, ...]], Any] = {}


@dataclass(frozen=True)
class Groups:
    """This rank's. All but `world` lie within its pipeline stage."""

    world: Group = ALONE
    tensor: Group = ALONE
    context: Group = ALONE
    tokens: Group = ALONE  # Those that split a micro-batch between blocks: CP's, and with SP, TP's.
    data: Group = ALONE  # Those with the same weights: the replicas, and their CP ranks.
    experts: Group = ALONE
    expert_data: Group = ALONE  # Under EP, those with the same experts.


def make_groups(layout: Parallel) -> Groups:
    """Every rank must call it, once Fleet has started."""
    hybrid, world = fleet.get_hybrid_communicate_group(), dist.get_group()
    tensor, data = hybrid.get_model_parallel_group(), hybrid.get_data_parallel_group()
    for group in (tensor, data, world):
        _made.setdefault((group is data, tuple(group.ranks)), group)
    stages = np.arange(world.nranks).reshape(layout.pp_size, -1)
    tp_size, cp_size, ep_size = layout.tp_size, layout.cp_size, layout.ep_size

    def among(size: int, apart: int = 1, for_gradients: bool = False) -> Group:
        """Of `size` ranks, with steps of `apart` between them."""
        rows = stages.reshape(-1, size, apart).swapaxes(1, 2).reshape(-1, size)
        return _own_group(rows, for_gradients) if size > 1 else ALONE

    context, in_stage = among(cp_size, tp_size), stages.shape[1]
    return Groups(
        world=among(world.nranks),
        tensor=among(tp_size),
        context=context,
        tokens=among(cp_size * tp_size) if layout.sequence_parallel else context,
        data=among(in_stage // tp_size, tp_size, for_gradients=True),
        experts=among(ep_size),
        expert_data=among(in_stage // ep_size, ep_size, for_gradients=True)
        if ep_size > 1
        else ALONE,
    )


def _own_group(rows: np.ndarray, for_gradients: bool) -> Group:
    """Each row is a group, and all ranks take part in making every one."""
    own = for_gradients, next(tuple(row) for row in rows.tolist() if dist.get_rank() in row)
    if own not in _made:
        _made.update({(for_gradients, tuple(row)): dist.new_group(row) for row in rows.tolist()})
    return (GlooGroup if paddle.get_device() == "cpu" else Group)(_made[own])
