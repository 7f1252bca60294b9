"""The peak memory of a training step, on each stage of a layout."""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.reports.memory.activations import Need, Tokens, need_of
from wenxin_appzoo.reports.memory.parameters import Layer, Weight
from wenxin_appzoo.reports.memory.stages import Stage, Stages
from wenxin_appzoo.reports.memory.workload import FP32, GB, Setup, Workload

_CPU_RUNTIME = round(0.45 * GB)  # Measured: Python with Paddle loaded.
_GPU_RUNTIME = round(1.5 * GB)  # Assumed: the driver's context, and libraries' workspaces.


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on one device, and those `offloaded` to its host."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    temporaries: int
    runtime: int
    offloaded: int

    @property
    def total(self) -> int:
        state = self.weights + self.gradients + self.optimizer
        return state + self.activations + self.temporaries + self.runtime


class Estimator:
    def __init__(self, work: Workload, layouts: Stages | None = None) -> None:
        self.work, self.layouts = work, layouts or Stages(work)
        self._needs: dict[tuple[object, ...], Need] = {}

    def with_length(self, max_seq_len: int) -> "Estimator":
        return Estimator(replace(self.work, max_seq_len=max_seq_len), self.layouts)

    def stages(self, setup: Setup) -> list[Memory]:
        return list(self._each_stage(setup))

    def peak(self, setup: Setup) -> int:
        return max(stage.total for stage in self._each_stage(setup))

    def stays_within(self, setup: Setup, memory: float) -> bool:
        return all(stage.total <= memory for stage in self._each_stage(setup))

    def _each_stage(self, setup: Setup) -> Iterator[Memory]:
        parallel = setup.parallel
        for index, stage in enumerate(self.layouts.of(parallel)):
            needs = {layer: self._need(layer, setup) for layer in stage.layers}
            in_flight = min(parallel.pp_size - index, setup.accumulation)
            yield _on_device(self.work, setup, stage, needs, in_flight)

    def _need(self, layer: Layer, setup: Setup) -> Need:
        parallel = setup.parallel
        key = layer, setup.batch_size, setup.recompute, parallel.cp_size, parallel.sequence_parallel
        if key not in self._needs:
            tokens = Tokens(self.work.tokens(setup.batch_size), parallel)
            self._needs[key] = need_of(self.work, layer, tokens, setup.recompute)
        return self._needs[key]


def _on_device(
    work: Workload, setup: Setup, held: Stage, needs: dict[Layer, Need], in_flight: int
) -> Memory:
    parallel, weights = setup.parallel, held.weights
    stage = parallel.sharding_stage if setup.dp_size * parallel.cp_size > 1 else 0
    learning = Counter({weight: n for weight, n in weights.items() if weight.trainable})
    moments = 2 * _share(learning, parallel, stage, 1)
    offloads = parallel.offload_optimizer and work.device != "cpu"

    masters = sum(weight.bytes * n for weight, n in learning.items() if weight.codes)
    masters_leave = offloads and stage == 0
    floats = Counter({weight: n for weight, n in weights.items() if not weight.codes})

    kept = sum(needs[layer].kept * n for layer, n in held.layers.items())
    copies, passing_copies = sum(weight.copy * n for weight, n in weights.items()), 0
    if stage == 3 or work.precision == "fp32" or work.frozen_bytes == FP32:  # Made at each use.
        passing_copies = max(sum(weight.copy for weight in layer.weights) for layer in needs)
        copies, kept = 0, kept + copies * (not setup.recompute)
    activations = kept * in_flight
    in_backward = passing_copies + max(
        need.passing + _passing_weights(layer, setup, stage) for layer, need in needs.items()
    )
    if parallel.pp_size > 1:  # The gradient that has come, and the last one that was sent.
        tokens = Tokens(work.tokens(setup.batch_size), parallel)
        in_backward += 2 * work.value_bytes * work.network.hidden_size * tokens.own
    if setup.recompute and stage < 3:  # The experts' adapters, once joined, stay for the update.
        added = (
            n * it.added for layer, n in held.layers.items() for it in layer.linears if it.experts
        )
        in_backward += work.value_bytes * sum(added)
    # By the update the activations have gone. Offloaded moments visit a tensor at a time.
    in_update = (
        (2 + bool(masters)) * max((weight.bytes for weight in learning), default=0) * offloads
    )
    return Memory(
        weights=_share(floats, parallel, stage, 3)
        + copies
        + sum(weight.codes * n for weight, n in weights.items())
        + masters * (not masters_leave),
        gradients=_share(learning, parallel, stage, 2),
        optimizer=0 if offloads else moments,
        activations=activations,
        temporaries=max(in_backward, in_update - activations - copies),
        runtime=_CPU_RUNTIME if work.device == "cpu" else _GPU_RUNTIME,
        offloaded=moments * offloads + masters * masters_leave,
    )


def _share(weights: Counter[Weight], parallel: Parallel, stage: int, since: int) -> int:
    """The most that a rank has of what ZeRO shards `since` that stage.

    Stage 3 slices tensors; the others deal them out whole.
    """
    if stage < since:
        return sum(weight.bytes * n for weight, n in weights.items())
    total, copies = 0, (parallel.dp_size or 1) * parallel.cp_size
    for by_expert, ranks in (
        (False, copies),
        (True, copies * parallel.tp_size // parallel.ep_size),
    ):
        own = [(weight, n) for weight, n in weights.items() if weight.by_expert == by_expert]
        if stage == 3:
            total += sum(n * (w.bytes if w.whole else -(-w.bytes // ranks)) for w, n in own)
        else:
            total += _fullest_hand(tuple((w.bytes, n) for w, n in own), ranks, stage == 1)
    return total


@lru_cache(maxsize=256)
def _fullest_hand(counts: tuple[tuple[int, int], ...], ranks: int, largest_first: bool) -> int:
    """Fleet gives each tensor to whoever has least. Stacks of experts are too large to even out."""
    sizes = [size for size, n in counts for _ in range(n)]
    hands = [0] * min(ranks, len(sizes))
    for size in sorted(sizes, reverse=True) if largest_first else sizes:
        heapq.heapreplace(hands, hands[0] + size)
    return max(hands, default=0)


def _passing_weights(layer: Layer, setup: Setup, stage: int) -> int:
    """Weights and gradients that exist only during this layer's backward pass."""
    learning = [weight.bytes for weight in layer.weights if weight.trainable]
    gathered = sum(w.bytes for w in layer.weights if not w.whole) if stage == 3 else 0
    # A new gradient is whole before it is added to an earlier one, or sent to its owner.
    stays = stage < 2 or (stage == 3 and all(weight.whole for weight in layer.weights))
    fresh = max(learning, default=0) if setup.accumulation > 1 or not stays else 0
    # The head sums its gradient from one product for each chunk of logits.
    product = sum(learning) if layer.kind == "head" else 0
    if product and layer.split:  # There each product goes straight into the gradient.
        fresh = 0
    return gathered + fresh + product
