"""A model as this rank holds it, under any layout. The trainer sees only this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import fill_all, held, on_host, state_of
from wenxin_appzoo.checkpoints.pieces import Pieces
from wenxin_appzoo.checkpoints.weights import trainable_state
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.threads import give_way
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels.precision import widened, working_copies
from wenxin_appzoo.parallel.experts import spread_experts
from wenxin_appzoo.parallel.layout import layer_sizes, split_params
from wenxin_appzoo.parallel.micro_batch import MicroBatch
from wenxin_appzoo.parallel.partition import cut_points
from wenxin_appzoo.parallel.pipeline import Pipeline, keep_stage, require_stages
from wenxin_appzoo.parallel.ranks import Ranks
from wenxin_appzoo.parallel.sharding import STAGES, zero3_slice
from wenxin_appzoo.parallel.tensor import add_collectives, agree_on_gradients, cut_parameters
from wenxin_appzoo.parallel.tokens import split_tokens
from wenxin_appzoo.quantization.layers import quantize_layers

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model

_BATCHES_A_RANK = 4  # In a round of evaluation: enough to keep a pipeline full.


class ParallelModel:
    """Takes a model that has no memory yet, and fills this rank's part of it."""

    def __init__(
        self, model: "Model", ranks: Ranks, *, to_save: bool = False, filled: bool = True
    ) -> None:
        self.ranks, self._model, layout = ranks, model, ranks.layout
        self.params = split_params(model.config, model.options.lora, layout)
        cut_parameters(model, self.params, ranks.groups)
        if layout.tp_size > 1:
            add_collectives(model, self.params, ranks)
        if layout.ep_size > 1:
            spread_experts(model.network, ranks.groups.experts)
        if ranks.groups.tokens.size > 1:
            split_tokens(model.network, ranks.groups)
        if layout.pp_size > 1:
            require_stages(model)
            sizes = layer_sizes(model.config, model.options.lora)
            cuts = cut_points(layout.pp_partition_method, sizes, layout.pp_size)
            log.info(f"The pipeline's stages begin at layers {cuts[:-1]} of {cuts[-1]}.")
            keep_stage(model, cuts, ranks.stage)
        if model.options.quantization:
            quantize_layers(model, for_kernels=not to_save, lazily=not filled)
        self.data_parallel = STAGES[layout.sharding_stage](model, ranks)
        if filled:
            fill_all(model)
        self._pipeline = Pipeline(model, cuts, ranks.stage) if layout.pp_size > 1 else None

    def run(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Forward, and backward too unless gradients are off. Every replica must run as many."""
        # A copy of every weight is what ZeRO-3 and `model.dtype=fp32` are chosen to avoid.
        is_lean = self.ranks.layout.sharding_stage == 3 or self._model.weights_dtype == "fp32"
        with nullcontext() if is_lean else working_copies():
            if self._pipeline:
                with self._model.autocast():
                    return self._pipeline.run(micro_batches)
            for micro_batch in micro_batches:
                micro_batch.begin()
                with self._model.autocast():
                    outputs = self.data_parallel.forward(micro_batch.rows)
                    loss = micro_batch.finish(widened(outputs))
                del outputs
                if paddle.is_grad_enabled():
                    loss.backward()
                    self.data_parallel.after_backward()
        return None

    def step(self) -> None:
        if self.ranks.layout.tp_size > 1:
            agree_on_gradients(
                held(trainable_state(self._model)), self.params, self.ranks.groups.tensor
            )
        self.data_parallel.step()

    def eval_batches(
        self,
        data: Examples,
        batches: Sequence[np.ndarray],
        note: Callable[..., None],
        begin: Callable[[Examples], None] = lambda _: None,
    ) -> Iterator[int]:
        """Call `note(batch, rows, outputs)` once for each batch, on one rank, with no gradients.

        `begin(batch)` comes before it, on each rank of that replica. Between rounds, all ranks
        yield the number of batches in the last.
        """

        def finish(batch: Examples, rows: np.ndarray | None, outputs: Any) -> Tensor:
            if rows is not None and self.ranks.is_logging_rank:
                note(batch, rows, outputs)
            return paddle.zeros([1])

        at_once = 1 if self.ranks.size == 1 else _BATCHES_A_RANK * self.ranks.size
        for start in range(0, len(batches), at_once):
            round_, micro_batches = batches[start : start + at_once], []
            for _, rows in self.share(round_):
                batch = data.take(round_[0][:1] if rows is None else rows)
                begins = () if rows is None else (partial(begin, batch),)
                micro_batches.append(MicroBatch(batch, partial(finish, batch, rows), *begins))
            with paddle.no_grad():
                self.run(micro_batches)
            give_way()
            yield len(round_)

    def share(self, batches: Sequence[np.ndarray]) -> list[tuple[int, np.ndarray | None]]:
        """This replica's batches, numbered. All work in step, so one that runs short gets None."""
        dp_size = self.ranks.dp_size
        numbers = range(self.ranks.dp_rank, -(-len(batches) // dp_size) * dp_size, dp_size)
        return [(number, batches[number] if number < len(batches) else None) for number in numbers]

    def owns(self, parameter: Tensor, alone: bool) -> bool:
        """Of the ranks that have the same values, one counts and saves them.

        `alone` says that no other replica has them.
        """
        ranks, state = self.ranks, state_of(parameter)
        in_copy = (ranks.tp_rank == 0 or state.part is not None) and not state.is_copy
        return in_copy and (alone or ranks.replicas_of(parameter).rank == 0)

    def weights(self, state: dict[str, Tensor]) -> Pieces:
        """What this rank saves of `state`."""
        own = ((name, tensor, zero3_slice(tensor)) for name, tensor in held(state).items())
        return {
            name: (on_host(tensor if piece is None else piece), state_of(tensor).part)
            for name, tensor, piece in own
            if self.owns(tensor, alone=piece is not None)
        }
