"""Which layouts a workload can take, and what each stage of their pipeline holds."""

from collections import Counter
from dataclasses import replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

from wenxin_appzoo.networks.params import ParamSpec
from wenxin_appzoo.parallel.layout import (
    key_against_generating,
    layer_sizes,
    settled,
    split_params,
    why_unsupported,
)
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.parallel.partition import cut_points
from wenxin_appzoo.reports.memory.parameters import Layer, Weight, layer_at, layers_of, weights_of
from wenxin_appzoo.reports.memory.workload import Workload


class Stage(NamedTuple):
    layers: Counter[Layer]
    weights: Counter[Weight]


class Stages:
    """A search tries thousands of layouts, so each step is remembered by what it depends on."""

    def __init__(self, work: Workload) -> None:
        self._work = work
        for name in ("_settled", "_cut", "_cut_points", "_layers", "_params"):
            setattr(self, name, cache(getattr(self, name)))

    def of(self, parallel: Parallel) -> list[Stage]:
        sizes = parallel.tp_size, parallel.ep_size, parallel.pp_size
        return self._cut(*sizes, parallel.pp_partition_method)

    def allowed(self, parallel: Parallel) -> Parallel | None:
        """It as it takes effect, or None if a run would refuse it or ignore one of its sizes."""
        # Replicas never stand in the way, nor does ZeRO-1 or a further stage for further blocks.
        stage = parallel.sharding_stage if parallel.sharding_stage > 1 else 0
        key = replace(
            parallel, dp_size=None, pp_size=min(parallel.pp_size, 2), sharding_stage=stage
        )
        found = self._settled(key)
        return found and replace(parallel, sequence_parallel=found.sequence_parallel)

    def _settled(self, parallel: Parallel) -> Parallel | None:
        work, network = self._work, self._work.network
        layout, unused = settled(parallel, network)
        sizes = parallel.tp_size, parallel.sharding_stage
        uses = {"adapts": bool(work.lora), "trains": True}
        is_refused = (
            unused.keys() - {"sequence_parallel"}
            or (work.generates and key_against_generating(layout, work.on_policy))
            or (work.distills and parallel.tp_size > 1)
            or (parallel.pp_size > 1 and not network.output_weight)  # Other heads are a Model's.
            or (work.quantization and work.quantization.why_unsupported(network, *sizes, **uses))
            or why_unsupported(layout, network, None)  # Adapters only move a pipeline's cuts.
        )
        return None if is_refused else layout

    def _cut(self, tp_size: int, ep_size: int, stages: int, method: str) -> list[Stage]:
        layers = self._layers(tp_size, ep_size)
        points = pairwise([*self._cut_points(stages, method), len(layers)])
        return [
            Stage(Counter(own), Counter(weights_of(self._work, own)))
            for own in (layers[start:stop] for start, stop in points)
        ]

    def _cut_points(self, stages: int, method: str) -> list[int]:
        """The first step of each."""
        if stages == 1:
            return [0]
        starts = [at for at, step in enumerate(self._work.network.steps) if not step.joined]
        return [starts[point] for point in cut_points(method, self._sizes, stages)[:-1]]

    def _layers(self, tp_size: int, ep_size: int) -> list[Layer]:
        params, parallel = (
            self._params(tp_size, ep_size > 1),
            Parallel(tp_size=tp_size, ep_size=ep_size),
        )
        built = {at: layer_at(self._work, at, params, parallel) for at in set(self._alike)}
        return [built[at] for at in self._alike]

    def _params(self, tp_size: int, by_expert: bool) -> dict[str, ParamSpec]:
        parallel = Parallel(tp_size=tp_size, ep_size=1 + by_expert)
        return split_params(self._work.network, self._work.lora, parallel)

    @cached_property
    def _alike(self) -> list[int]:
        """For each step, the first that equals it."""
        layers = [vars(layer) for layer in layers_of(self._work)]
        return [layers.index(layer) for layer in layers]

    @cached_property
    def _sizes(self) -> list[int]:
        return layer_sizes(self._work.network, self._work.lora)
