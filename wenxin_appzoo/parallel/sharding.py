"""How data-parallel replicas average their gradients and step, at each ZeRO stage.

Ranks need no first broadcast: they read the same weights and share a seed.
"""

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_optimizers.dygraph_optimizer import DygraphShardingOptimizer
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import (
    GroupShardedOptimizerStage2,
)
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2

from wenxin_appzoo.checkpoints.param_state import fill, fill_all, state_of
from wenxin_appzoo.checkpoints.pieces import Part
from wenxin_appzoo.parallel.ranks import Ranks


class DataParallel:
    """No sharding. Gradients are averaged once an update, after the backward pass.

    `paddle.DataParallel` would overlap the two, but it supports neither recompute nor any other
    PyLayer.
    """

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks

    def attach(self, optimizer: Any, parameters: list[Tensor]) -> None:
        self.optimizer, self.parameters = optimizer, parameters

    def forward(self, rows: Any) -> Any:
        return self.model.run(rows)

    def after_backward(self) -> None:
        pass

    def step(self) -> None:
        """The optimizer sees the averaged gradients of the tensors that this rank steps."""
        for parameter in self.parameters if self.ranks.size > 1 else ():
            total = self.ranks.replicas_of(parameter).all_reduce(parameter.grad)
            total.scale_(1 / self.ranks.groups.data.size)
        self.optimizer.step()
        self._clear()

    def steps_alone(self, parameter: Tensor) -> bool:
        """Whether no other replica makes the same step, if this one makes it."""
        return False

    def _clear(self) -> None:
        for parameter in self.parameters:
            parameter.clear_gradient(set_to_zero=False)


class Zero1(DataParallel):
    """ZeRO-1: each tensor is stepped by one replica, which alone has its moments."""

    def attach(self, optimizer: Any, parameters: list[Tensor]) -> None:
        super().attach(DygraphShardingOptimizer(optimizer, _groups()), parameters)

    def step(self) -> None:
        self.optimizer.reduce_gradients(self.parameters, _groups())
        self.optimizer.step()
        self._clear()

    def steps_alone(self, parameter: Tensor) -> bool:
        return True


class Zero2(Zero1):
    """ZeRO-2: a gradient goes to that replica as soon as it is made."""

    def attach(self, optimizer: Any, parameters: list[Tensor]) -> None:
        settings = _settings()
        self.optimizer = GroupShardedOptimizerStage2(
            parameters, optimizer, pretrain_sync_models=False, **settings
        )
        self._wrapped = GroupShardedStage2(_Run(self.model), self.optimizer, **settings)

    def forward(self, rows: Any) -> Any:
        return self._wrapped(rows) if paddle.is_grad_enabled() else self.model.run(rows)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.clear_grad()


class Zero3(DataParallel):
    """ZeRO-3: each replica has a slice of each matrix, and gathers it while it is in use."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self._wrapped = _Stage3(model)

    def after_backward(self) -> None:
        self._wrapped.release(self.model.parameters())

    def step(self) -> None:
        self._wrapped.step_with(self.optimizer)

    def steps_alone(self, parameter: Tensor) -> bool:
        return zero3_slice(parameter) is not None


STAGES = (DataParallel, Zero1, Zero2, Zero3)


def zero3_slice(parameter: Tensor) -> Tensor | None:
    """This rank's values, which Fleet keeps apart from the parameter."""
    return getattr(parameter, "fw_storage", None)


class _Stage3(group_sharded_stage3.GroupShardedStage3):
    """Fleet's, but it is filled a tensor at a time, and lets go of frozen weights too."""

    def __init__(self, model: Any) -> None:
        super().__init__(
            model,
            paddle.optimizer.SGD(parameters=model.parameters()),  # It only keeps Fleet's lists.
            segment_size=max(p._numel() for p in model.parameters() if p.ndim == 1),
            pretrain_sync_models=False,
            sync_comm=True,
            exclude_layer=list(map(id, _kept_whole(model))),
            **_settings(),
        )
        for layer in model.sublayers():
            if any(zero3_slice(p) is not None and p.stop_gradient for p in layer.parameters(False)):
                layer.register_forward_pre_hook(self._release_after_backward)

    def step_with(self, optimizer: Any) -> None:
        self._optim.update_slice()
        optimizer._parameter_list = optimizer._param_groups = self._optim._parameter_list
        optimizer.step()
        self._optim.clear_grad()

    def release(self, parameters: list[Tensor]) -> None:
        """Fleet does this when a gradient arrives, which for a frozen weight is never."""
        gathered = [p for p in parameters if p.stop_gradient and getattr(p, "status", "") == "all"]
        for parameter in gathered:
            parameter.use_count = 1
        group_sharded_stage3._release_param(
            gathered, self._param2buffer, self._rank, self._task_flow
        )

    def _release_after_backward(self, layer: nn.Layer, inputs: tuple[Tensor, ...]) -> None:
        if paddle.is_grad_enabled() and not inputs[0].stop_gradient:
            inputs[0].register_hook(lambda _: self.release(layer.parameters(False)))

    def _param_storage(self, param: Tensor, buffer_size: int) -> None:
        fill(param)
        ends = self._param2buffer[param.name][self._rank]
        flat = [[min(end, param._numel()) for end in ends]]
        state_of(param).part = Part(list(param.shape), None, flat)
        super()._param_storage(param, buffer_size)
        param.fw_storage = param.fw_storage.clone()  # Or it would keep the whole tensor alive.

    def _handle_unslice_params(self) -> None:
        fill_all(self._layer)
        super()._handle_unslice_params()


def _kept_whole(model: Any) -> list[nn.Layer]:
    """Heads, adapters, small layers, and those whose weights are used outside their `forward`."""
    sharded = {name.rpartition(".")[0] for name, it in model.config.params.items() if it.shardable}
    return [it for path, it in model.named_sublayers(include_self=True) if path not in sharded]


class _Run(nn.Layer):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: Any) -> Any:
        return self.model.run(rows)


def _settings() -> dict[str, Any]:
    device = paddle.get_device().partition(":")[0]
    return {"group": _groups().get_sharding_parallel_group(), "device": device}


def _groups() -> Any:
    return fleet.get_hybrid_communicate_group()
