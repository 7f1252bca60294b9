"""Layouts that keep a run's global batch, and the choice among them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import isqrt
from typing import Literal

from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.reports.memory.estimate import Estimator
from wenxin_appzoo.reports.memory.workload import Setup

USABLE = 0.9  # An allocator loses some memory between its blocks.
_GPUS_IN_A_NODE = 8  # Tensor parallelism talks too much to cross nodes.
_STAGES: tuple[Literal[0, 1, 2, 3], ...] = (0, 1, 2, 3)
_USUAL_COUNTS = sorted(base << power for base in (2, 3) for power in range(9))


def fits(estimator: Estimator, setup: Setup, memory: float) -> bool:
    return estimator.stays_within(setup, USABLE * memory)


def setups(estimator: Estimator, own: Setup, devices: int) -> list[Setup]:
    """All that use every device and keep the global batch, the likely fastest first."""
    work, found = estimator.work, []
    for parallel in _layouts(estimator, own, devices):
        if work.generates and parallel.splitting_key:
            continue
        share = own.global_batch // (parallel.dp_size or 1)
        # A budget of tokens below one row would no longer bound a micro-batch.
        least = min(own.batch_size, work.row) if work.in_tokens else 1
        sizes = [size for size in _divisors(share) if least <= size <= own.batch_size]
        offloads = (False,) if work.device == "cpu" else (False, True)
        found += [
            Setup(replace(parallel, offload_optimizer=offload), size, share // size, recompute)
            for size, recompute, offload in product(sizes, (False, True), offloads)
        ]
    return sorted(found, key=_cost)


def propose(estimator: Estimator, choices: list[Setup], memory: float) -> Setup | None:
    return next((setup for setup in choices if fits(estimator, setup, memory)), None)


def on_more_devices(estimator: Estimator, own: Setup, devices: int, memory: float) -> Setup | None:
    for count in _USUAL_COUNTS:
        choices = setups(estimator, own, count) if count > devices else []
        if propose(estimator, leanest(choices), memory):
            return propose(estimator, choices, memory)
    return None


def with_shorter_rows(
    estimator: Estimator, choices: list[Setup], memory: float
) -> tuple[int, Setup] | None:
    length, lean = estimator.work.max_seq_len, leanest(choices)
    while (length := length // 2) >= 32:
        shorter = estimator.with_length(length)
        if propose(shorter, lean, memory) and (setup := propose(shorter, choices, memory)):
            return length, setup
    return None


def leanest(choices: list[Setup]) -> list[Setup]:
    """Each layout with recompute and its smallest micro-batch, which is quicker to try."""
    best: dict[Parallel, Setup] = {}
    for setup in sorted(choices, key=lambda setup: (not setup.recompute, setup.batch_size)):
        best.setdefault(setup.parallel, setup)
    return sorted(best.values(), key=_cost)


def _layouts(estimator: Estimator, own: Setup, devices: int) -> Iterator[Parallel]:
    widest = max(_GPUS_IN_A_NODE, own.parallel.tp_size)
    for tp_size in (size for size in _divisors(devices) if size <= widest):
        for pp_size in _divisors(devices // tp_size):
            dp_size = devices // (tp_size * pp_size)
            if own.global_batch % dp_size or pp_size > estimator.work.network.num_hidden_layers:
                continue
            sizes = replace(own.parallel, dp_size=dp_size, tp_size=tp_size, pp_size=pp_size)
            for stage in _STAGES if dp_size > 1 else _STAGES[:1]:
                parallel = replace(sizes, sharding_stage=stage, offload_optimizer=False)
                if estimator.allows(parallel):
                    yield parallel


def _cost(setup: Setup) -> tuple[float, ...]:
    """Arithmetic and waiting can be counted. Traffic cannot, so it only breaks ties."""
    parallel = setup.parallel
    passes = 4 if setup.recompute else 3  # The backward pass costs two forward ones.
    filling = (setup.accumulation + parallel.pp_size - 1) / setup.accumulation
    return (
        *(parallel.offload_optimizer, passes * filling, parallel.tp_size),
        *(parallel.sharding_stage == 3, -setup.batch_size, parallel.sharding_stage),
    )


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
