"""Layouts that keep a run's global batch, and the choice among them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import isqrt, log2
from typing import Literal

from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.reports.memory.estimate import Estimator
from wenxin_appzoo.reports.memory.workload import GPUS_IN_A_NODE, Setup

USABLE = 0.9  # An allocator loses some memory between its blocks.
_EXCHANGE = 0.05  # Assumed: the share of a step's time that each of `_exchanges` adds.
_EVEN_BLOCKS = "type:TransformerBlock"
_STAGES: tuple[Literal[0, 1, 2, 3], ...] = (0, 1, 2, 3)
_USUAL_COUNTS = sorted(base << power for base in (2, 3) for power in range(9))


def fits(estimator: Estimator, setup: Setup, memory: float) -> bool:
    return estimator.stays_within(setup, USABLE * memory)


def setups(estimator: Estimator, own: Setup, devices: int) -> list[Setup]:
    """All that use every device and keep the global batch, the likely fastest first."""
    work, found = estimator.work, []
    for parallel in _layouts(estimator, own, devices):
        share = own.global_batch // (parallel.dp_size or 1)
        # A budget of tokens below one row would no longer bound a micro-batch.
        least = min(own.batch_size, work.row) if work.in_tokens else 1
        sizes = [size for size in _divisors(share) if least <= size <= own.batch_size]
        # The default cut counts trainable parameters, and so misses a frozen vision encoder.
        methods = [parallel.pp_partition_method, *[_EVEN_BLOCKS] * (parallel.pp_size > 1)]
        offloads = (False,) if work.device == "cpu" else (False, True)
        for method, offload in product(dict.fromkeys(methods), offloads):
            layout = replace(parallel, pp_partition_method=method, offload_optimizer=offload)
            found += [
                Setup(layout, size, share // size, recompute)
                for size, recompute in product(sizes, (False, True))
            ]
    return sorted(found, key=_cost)  # Of equals, the config's own cut stays first.


def propose(estimator: Estimator, choices: list[Setup], memory: float) -> Setup | None:
    return next((setup for setup in choices if fits(estimator, setup, memory)), None)


def find(estimator: Estimator, own: Setup, devices: int, memory: float) -> Setup | None:
    """As `propose`, but quicker where nothing fits."""
    choices = setups(estimator, own, devices)
    return propose(estimator, leanest(choices), memory) and propose(estimator, choices, memory)


def on_more_devices(estimator: Estimator, own: Setup, devices: int, memory: float) -> Setup | None:
    found = (find(estimator, own, count, memory) for count in _USUAL_COUNTS if count > devices)
    return next(filter(None, found), None)


def with_shorter_rows(
    estimator: Estimator, choices: list[Setup], memory: float
) -> tuple[int, Setup] | None:
    length, lean = estimator.work.max_seq_len, leanest(choices)
    while (length := length // 2) >= 32:
        shorter = estimator.with_length(length)
        if propose(shorter, lean, memory) and (setup := propose(shorter, choices, memory)):
            return length, setup
    return None


def least(estimator: Estimator, choices: list[Setup]) -> Setup:
    """The one that needs the least memory."""
    best, *others = leanest(choices)
    peak = estimator.peak(best)
    for setup in others:
        if estimator.stays_within(setup, peak - 1):
            best, peak = setup, estimator.peak(setup)
    return best


def leanest(choices: list[Setup]) -> list[Setup]:
    """Each layout with recompute and its smallest micro-batch, which is quicker to try."""
    best: dict[Parallel, Setup] = {}
    for setup in sorted(choices, key=lambda setup: (not setup.recompute, setup.batch_size)):
        best.setdefault(setup.parallel, setup)
    return sorted(best.values(), key=_cost)


def _layouts(estimator: Estimator, own: Setup, devices: int) -> Iterator[Parallel]:
    """TP comes with SP wherever that works, since it saves memory at little cost."""
    allowed, depth = estimator.layouts.allowed, estimator.work.network.num_hidden_layers
    plain = replace(own.parallel, sequence_parallel=True, offload_optimizer=False)
    divisors = _divisors(devices)
    # These talk too much to cross nodes.
    tp_sizes = [size for size in divisors if size <= max(GPUS_IN_A_NODE, plain.tp_size)]
    cp_sizes = [size for size in divisors if size <= max(GPUS_IN_A_NODE, plain.cp_size)]
    ep_sizes = [size for size in divisors if allowed(Parallel(ep_size=size))]
    for tp_size, cp_size, pp_size in product(tp_sizes, cp_sizes, divisors):
        dp_size, left = divmod(devices, tp_size * cp_size * pp_size)
        if left or own.global_batch % dp_size or pp_size > max(1, depth):
            continue
        sizes = replace(plain, dp_size=dp_size, tp_size=tp_size, cp_size=cp_size, pp_size=pp_size)
        for ep_size, stage in product(ep_sizes, _STAGES if dp_size * cp_size > 1 else _STAGES[:1]):
            if devices % (ep_size * pp_size) == 0 and (
                parallel := allowed(replace(sizes, ep_size=ep_size, sharding_stage=stage))
            ):
                yield parallel


def _cost(setup: Setup) -> tuple[float, ...]:
    parallel = setup.parallel
    passes = 4 if setup.recompute else 3  # The backward pass costs two forward ones.
    filling = (setup.accumulation + parallel.pp_size - 1) / setup.accumulation
    time = passes * filling * (1 + _EXCHANGE * _exchanges(parallel))
    ties = -setup.batch_size, parallel.sharding_stage, parallel.cp_size, parallel.ep_size
    return parallel.offload_optimizer, time, *ties


def _exchanges(parallel: Parallel) -> float:
    """A rough measure of the traffic in every block. That between nodes counts more."""
    heads = parallel.tp_size * parallel.cp_size
    between_nodes = (heads > GPUS_IN_A_NODE) + (parallel.ep_size > GPUS_IN_A_NODE)
    return (
        log2(heads) + (parallel.ep_size > 1) + 4 * (between_nodes + (parallel.sharding_stage == 3))
    )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
