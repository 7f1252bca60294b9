"""A model as this rank holds it, under any layout. The trainer sees only this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import held, on_host, state_of
from wenxin_appzoo.checkpoints.pieces import Pieces
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.threads import give_way
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels.precision import widened, working_copies
from wenxin_appzoo.parallel.experts import called_once, spread_experts
from wenxin_appzoo.parallel.gradients import GradientSums
from wenxin_appzoo.parallel.layout import layer_sizes, split_params
from wenxin_appzoo.parallel.micro_batch import MicroBatch
from wenxin_appzoo.parallel.partition import cut_points
from wenxin_appzoo.parallel.pipeline import Pipeline, keep_stage, require_stages
from wenxin_appzoo.parallel.ranks import Ranks
from wenxin_appzoo.parallel.sharding import Gathering
from wenxin_appzoo.parallel.shards import Shard, start_gather, weight_buckets
from wenxin_appzoo.parallel.tensor import add_collectives, cut_parameters
from wenxin_appzoo.parallel.tokens import split_tokens
from wenxin_appzoo.quantization.layers import quantize_layers

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model

_BATCHES_A_RANK = 4  # In a round of evaluation: enough to keep a pipeline full.


class ParallelModel:
    """Takes a model that has no memory yet, and fills this rank's part of it.

    Ranks need no first broadcast: they read the same weights and share a seed.
    """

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
        self.offloads = layout.offload_optimizer and paddle.get_device() != "cpu"
        self._shards: dict[int, Shard] = {}  # By the parameter's `id`.
        self._gathering = self._fill() if filled else None
        self.train_only({})
        self._pipeline = Pipeline(model, cuts, ranks.stage) if layout.pp_size > 1 else None

    @property
    def rounds_weights(self) -> bool:
        """Whether trained weights are held in 16 bits, so that an export must read a checkpoint."""
        return any(state_of(shard.parameter).trained_in for shard in self._shards.values())

    def train_only(self, named: Mapping[str, Tensor]) -> dict[str, Shard]:
        """From now on, the replicas sum the gradients of these. Returns this rank's shards."""
        shards = {name: self._shard_of(parameter) for name, parameter in named.items()}
        self.gradients = GradientSums(self._model, shards, self.params, self.ranks)
        apart = (it for it in shards.values() if it.ways > 1 or it.master is not None)
        self._shared = weight_buckets(it for it in apart if not it.is_transient)
        return shards

    def run(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Forward, and backward too unless gradients are off. Every replica must run as many."""
        learns = paddle.is_grad_enabled()

        def begin(micro_batch: MicroBatch) -> None:
            micro_batch.begin()
            if learns:
                self.gradients.begin(is_last=micro_batch is micro_batches[-1])

        begun = [replace(it, begin=partial(begin, it)) for it in micro_batches]
        # A copy of every weight is what ZeRO-3 and `model.dtype=fp32` are chosen to avoid.
        is_lean = self.ranks.layout.sharding_stage == 3 or self._model.weights_dtype == "fp32"
        with self.gradients.watching(), nullcontext() if is_lean else working_copies():
            if self._pipeline:
                with self._model.autocast():
                    self._pipeline.run(begun)
                self.gradients.end()  # Only now has Fleet added a tied embedding's two.
            else:
                for micro_batch in begun:
                    self._run_one(micro_batch)
        if self._gathering:
            self._gathering.release()

    def share_weights(self) -> None:
        """After a step, each replica gets the slices that the others have changed."""
        if self._gathering:
            self._gathering.release()
        for bucket in self._shared:
            start_gather(bucket)()

    def release_masters(self) -> None:
        for shard in self._shards.values():
            if shard.master is not None:
                shard.master._clear_data()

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

    def owns(self, parameter: Tensor, alone: bool = False) -> bool:
        """Of the ranks that have the same values, one counts and saves them.

        `alone` says that no other replica has them.
        """
        ranks, state = self.ranks, state_of(parameter)
        in_copy = (ranks.tp_rank == 0 or state.part is not None) and not state.is_copy
        return in_copy and (alone or ranks.replicas_of(parameter).rank == 0)

    def weights(self, state: dict[str, Tensor]) -> Pieces:
        """What this rank saves of `state`."""
        pieces: Pieces = {}
        for name, tensor in held(state).items():
            if (shard := self._shard_of(tensor)).master is None:
                if self.owns(tensor):
                    pieces[name] = partial(on_host, tensor), state_of(tensor).part
            elif shard.length and self.owns(tensor, alone=True):
                pieces[name] = shard.piece(shard.master)
        return pieces

    def _shard_of(self, parameter: Tensor) -> Shard:
        if id(parameter) not in self._shards:
            self._shards[id(parameter)] = Shard(parameter, self.ranks)
        return self._shards[id(parameter)]

    def _fill(self) -> Gathering | None:
        transient, is_stage_3 = {}, self.ranks.layout.sharding_stage == 3
        for name, tensor in held(self._model.state_dict()).items():
            if id(tensor) not in self._shards:  # A user's Model may have one under two names.
                shard, spec = self._shard_of(tensor), self.params.get(name)
                if is_stage_3 and shard.ways > 1 and spec and spec.shardable:
                    transient[name] = shard
                shard.fill(name in transient, self.offloads)
        return Gathering(self._model, transient) if transient else None

    def _run_one(self, micro_batch: MicroBatch) -> None:
        micro_batch.begin()
        if self._gathering:
            self._gathering.gather()
        groups = self.ranks.groups
        shares_experts = groups.tokens.size % groups.experts.size  # With another replica.
        guard = called_once(self._model.network) if shares_experts else nullcontext()
        with self._model.autocast(), guard:
            loss = micro_batch.finish(widened(self._model.run(micro_batch.rows)))
        if paddle.is_grad_enabled():
            loss.backward()
            if self._gathering:
                self._gathering.release(blocks_only=True)
            self.gradients.end()
