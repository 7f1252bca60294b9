"""The processes that `fleetrun` started, and what they say to each other."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import ArrayLike
from paddle import Tensor
from paddle.distributed import fleet

from wenxin_appzoo.checkpoints.param_state import state_of
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.parallel.collectives import Group
from wenxin_appzoo.parallel.gloo import adapt_to_cpu_ranks
from wenxin_appzoo.parallel.groups import Groups, make_groups
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.parallel.watchdog import channel_of, count

T = TypeVar("T")
_joined: dict[str, int] = {}  # Fleet starts once in a process.
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter", "send", "recv")


@dataclass(frozen=True)
class Ranks:
    """There are `dp_size` replicas of the model, each on `layout.replica_size` ranks.

    With one process, every method does the trivial thing.
    """

    layout: Parallel = Parallel()
    rank: int = 0
    size: int = 1
    dp_rank: int = 0
    stage: int = 0
    tp_rank: int = 0
    groups: Groups = Groups()

    @property
    def dp_size(self) -> int:
        return self.size // self.layout.replica_size

    @property
    def is_main(self) -> bool:
        """Only the first rank writes shared files."""
        return self.rank == 0

    first = is_main

    @property
    def leads_stage(self) -> bool:
        """It is the first of the TP and CP ranks that run one micro-batch together."""
        return self.tp_rank == 0 and self.groups.context.rank == 0

    @property
    def is_logging_rank(self) -> bool:
        """One rank of each replica reports its rows."""
        return self.leads_stage and self.stage == self.layout.pp_size - 1

    @property
    def splits_weights(self) -> bool:
        return self.layout.splitting_key is not None

    def replicas_of(self, parameter: Tensor) -> Group:
        """The ranks that hold the same part of it, and so sum its gradient."""
        return self.groups.expert_data if state_of(parameter).by_expert else self.groups.data

    def stacked(self, numbers: ArrayLike) -> np.ndarray:
        """Every rank's numbers, of one shape, as a row each. Also a barrier."""
        own = np.asarray(numbers, np.float64)[None]
        return (
            own if self.size == 1 else self.groups.world.all_gather(paddle.to_tensor(own)).numpy()
        )

    def any(self, flag: bool) -> bool:
        return bool(self.stacked(flag).any())

    def agreed(self, numbers: list[int]) -> list[int]:
        """Those of its first TP rank. The others must not go by their own clock, or by chance."""
        if self.groups.tensor.size == 1:
            return numbers
        return self.groups.tensor.broadcast(paddle.to_tensor(numbers, "int64")).tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It is pickled, which is too slow for every step."""
        if self.size == 1:
            return [value]
        values: list[T] = []
        dist.all_gather_object(values, value)
        return values


ONE_PROCESS = Ranks()


def join_ranks(device: str, layout: Parallel | None) -> Ranks:
    """`layout` is `settled`. With none, the ranks will only `gather`, and any will do."""
    size, wanted = launched_processes(), layout or Parallel()
    copies = size // (wanted.tp_size * wanted.pp_size)  # CP ranks hold the same weights too.
    wanted = replace(wanted, sharding_stage=wanted.sharding_stage if copies > 1 else 0)
    if size == 1:
        return Ranks(wanted)
    degrees = _degrees(wanted, copies)
    if not _joined:
        _start_fleet(device, degrees)
    elif layout and degrees != _joined:
        raise UserError("trainer.parallel differs from this job's first run. Launch another job.")
    groups, rank = make_groups(wanted), dist.get_rank()
    dp_rank, stage = groups.data.rank // wanted.cp_size, rank * wanted.pp_size // size
    return Ranks(wanted, rank, size, dp_rank, stage, groups.tensor.rank, groups)


def _degrees(layout: Parallel, dp_size: int) -> dict[str, int]:
    return {"dp_degree": dp_size, "mp_degree": layout.tp_size, "pp_degree": layout.pp_size}


def _start_fleet(device: str, degrees: dict[str, int]) -> None:
    if device == "cpu":
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"  # Also where Paddle is built for a GPU.
        adapt_to_cpu_ranks()
    count(channel_of(range(launched_processes())))
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = dict(degrees)
    strategy.hybrid_parallel_order.sort(key=lambda axis: axis != "pp")  # As `groups.py` has it.
    strategy.pipeline_configs = {"enable_partial_send_recv": False}  # Gloo has no such transfer.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank")  # Said of every other group.
        fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    kind = type(dist.get_group().process_group)  # Fleet's own layers and schedules use it too.
    for name in dir(kind):
        if name.startswith(_COLLECTIVES):
            setattr(kind, name, _counted(getattr(kind, name), name))
    _joined.update(degrees)


def _counted(collective: Callable[..., Any], name: str) -> Callable[..., Any]:
    """So the watchdog knows who waits for whom."""

    def run(group: Any, *arguments: Any, **options: Any) -> Any:
        peer = arguments[1:2] if name.startswith(("send", "recv")) else ()
        if channel := _channel(group, name.startswith("send"), *peer):
            count(channel)
        return collective(group, *arguments, **options)

    return run


@cache
def _channel(process_group: Any, sends: bool, peer: int | None = None) -> str | None:
    for group in dist.collective._get_group_map().values():
        if group.process_group is process_group:
            if peer is None:
                return channel_of(group.ranks)
            own, other = group.ranks[group.rank], group.ranks[peer]
            return f"{own}>{other}" if sends else f"{other}>{own}"
    return None
