"""The load balancing losses of MoE, which keep a router from favoring a few experts.

They arise inside the blocks, on any stage of a pipeline, so their gradient is added where they
arise and not through the Model's loss. Each is a mean over the tokens of one micro-batch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels.dispatch import Dispatch, Picks
from wenxin_appzoo.kernels.native import Backward, differentiable


class Routing(NamedTuple):
    router: Tensor  # `[hidden, experts]`
    logits: Tensor
    scores: Tensor
    picks: Picks
    is_blank: bool = False  # Its one token is there only to keep the ranks in step.


def _balance(routing: Routing) -> Tensor:
    """It equals the number of active experts when all are used alike."""
    return routing.scores.shape[1] * (routing.picks.shares * routing.scores.mean(axis=0)).sum()


def _z(routing: Routing) -> Tensor:
    return paddle.logsumexp(routing.logits, axis=1).square().mean()


def _orthogonal(routing: Routing) -> Tensor:
    directions = F.normalize(routing.router, axis=0)
    overlaps = paddle.matmul(directions, directions, transpose_x=True)
    return (overlaps - paddle.eye(overlaps.shape[0])).square().mean()


LOSSES: dict[str, Callable[[Routing], Tensor]] = {
    "balance_loss": _balance,
    "z_loss": _z,
    "orthogonal_loss": _orthogonal,
}

Place = tuple[int, str]  # A block's number, and a pool of its experts.


@dataclass
class RouterStats:
    """What the routers did with one micro-batch. A recomputed block only says the same again."""

    factors: Mapping[str, float]  # For the gradient of each loss that is wanted.
    loads: dict[Place, np.ndarray] = field(default_factory=dict)
    losses: dict[tuple[Place, str], Tensor] = field(default_factory=dict)
    # Of blocks that await their recomputation, which then need not wait for the host.
    first_passes: dict[Place, Dispatch] = field(default_factory=dict)

    def note(self, place: Place, routing: Routing, carrier: Tensor) -> Tensor:
        """`carrier` again. A gradient that reaches it also sets off those of the losses."""
        if routing.is_blank:
            return carrier
        self.loads[place] = routing.picks.loads
        losses = {name: LOSSES[name](routing) for name in self.factors}
        self.losses |= {(place, name): loss.detach() for name, loss in losses.items()}
        weighted = [loss * self.factors[name] for name, loss in losses.items()]
        return _carrying(carrier, paddle.add_n(weighted)) if weighted else carrier


@differentiable
def _carrying(carrier: Tensor, loss: Tensor) -> tuple[Tensor, Backward]:
    return carrier.clone(), lambda gradient: (gradient, paddle.ones_like(loss))
