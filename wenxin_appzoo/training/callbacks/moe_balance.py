"""Load balancing for MoE: the routers' auxiliary losses, correction bias and metrics."""

from collections import Counter
from typing import Any

import numpy as np
import paddle

from wenxin_appzoo.checkpoints.param_state import held
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.models.options import Experts, LanguageOptions
from wenxin_appzoo.networks.layers.balance import Place, RouterStats
from wenxin_appzoo.networks.layers.moe import POOLS
from wenxin_appzoo.training.callbacks.callback import Callback
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.options import CallbackOptions, TrainerOptions

Loads = dict[Place, np.ndarray]
Batches = list[tuple[int, RouterStats]]  # Each with its number of tokens.


class MoeBalance(Callback):
    def __init__(self, options: CallbackOptions, job: Job) -> None:
        super().__init__(options, job)
        model = job.model.options
        self._experts = model.experts if isinstance(model, LanguageOptions) else Experts()
        self._batches: dict[bool, Batches] = {True: [], False: []}  # Of training; of evaluation.

    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        return "experts" in job.model.config.option_keys

    def on_step_begin(self, step: int) -> None:
        self._earlier = len(self._batches[True])

    def on_batch_begin(self, batch: Examples, weight: float) -> None:
        if weight:
            self._watch(batch, weight)
        else:  # Under expert parallelism, all ranks must keep their first passes, or none.
            self.model.network.router_stats = RouterStats({})

    def on_eval_batch_begin(self, batch: Examples) -> None:
        self._watch(batch, 0.0)

    def on_step_end(self, step: int) -> None:
        """Busy experts become less likely to be picked, and idle ones more."""
        if not (rate := self._experts.correction_rate):
            return
        for (block, pool), load in self._loads(self._batches[True][self._earlier :]).items():
            correction = self.model.network.blocks[block].mixture.correction
            for table in held(correction.state_dict()).values():
                values = table.numpy()
                values[POOLS.index(pool)] += rate * np.sign(load.mean() - load)
                table.set_value(values)

    def metrics(self, training: bool) -> dict[str, Any]:
        """A load is a multiple of an even share."""
        batches, self._batches[training] = self._batches[training], []
        counts, totals = self._since_log(batches, self.state if training else {})
        if training:
            self.state = {}
        if not (loads := {at: load / load.mean() for at, load in counts.items()}):
            return {}
        losses = {name: totals[name] / totals["tokens"] for name in self._experts.factors()}
        metrics: dict[str, Any] = losses | {
            "expert_load_max": float(max(load.max() for load in loads.values())),
            "expert_load_min": float(min(load.min() for load in loads.values())),
        }
        each = {f"{block}.{pool}": load.round(3).tolist() for (block, pool), load in loads.items()}
        return metrics if training else metrics | {"expert_loads": each}

    def saved_state(self) -> Any:
        """What the next line of the log covers so far."""
        loads, totals = self._since_log(self._batches[True], self.state)
        return {
            "loads": [[*at, load.tolist()] for at, load in loads.items()],
            "totals": dict(totals),
        }

    def _since_log(self, batches: Batches, saved: dict[str, Any]) -> tuple[Loads, dict[str, float]]:
        loads, totals = self._loads(batches), self._losses(batches)
        totals.update(saved.get("totals", {}))  # A Counter adds.
        for block, pool, load in saved.get("loads", ()):
            loads[block, pool] = loads.get((block, pool), 0) + np.array(load)
        return loads, totals

    def _watch(self, batch: Examples, weight: float) -> None:
        factors = {name: weight * factor for name, factor in self._experts.factors().items()}
        self.model.network.router_stats = stats = RouterStats(factors)
        self._batches[bool(weight)].append((int(batch.lengths.sum()), stats))

    def _loads(self, batches: Batches) -> Loads:
        network: Any = self.model.config
        most = max(it.down.experts for it in network.experts)
        table = np.zeros((network.num_hidden_layers, len(POOLS), 2, most))  # Loads; which exist.
        for _, stats in batches:
            for (block, pool), load in stats.loads.items():
                table[block, POOLS.index(pool), :, : len(load)] += [load, np.ones(len(load))]
        return {
            (block, pool): load[exists > 0].astype(np.int64)
            for block, pools in enumerate(self._summed(table))
            for pool, (load, exists) in zip(POOLS, pools, strict=True)
            if exists.any()
        }

    def _losses(self, batches: Batches) -> Any:
        """Summed over the routers and the tokens, before their factors."""
        own = dict.fromkeys(["tokens", *self._experts.factors()], 0.0)
        for tokens, stats in batches:
            own["tokens"] += tokens if self.ranks.is_logging_rank else 0
            values = paddle.stack(list(stats.losses.values())).tolist() if stats.losses else []
            for (_, name), value in zip(stats.losses, values, strict=True):
                own[name] += tokens * value
        totals = self._summed(np.array(list(own.values()))).tolist()
        return Counter(dict(zip(own, totals, strict=True)))

    def _summed(self, own: np.ndarray) -> np.ndarray:
        """The TP and CP ranks of a stage know the same, so one of them counts."""
        return self.ranks.stacked(own if self.ranks.leads_stage else np.zeros_like(own)).sum(axis=0)
