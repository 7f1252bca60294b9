"""How fast each group of ranks exchanges data, while all groups of its kind do, as in a run.

Bus bandwidth is NCCL's measure: the bytes that a rank must send, over the time. It does not depend
on the size of a group, so it can be held against that of the links.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor
from paddle.distributed import fleet

from wenxin_appzoo.parallel.collectives import Group
from wenxin_appzoo.parallel.ranks import Ranks

_REPEATS = 5
_CPU_MB, _ACCELERATOR_MB = 4, 64
# What a run mostly does in each of the `Groups`. In the others it is an all-reduce.
_COLLECTIVES = {"tokens": "all-gather", "context": "all-to-all", "experts": "all-to-all"}
Speeds = dict[tuple[int, ...], float]  # In GB/s, by the ranks that took part.


def measure_bandwidth(ranks: Ranks) -> Iterator[str]:
    megabytes = _CPU_MB if paddle.get_device() == "cpu" else _ACCELERATOR_MB
    yield f"\nBus bandwidth, with messages of {megabytes} MB:"
    values = megabytes << 18  # Of four bytes.
    for name, group in vars(ranks.groups).items():
        if group.size > 1 and (name != "tokens" or ranks.layout.sequence_parallel):
            kind = _COLLECTIVES.get(name, "all-reduce")
            yield _line(name, kind, _collective(kind, group, values, ranks), ranks)
    if ranks.layout.pp_size > 1:
        yield _line("stages", "send", _sends(paddle.zeros([values]), ranks), ranks)


def _collective(kind: str, group: Group, values: int, ranks: Ranks) -> Speeds:
    size, each = group.size, values // group.size
    whole, part = paddle.zeros([size * each]), paddle.zeros([each])
    exchanges = {
        "all-reduce": partial(group.all_reduce, whole),
        "all-gather": partial(group.all_gather, part),
        "all-to-all": partial(group.all_to_all, whole, np.full((size, size), each)),
    }
    sent = 4 * each * (size - 1) * (2 if kind == "all-reduce" else 1)
    return {tuple(group.fleet.ranks): sent / _seconds(exchanges[kind], ranks) / 1e9}


def _sends(x: Tensor, ranks: Ranks) -> Speeds:
    """Even stages send to the next one, and then odd ones. A sender cannot tell when it arrives."""
    stages = fleet.get_hybrid_communicate_group().get_pipe_parallel_group()
    speeds: dict[tuple[int, ...], float] = {}
    before, after = (ranks.rank + it * ranks.size // stages.nranks for it in (-1, 1))

    def transfer(sends: bool) -> Tensor:
        if sends and after < ranks.size:
            dist.send(x, after, stages)
        elif not sends and before >= 0:
            dist.recv(x, before, stages)
        return x

    for parity in (0, 1):
        seconds = _seconds(partial(transfer, sends := ranks.stage % 2 == parity), ranks)
        if not sends and before >= 0:
            speeds[before, ranks.rank] = 4 * x.shape[0] / seconds / 1e9
    return speeds


def _seconds(exchange: Callable[[], Tensor], ranks: Ranks) -> float:
    """The first makes the connections. Reading a value waits for the device."""
    exchange()[0].item()
    ranks.stacked(0)
    start = time.perf_counter()
    for _ in range(_REPEATS):
        result = exchange()
    result[0].item()
    return (time.perf_counter() - start) / _REPEATS


def _line(name: str, kind: str, own: Speeds, ranks: Ranks) -> str:
    """A group is as fast as its slowest rank."""
    found = sorted((pair for it in ranks.gather(own) for pair in it.items()), key=lambda it: -it[1])
    speeds, (slowest, least) = dict(found), found[-1]
    line = f"  {name:<12} {kind:<11}{least:>8.3g} GB/s among ranks {', '.join(map(str, slowest))}"
    if len(speeds) > 1:
        line += f", the slowest of {len(speeds)} groups; the fastest has {max(speeds.values()):.3g}"
    return line
