"""A replica's slice of a parameter, and the buckets in which slices travel."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import fill, on_host, state_of
from wenxin_appzoo.checkpoints.pieces import Part, Piece
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels.flat import flat
from wenxin_appzoo.kernels.gradient_sums import keep_main_grad
from wenxin_appzoo.parallel.collectives import padded
from wenxin_appzoo.parallel.ranks import Ranks

BUCKET = 1 << 25  # Values. A larger tensor travels alone, and so is not copied.


class Shard:
    """Under ZeRO, this rank's run of a parameter's values, flat. Without it, all of them.

    Each replica has `count`, of which the last may be padding. `master` holds them where the
    parameter does not: if that is rounded, or has memory only while it is in use.
    """

    def __init__(self, parameter: Tensor, ranks: Ranks) -> None:
        self.parameter, self.replicas = parameter, ranks.replicas_of(parameter)
        self.size = math.prod(parameter.shape)
        self.ways = self.replicas.size if ranks.layout.sharding_stage else 1
        self.count = -(-self.size // self.ways)
        self.start = min(self.size, self.count * (self.replicas.rank % self.ways))
        self.length = min(self.count, self.size - self.start)
        self.master: Tensor | None = None
        self.gradient: Tensor | None = None  # Summed over the replicas, for the optimizer.
        self.is_transient = self._is_offloaded = False

    def fill(self, transient: bool, offload: bool) -> None:
        """Only this one tensor is ever whole and in fp32 on the device."""
        parameter, state = self.parameter, state_of(self.parameter)
        fill(parameter)
        if state.fp32_master:
            self.master = self._cut(parameter).clone()
            keep_main_grad(parameter)
        if state.trained_in:
            flat(parameter).astype(state.trained_in)._share_buffer_to(parameter)
        if transient:
            self.master = self._cut(parameter).clone() if self.master is None else self.master
            parameter._clear_data()
        self.is_transient = transient
        if offload and (state.fp32_master or state.is_master) and parameter._is_initialized():
            self._is_offloaded = True  # No forward pass reads it, as it would a transient one's.
        self._put_away()

    @contextmanager
    def values(self) -> Iterator[Tensor]:
        """On the device, to be changed in place."""
        start = self.start if self.master is None else 0
        with visiting([self._holder] if self._is_offloaded else []):
            yield flat(self._holder, start, start + self.length)

    def to_send(self) -> Tensor:
        """`count` values, in the type of the parameter."""
        values = self._holder._copy_to(_device(), True) if self._is_offloaded else self._holder
        own = self._cut(values) if self.master is None else values
        return own.astype(self.parameter.dtype)

    def receive(self, whole: Tensor) -> None:
        whole._share_buffer_to(self.parameter)
        if self.master is None:
            self._put_away()

    @property
    def has_new_gradient(self) -> bool:
        parameter = self.parameter
        return parameter.grad is not None or getattr(parameter, "main_grad", None) is not None

    def take_gradient(self) -> Tensor | None:
        """What this rank's backward passes have left, of the whole parameter."""
        parameter = self.parameter
        if (gradient := getattr(parameter, "main_grad", None)) is not None:
            parameter.main_grad = None
            return flat(gradient)
        if (gradient := parameter.grad) is None:
            return None
        if gradient.is_selected_rows():
            raise UserError(
                "AdamW takes no sparse gradient. Remove sparse=True from the embedding."
            )
        gradient = flat(gradient)
        parameter.clear_gradient(False)
        return gradient

    @property
    def gradient_type(self) -> paddle.dtype:
        return self._holder.dtype

    @property
    def part(self) -> Part | None:
        """Where its values are in the tensor that a checkpoint names."""
        part, span = state_of(self.parameter).part, (self.start, self.start + self.length)
        if self.ways == 1:
            return part
        return replace(part, span=span) if part else Part(list(self.parameter.shape), None, [span])

    def piece(self, own: Tensor) -> Piece:
        """Of `master`, or of a moment."""
        shape = self.parameter.shape if self.ways == 1 else [self.length]

        def read() -> np.ndarray:
            return on_host(own)[: self.length].reshape(shape)

        return read, self.part

    @property
    def _holder(self) -> Tensor:
        return self.parameter if self.master is None else self.master

    def _cut(self, whole: Tensor) -> Tensor:
        if not self.length:
            return paddle.zeros([self.count], whole.dtype)
        return padded(flat(whole, self.start, self.start + self.length), self.count)

    def _put_away(self) -> None:
        if self._is_offloaded:
            move_to_host(self._holder)


Bucket = list[Shard]


def bucketed(
    shards: Iterable[Shard], kind: Callable[[Shard], Hashable], limit: int = BUCKET
) -> list[Bucket]:
    """Each bucket has neighbors of one `kind`. They are in the order in which they become full."""
    filling: dict[Hashable, tuple[Bucket, int]] = {}
    buckets: dict[int, Bucket] = {}
    for shard in shards:
        bucket, size = filling.get(key := kind(shard), ([], 0))
        if size + shard.size > limit:
            bucket, size = [], 0
        bucket.append(shard)
        filling[key] = bucket, size + shard.size
        buckets[id(bucket)] = buckets.pop(id(bucket), bucket)
    return list(buckets.values())


def weight_buckets(shards: Iterable[Shard]) -> list[Bucket]:
    """A tensor that no other rank has goes nowhere, and is not packed."""
    return bucketed(shards, lambda it: (it.replicas, it.parameter.dtype) if it.ways > 1 else it)


def start_gather(bucket: Bucket) -> Callable[[], None]:
    """Returns what waits, and gives each parameter all replicas' slices."""
    group = bucket[0].replicas
    pending = group.start_all_gather(joined([shard.to_send() for shard in bucket]))

    def finish() -> None:
        parts = [pending()]
        if len(bucket) > 1:
            parts = parts[0].reshape([group.size, -1]).split([it.count for it in bucket], axis=1)
        for shard, whole in zip(bucket, parts, strict=True):
            shard.receive(whole.contiguous())

    return finish


def joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else paddle.concat(list(tensors), axis=-1)


@contextmanager
def visiting(offloaded: Sequence[Tensor]) -> Iterator[None]:
    """Within it, they are on the device."""
    for tensor in offloaded:
        tensor._copy_to(_device(), True)._share_buffer_to(tensor)
    yield
    for tensor in offloaded:
        move_to_host(tensor)


def move_to_host(tensor: Tensor) -> None:
    is_cuda = paddle.get_device().startswith("gpu")
    place = paddle.CUDAPinnedPlace() if is_cuda else paddle.CPUPlace()
    tensor._copy_to(place, True)._share_buffer_to(tensor)


def _device() -> paddle.base.core.Place:
    return paddle.framework._current_expected_place()
