"""AdamW with clipping and layer-wise decay, whose state is keyed by layer path."""

import math
import zlib
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import held
from wenxin_appzoo.checkpoints.pieces import Pieces, open_saved
from wenxin_appzoo.checkpoints.weights import trainable_state
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.kernels.adamw import AdamW, squared_norm
from wenxin_appzoo.kernels.precision import HALF_TYPES
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.parallel.model import ParallelModel
from wenxin_appzoo.parallel.shards import Shard, move_to_host, visiting
from wenxin_appzoo.training.schedule import layer_decay

_MOMENTS, _POWERS = ("moment1", "moment2"), ("beta1_pow", "beta2_pow")


class Optimizer:
    """It steps this rank's shard of each parameter, and has the moments of that alone."""

    def __init__(self, model: Model, parallel: ParallelModel) -> None:
        named, network = held(trainable_state(model)), model.config
        self._parallel, self._options = parallel, (options := model.options.optimization)
        depths = {name: it.from_top for it in network.steps[::-1] for name in it.among(named)}
        for name, parameter in named.items():
            share = layer_decay(options, depths.get(name, 0), network.num_hidden_layers)
            parameter.optimize_attr["learning_rate"] *= share
        self._shards = parallel.train_only(named)
        self._adamw = AdamW(options.beta1, options.beta2, options.epsilon)
        self._dtype = HALF_TYPES.get(options.moments_dtype, "float32")
        self._moments: dict[str, list[Tensor]] = {}
        self._steps = 0  # It seeds the rounding of what is held in bf16.
        if parallel.ranks.layout.offload_optimizer and not parallel.offloads:
            log.info("trainer.parallel.offload_optimizer has no effect on a CPU.")

    @paddle.no_grad()
    def step(self, rate: float, loss_scale: float = 1.0) -> float:
        """Apply and clear the gradients, and return their norm before clipping.

        If that is not finite, the weights and the optimizer's state stay as they were.
        """
        ranks, shards = self._parallel.ranks, self._shards.values()
        if unreached := self._parallel.gradients.hand_out():
            raise UserError(
                f"The loss does not depend on {', '.join(unreached[:4])}, which would never be "
                "trained. Use these tensors in the Model, or set their stop_gradient to True."
            )
        divisor = loss_scale * ranks.groups.data.size  # Replicas average.
        own = squared_norm([it.gradient for it in shards if self._counts(it)])
        norm = math.sqrt(ranks.stacked(own).sum()) / divisor
        if math.isfinite(norm):
            scale = min(1.0, (self._options.max_grad_norm or math.inf) / (norm + 1e-6)) / divisor
            with self._adamw.step([it.gradient for it in shards if it.length], scale):
                for name, shard in self._shards.items():
                    if shard.length:
                        self._update(name, shard, rate)
            self._parallel.share_weights()
        for shard in shards:
            shard.gradient = None
        self._steps += 1
        return norm

    def state(self) -> Pieces:
        """What this rank saves."""
        pieces: Pieces = {}
        for name, shard in self._shards.items():
            for slot, key in enumerate(_MOMENTS if self._counts(shard) else ()):
                pieces[f"{name}.{key}"] = shard.piece(self._moments_of(name)[slot])
            for slot, key in enumerate(_POWERS if self._parallel.owns(shard.parameter) else ()):
                pieces[f"{name}.{key}"] = self._adamw.powers[[slot]].copy, None
        return pieces

    def release(self) -> None:
        """Free the moments and the master weights. No step can follow."""
        self._moments.clear()
        self._parallel.release_masters()

    def load_state(self, file: Path, steps: int) -> None:
        parts = {f"{name}.{key}": it.part for name, it in self._shards.items() for key in _MOMENTS}
        self._steps, state = steps, open_saved(file, parts)
        for key in (f"{name}.{slot}" for name in self._shards for slot in (*_MOMENTS, *_POWERS)):
            if key not in state:
                raise UserError(f"The checkpoint has no optimizer state for {key}.")
        for name in list(self._shards)[:1]:  # All have made the same steps.
            self._adamw.powers = np.concatenate([state[f"{name}.{key}"] for key in _POWERS])
        for name, shard in self._shards.items():
            if shard.length:
                self._moments[name] = [self._read(state[f"{name}.{it}"]) for it in _MOMENTS]

    def _update(self, name: str, shard: Shard, rate: float) -> None:
        parameter, specs, moments = shard.parameter, self._parallel.params, self._moments_of(name)
        decays = parameter.ndim > 1 and not (name in specs and specs[name].no_decay)
        with shard.values() as weights, visiting(moments if self._parallel.offloads else []):
            self._adamw.update(
                shard.gradient,
                [weights, *moments],
                rate * parameter.optimize_attr["learning_rate"],
                self._options.weight_decay * decays,
                seed=[self._steps, zlib.crc32(name.encode())],
            )
        shard.gradient = None

    def _counts(self, shard: Shard) -> bool:
        return shard.length > 0 and self._parallel.owns(shard.parameter, alone=shard.ways > 1)

    def _moments_of(self, name: str) -> list[Tensor]:
        if name not in self._moments:
            shape = [self._shards[name].length]
            self._moments[name] = [self._kept(paddle.zeros(shape, self._dtype)) for _ in _MOMENTS]
        return self._moments[name]

    def _read(self, own: np.ndarray) -> Tensor:
        return self._kept(paddle.to_tensor(own.reshape(-1)).astype(self._dtype))

    def _kept(self, moment: Tensor) -> Tensor:
        if self._parallel.offloads:
            move_to_host(moment)
        return moment
