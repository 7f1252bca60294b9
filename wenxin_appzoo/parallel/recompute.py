"""Trading arithmetic for memory: a block's activations are computed again in the backward pass."""

from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet.utils import recompute


def recompute_network(network: nn.Layer) -> None:
    blocks, tower = list(network.blocks), getattr(network, "tower", None)
    if tower is not None and not all(parameter.stop_gradient for parameter in tower.parameters()):
        blocks += tower.blocks
    for block in blocks:
        block.forward = _recomputed(block, block.forward)


def _recomputed(block: nn.Layer, forward: Any) -> Any:
    def run(hidden: Tensor, *rest: Any) -> Tensor:
        if not block.training:
            return forward(hidden, *rest)
        if hidden.stop_gradient:
            # With frozen embeddings, Paddle would otherwise give this block no gradients at all.
            hidden = hidden.detach()
            hidden.stop_gradient = False
        return recompute(lambda x: forward(x, *rest), hidden)

    return run
