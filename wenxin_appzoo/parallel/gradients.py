"""Summing gradients over the replicas, in buckets, while the backward pass goes on.

Within a block, the order of that pass may depend on a rank's data, and other groups' collectives
are part of it. So buckets start in one order, and only between blocks.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate, takewhile
from typing import Any

import paddle
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.param_state import state_of
from wenxin_appzoo.kernels.flat import flat
from wenxin_appzoo.kernels.ordering import passed_on
from wenxin_appzoo.networks.base import Step
from wenxin_appzoo.networks.params import ParamSpec
from wenxin_appzoo.parallel.collectives import Pending, padded
from wenxin_appzoo.parallel.ranks import Ranks
from wenxin_appzoo.parallel.shards import BUCKET, Bucket, Shard, bucketed, joined

_END = -1  # In place of a block's number: the end of the backward pass.


def blocks_of(model: Any) -> list[Step]:
    return [step for step in model.config.steps if step.kind.endswith("block")]


class GradientSums:
    """By all-reduce, or under ZeRO by reduce-scatter, which leaves each replica its slice."""

    def __init__(
        self, model: Any, shards: Mapping[str, Shard], params: Mapping[str, ParamSpec], ranks: Ranks
    ) -> None:
        self._shards, self._params, self._ranks = shards, params, ranks
        layers = dict(model.named_sublayers())
        paths = enumerate(step.layers[0] for step in blocks_of(model))
        # A user's Model may have dropped some, or put one in two places.
        self._blocks = {number: layers[path] for number, path in paths if path in layers}
        due = {shards[name]: block for name, block in _due_after(model, shards, params).items()}
        shared = [shard for shard in due if shard.replicas.size > 1]
        limit = min(BUCKET, sum(it.size for it in shared) // 4)  # So a small model overlaps too.
        self._buckets = bucketed(shared, lambda it: (it.replicas, it.gradient_type), limit)
        self._needs = [{due[shard] for shard in bucket} for bucket in self._buckets]
        self._totals: dict[int, Tensor] = {}
        self._flying: deque[tuple[int, Pending]] = deque()
        self._reached: set[Shard] = set()
        self._is_summing, self._started = False, 0
        self._awaited: Counter[int] = Counter()  # A Model may call its network more than once.
        self._done: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Only for so long, since a block that has hooks takes no fast path when it generates."""
        with ExitStack() as undo:
            for number, block in self._blocks.items() if self._buckets else ():
                undo.callback(block.register_forward_pre_hook(partial(self._mark, number)).remove)
            yield

    def begin(self, is_last: bool) -> None:
        """Before a micro-batch's forward pass. From stage 2 on, no whole gradient outlives it."""
        self._is_summing = is_last or self._ranks.layout.sharding_stage > 1

    def end(self) -> None:
        """After its backward pass."""
        if self._is_summing:
            self._start_while(lambda _: True)
            self._land()
        self._is_summing, self._started, self._awaited, self._done = False, 0, Counter(), set()

    def hand_out(self) -> list[str]:
        """Gives each shard its `gradient`. Returns the names of those that no loss has reached."""
        # A loss of the user's may have read a block's weight outside the block.
        is_late = any(it.has_new_gradient for bucket in self._buckets for it in bucket)
        if self._ranks.any(is_late):
            self.begin(is_last=True)
            self.end()
        for number, bucket in enumerate(self._buckets):
            if number in self._totals:
                _share_out(self._totals.pop(number), bucket, [it.count for it in bucket])
        for shard in self._shards.values():
            if shard.replicas.size == 1:
                shard.gradient = self._take(shard)
        if self._ranks.groups.tensor.size > 1:
            self._agree()
        reached, self._reached = self._reached, set()
        return [name for name, shard in self._shards.items() if shard not in reached]

    def _mark(self, number: int, _: nn.Layer, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not (self._is_summing and (passed := passed_on(inputs))):
            return None
        self._awaited[number] += 1
        if self._awaited[number] > 1 and self._ranks.layout.sharding_stage == 3:
            # One call's backward pass would gather while the other's sums, in no fixed order.
            self._needs = [{_END} for _ in self._buckets]
        inputs[0].register_hook(lambda _: self._after_block(number))
        return passed

    def _after_block(self, number: int) -> None:
        self._awaited[number] -= 1
        if not self._awaited[number]:
            self._done.add(number)
            self._start_while(self._done.issuperset)

    @paddle.no_grad()
    def _start_while(self, is_met: Callable[[set[int]], bool]) -> None:
        due = list(takewhile(is_met, self._needs[self._started :]))
        if due:  # The device waits only for those that have had a block's time to arrive.
            self._land()
        for bucket in self._buckets[self._started :][: len(due)]:
            group, ways = bucket[0].replicas, bucket[0].ways
            start = group.start_reduce_scatter if ways > 1 else group.start_all_reduce
            rows = (padded(self._take(it), ways * it.count).reshape([ways, -1]) for it in bucket)
            self._flying.append((self._started, start(flat(joined(list(rows))))))
            self._started += 1

    def _land(self) -> None:
        while self._flying:
            number, pending = self._flying.popleft()
            earlier = self._totals.get(number)
            self._totals[number] = pending() if earlier is None else earlier.add_(pending())

    def _take(self, shard: Shard) -> Tensor:
        if (gradient := shard.take_gradient()) is None:
            return paddle.zeros([shard.size], shard.gradient_type)
        self._reached.add(shard)
        return gradient

    def _agree(self) -> None:
        """On the tensors that TP does not split. A GPU's sums may differ, and its copies drift."""
        group, is_partial = self._ranks.groups.tensor, {}
        for name, shard in self._shards.items():
            has_part = name in self._params and self._params[name].partial_grad
            if shard.gradient is not None and (has_part or state_of(shard.parameter).part is None):
                is_partial[shard] = has_part
        for bucket in bucketed(is_partial, lambda it: (is_partial[it], it.gradient_type)):
            agree = group.all_reduce if is_partial[bucket[0]] else group.broadcast
            total = agree(joined([it.gradient for it in bucket]))
            _share_out(total, bucket, [it.length for it in bucket])


def _due_after(
    model: Any, shards: Mapping[str, Shard], params: Mapping[str, ParamSpec]
) -> dict[str, int]:
    """For each parameter, the block after whose backward pass it is summed; in that order.

    Paddle goes breadth first. So when it leaves a block, the gradients of the block's matrices are
    there, but one at the end of a long branch, such as a router's, may not be.
    """
    blocks, steps = blocks_of(model), model.config.steps
    matrices = {name for name in shards if name in params and params[name].shardable}
    due = dict.fromkeys(shards, _END)
    for number, step in enumerate(blocks):
        for name in step.among(shards):
            due[name] = number if name in matrices else number - 1
    for step in (step for step in steps if step.kind == "head"):
        for name in step.among(shards).keys() - steps[0].among(shards).keys():
            due[name] = len(blocks) - 1
    return dict(sorted(due.items(), key=lambda pair: -pair[1]))


def _share_out(total: Tensor, bucket: Bucket, counts: Sequence[int]) -> None:
    for shard, start in zip(bucket, accumulate(counts, initial=0), strict=False):
        shard.gradient = flat(total, start, start + shard.length) if shard.length else None
