"""Pipeline parallelism: a decoder's layers, cut into stages, under Fleet's 1F1B schedule."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.meta_parallel.pp_utils.p2p_communication import P2pHelper

from wenxin_appzoo.checkpoints.param_state import drop, state_of
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels.precision import widened
from wenxin_appzoo.parallel.layout import pipeline_layers
from wenxin_appzoo.parallel.micro_batch import MicroBatch


def require_stages(model: Any) -> None:
    """A Model with a `run` or layers of its own would silently lose them."""
    if model.compares_rows:
        raise UserError(
            f"trainer.parallel.pp_size: the loss of {model.options.type} compares all the rows of "
            "an update, which a pipeline cannot wait for. Use tp_size or sharding_stage."
        )
    overriding = [kind for kind in type(model).__mro__ if "run" in vars(kind)]
    if "inputs" not in vars(overriding[0]) or len(model.parameters()) > len(
        model.network.parameters()
    ):
        raise UserError(
            f"trainer.parallel.pp_size: the Model {model.options.type} has its own `run` or "
            "parameters, which a pipeline cannot cut. Override `outputs`, or use tp_size."
        )


def keep_stage(model: Any, cuts: Sequence[int], stage: int) -> None:
    """Drop the parameters of other stages. A tied embedding stays at both ends."""
    named = dict(model.network.named_parameters("network"))
    layers = [layer.among(named) for layer in pipeline_layers(model.config)]
    own = set().union(*layers[cuts[stage] : cuts[stage + 1]])
    for name in named.keys() - own:
        drop(named[name])
    for name in own & set().union(*layers[: cuts[stage]]):
        state_of(named[name]).is_copy = True


class Pipeline:
    """Every rank has the rows of every micro-batch, so only hidden states pass between stages."""

    def __init__(self, model: Any, cuts: Sequence[int], stage: int) -> None:
        self._model, self._start = model, cuts[stage]
        self._waiting: Iterator[MicroBatch] = iter(())
        steps = [*model.network.steps(), lambda hidden, _: self._finish(hidden)]
        layers: list[Any] = [partial(self._step, *numbered) for numbered in enumerate(steps)]
        named, (first, *_, last) = dict(model.named_parameters()), pipeline_layers(model.config)
        for table in first.among(last.among(named)).values():
            for end in () if table.stop_gradient else (0, -1):  # Fleet adds up its two gradients.
                layers[end] = meta_parallel.SharedLayerDesc(
                    "table", _Holder, lambda _, x, run=layers[end]: run(x), "weight", table
                )
        groups = fleet.get_hybrid_communicate_group()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No shared comm|Current global rank")
            network = meta_parallel.PipelineLayer(
                layers, topology=groups.topology(), loss_fn=self._loss, seg_method=list(cuts)
            )
        strategy = fleet.fleet._user_defined_strategy
        self._schedule = meta_parallel.PipelineParallel(network, groups, strategy)

    def run(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Forward, and backward too unless gradients are off."""
        self._waiting, self._schedule.accumulate_steps = iter(micro_batches), len(micro_batches)
        # No two micro-batches have one length. A new helper has no shapes left from the last run.
        self._schedule._p2p_helper = P2pHelper(use_cache=False, dynamic_shape=True)
        self._schedule._init_user_hooks()  # They count on a number of micro-batches.
        unused = [paddle.zeros([1]) for _ in micro_batches]
        if paddle.is_grad_enabled():
            self._schedule.forward_backward_pipeline([unused, unused])
        else:
            self._schedule.eval_batch([unused, unused], compute_loss=True)

    def _step(self, index: int, step: Callable[[Tensor, Any], Tensor], x: Tensor) -> Tensor:
        if index == self._start:  # Each stage sees the micro-batches in their order.
            self._current = next(self._waiting)
            self._current.begin()
            ids, *rest = self._model.inputs(self._current.rows)
            self._context = self._model.network.context(*rest)
            x = x if index else ids
        y = step(x, self._context)
        if y.stop_gradient and paddle.is_grad_enabled():  # Fleet always sends a gradient back.
            y.stop_gradient = False
            y = y.clone()
        return y

    def _finish(self, hidden: Tensor) -> Tensor:
        return self._current.finish(widened(self._model.outputs(hidden, self._current.rows)))

    def _loss(self, loss: Tensor, _: Tensor) -> Tensor:
        return loss.reshape([1]) * self._schedule.accumulate_steps  # Which Fleet divides by.


class _Holder(nn.Layer):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
