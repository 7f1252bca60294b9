"""Gradient checkpointing: a block's activations are computed again in the backward pass."""

from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from typing import Any

from paddle import Tensor, nn
from paddle.distributed.fleet import utils


def recompute(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Fleet's restores its own autocast. A CPU's precision is in the context."""
    context = copy_context()
    return utils.recompute(lambda *again: context.run(function, *again), *inputs)


def recompute_blocks(model: Any) -> None:
    layers = dict(model.named_sublayers())
    for step in model.config.steps:
        if step.kind.endswith("block") and not model.config.is_frozen(path := step.layers[0]):
            layers[path].forward = _recomputed(layers[path], layers[path].forward)


def _recomputed(block: nn.Layer, forward: Any) -> Any:
    @wraps(forward)
    def run(hidden: Tensor, *rest: Any) -> Tensor:
        if not block.training:
            return forward(hidden, *rest)
        if hidden.stop_gradient:
            # With frozen embeddings, Paddle would otherwise give this block no gradients at all.
            hidden = hidden.detach()
            hidden.stop_gradient = False
        return recompute(lambda x: forward(x, *rest), hidden)

    return run
