"""Mixture of experts (MoE). Tokens are sorted by expert, and each expert takes its run of them."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels import dense
from wenxin_appzoo.kernels.activations import swiglu
from wenxin_appzoo.kernels.dispatch import Dispatch, OneToken, uploaded
from wenxin_appzoo.kernels.ordering import in_sequence
from wenxin_appzoo.kernels.precision import autocast
from wenxin_appzoo.networks.layers.balance import Place, RouterStats, Routing
from wenxin_appzoo.networks.layers.basic import Layer
from wenxin_appzoo.networks.specs import ExpertsSpec

POOLS = ("text", "vision")


class Mlp(Layer):
    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.down(swiglu(self.gate_up(x)), residual)


class Moe(Layer):
    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        block: int,
        pools: np.ndarray | None,
        stats: RouterStats | None,
    ) -> Tensor:
        """`pools` says which each token goes to. With None, all go to the first."""
        return self.wrapped(self._mix)(x, residual, block, pools, stats)

    def _mix(
        self,
        x: Tensor,
        residual: Tensor | None,
        block: int,
        pools: np.ndarray | None,
        stats: RouterStats | None,
    ) -> Tensor:
        if self.shared is not None:
            residual, x = in_sequence(self.shared(x, residual), x)

        def run(row: int, tokens: Tensor, is_blank: bool = False) -> Tensor:
            correction = 0.0 if self.correction is None else self.correction.weight[row]
            pool = POOLS[row]
            return getattr(self, pool)(tokens, correction, stats, (block, pool), is_blank)

        routed = run(0, x) if pools is None else _by_pool(run, x, pools)
        return routed if residual is None else residual + routed


def _by_pool(run: Callable[..., Tensor], x: Tensor, pools: np.ndarray) -> Tensor:
    """A pool without tokens gets one whose result goes unused, so that every rank does the same
    work and every weight has a gradient.
    """
    *members, order = _pool_indices(pools.astype(np.uint8).tobytes(), paddle.get_device())
    results: list[Tensor] = []
    for row, own in enumerate(members):
        if results:
            results[-1], x = in_sequence(results[-1], x)
        results.append(run(row, paddle.gather(x, own), is_blank=row not in pools))
    return paddle.gather(paddle.concat(results), order)


@lru_cache(maxsize=2)  # All blocks but the last have the same tokens.
def _pool_indices(pools: bytes, device: str) -> list[Tensor]:
    """Each pool's tokens, and where each token's result then is."""
    members, order, start = [], np.empty(len(pools), np.int64), 0
    for row in range(len(POOLS)):
        own = np.flatnonzero(np.frombuffer(pools, np.uint8) == row)
        members.append(own if len(own) else np.array([0]))
        order[own] = start + np.arange(len(own))
        start += len(members[-1])
    return uploaded([*members, order])


class RoutedExperts(Layer):
    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__(spec)
        self.dispatcher: Any = Dispatch  # Expert parallelism puts another in its place.

    def forward(
        self,
        x: Tensor,
        correction: Tensor | float,
        stats: RouterStats | None,
        place: Place,
        is_blank: bool = False,
    ) -> Tensor:
        count, size = self.spec.down.experts, self.spec.gate_up.inputs * self.spec.gate_up.outputs
        with autocast("fp32"):  # In 16 bits, near ties would pick other experts.
            logits = dense.linear(x.astype("float32"), self.router.weight)
            scores = F.softmax(logits)

            def pick() -> Tensor:
                return paddle.topk(scores.detach() + correction, self.spec.active)[1]

            if not paddle.in_dynamic_mode():
                return self._run_all(x, self._normalized(scores * F.one_hot(pick(), count).sum(1)))
            dispatch: Any = stats and stats.first_passes.pop(place, None)
            if not dispatch:
                is_alone = x.shape[0] == 1 and not (stats or x.place.is_cpu_place())
                is_alone &= self.dispatcher is Dispatch
                dispatch = OneToken(pick()) if is_alone else self.dispatcher(pick(), count, size)
            weights = self._normalized(paddle.index_sample(scores, dispatch.chosen))
            if stats:
                if self.training and not paddle.is_grad_enabled():
                    stats.first_passes[place] = dispatch
                routing = Routing(self.router.weight, logits, scores, dispatch, is_blank)
                weights = stats.note(place, routing, weights)
        return self.wrapped(partial(self._run_chosen, dispatch))(x, weights)

    def _normalized(self, weights: Tensor) -> Tensor:
        if self.spec.norm_min is None:
            return weights
        return weights / weights.sum(axis=1, keepdim=True).clip(min=self.spec.norm_min)

    def _run_chosen(self, dispatch: Dispatch | OneToken, x: Tensor, weights: Tensor) -> Tensor:
        x, weights = dispatch.to_experts(x, weights)
        x = swiglu(self.gate_up(x, None, dispatch.groups))
        return dispatch.combine(self.down(x * weights.astype(x.dtype), None, dispatch.groups))

    def _run_all(self, x: Tensor, weights: Tensor) -> Tensor:
        """No shape in a static graph depends on values, so all experts run on all tokens."""
        return self.down(swiglu(self.gate_up(x)) * weights.T.unsqueeze(-1)).sum(axis=0)
