"""The peak memory of a training step, on each stage of a layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from wenxin_appzoo.networks.decoder import EMBEDDING
from wenxin_appzoo.reports.memory.activations import Need, Tokens, need_of
from wenxin_appzoo.reports.memory.parameters import Layer, Weight
from wenxin_appzoo.reports.memory.stages import Stage, Stages
from wenxin_appzoo.reports.memory.state import BUCKET, State, state_of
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
    parallel, stage = setup.parallel, setup.sharding_stage
    states = {weight: state_of(work, setup, weight) for weight in held.weights}
    counted = ([n * part for part in states[weight]] for weight, n in held.weights.items())
    total = State(*map(sum, zip([0] * len(State._fields), *counted, strict=True)))

    kept = sum(needs[layer].kept * n for layer, n in held.layers.items())
    copies, passing_copies = total.copy, 0
    if stage == 3 or work.precision == "fp32" or work.frozen_bytes == FP32:  # Made at each use.
        passing_copies = max(sum(states[it].copy for it in layer.weights) for layer in needs)
        copies, kept = 0, kept + copies * (not setup.recompute)
    activations = kept * in_flight
    exchanged = _exchanged(work, held, states, total, stage)
    in_backward = (
        passing_copies
        + exchanged
        + max(
            need.passing + _passing_weights(layer, setup, states) for layer, need in needs.items()
        )
    )
    if parallel.pp_size > 1:  # The gradient that has come, and the last one that was sent.
        tokens = Tokens(work.tokens(setup.batch_size), parallel)
        in_backward += 2 * work.value_bytes * work.network.hidden_size * tokens.own
    if setup.recompute and stage < 3:  # The experts' adapters, once joined, stay for the update.
        added = (
            n * it.added for layer, n in held.layers.items() for it in layer.linears if it.experts
        )
        in_backward += work.value_bytes * sum(added)
    in_update = max((it.in_update for it in states.values()), default=0)  # With no activations.
    return Memory(
        weights=total.weights + copies,
        gradients=total.gradient,
        optimizer=total.moments,
        activations=activations,
        temporaries=max(in_backward, in_update - activations - copies),
        runtime=_CPU_RUNTIME if work.device == "cpu" else _GPU_RUNTIME,
        offloaded=total.offloaded,
    )


def _exchanged(
    work: Workload, held: Stage, states: dict[Weight, State], total: State, stage: int
) -> int:
    """What replicas hold throughout a backward pass, to send it or because they have got it."""
    buckets = 2 * min(FP32 * BUCKET, total.unsummed // 4)  # One fills while another travels.
    if stage < 2:
        return buckets
    outside = [layer for layer in held.layers if not layer.kind.endswith("block")]
    gathered = sum(states[it].gathered for layer in outside for it in layer.weights)
    head = [states[it] for layer in outside if layer.kind == "head" for it in layer.weights]
    # A tied matrix is gathered once, and its gradient from the head waits for the embedding's.
    tied = head if work.network.output_weight == EMBEDDING else []
    return buckets + gathered + sum(it.unsummed - it.gathered for it in tied)


def _passing_weights(layer: Layer, setup: Setup, states: dict[Weight, State]) -> int:
    """Weights and gradients that exist only during this layer's backward pass."""
    own, learning = (
        [states[it] for it in layer.weights],
        [it for it in layer.weights if it.trainable],
    )
    # The next block is gathered while this one runs.
    gathered = 2 * sum(it.gathered for it in own) * layer.kind.endswith("block")
    # A new gradient is whole before it is added to an earlier one.
    largest = max((it.bytes for it in learning), default=0)
    fresh = largest * (setup.accumulation > 1)
    if setup.sharding_stage > 1:  # All are whole until sent, and the last block's are on their way.
        fresh = max(fresh, sum(it.unsummed for it in own) * (1 + layer.kind.endswith("block")))
    # The head sums its gradient from one product for each chunk of logits.
    product = sum(FP32 * it.size for it in learning) if layer.kind == "head" else 0
    if product and layer.split:  # There each product goes straight into the gradient.
        fresh = 0
    return gathered + fresh + product
