"""Collectives within a group of ranks. Tensors are joined and cut along their first axis."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import Tensor

Pending = Callable[[], Tensor]  # It waits for a collective, and gives the result.


class Group:
    """Fleet's collectives. Those that `start` run beside the computation, on a stream of theirs."""

    def __init__(self, group: Any) -> None:
        self.fleet, self.rank, self.size = group, group.rank, group.nranks

    def start_all_reduce(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Pending:
        """In place."""
        return self._start(dist.stream.all_reduce, x, op=op)

    def start_all_gather(self, x: Tensor) -> Pending:
        whole = _rows_like(x, x.shape[0] * self.size)
        return self._start(dist.stream.all_gather, whole, x.contiguous())

    def start_reduce_scatter(self, x: Tensor) -> Pending:
        own = _rows_like(x, x.shape[0] // self.size)
        return self._start(dist.stream.reduce_scatter, own, x.contiguous())

    def all_reduce(self, x: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        return self.start_all_reduce(x, op)()

    def all_gather(self, x: Tensor) -> Tensor:
        return self.start_all_gather(x)()

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.start_reduce_scatter(x)()

    def all_to_all(self, x: Tensor, counts: np.ndarray) -> Tensor:
        """Rank i sends `counts[i, j]` rows to rank j. None of them may be 0."""
        sent, received = counts[self.rank].tolist(), counts[:, self.rank].tolist()
        result = _rows_like(x, sum(received))
        return self._start(dist.stream.alltoall_single, result, x.contiguous(), received, sent)()

    def broadcast(self, x: Tensor) -> Tensor:
        """In place, from its first rank."""
        return self._start(dist.stream.broadcast, x, self.fleet.ranks[0])()

    def own_part(self, x: Tensor) -> Tensor:
        """A copy, so that the rest can be freed."""
        rows = x.shape[0] // self.size
        return x[self.rank * rows : (self.rank + 1) * rows].clone()

    def _start(self, collective: Any, result: Tensor, *arguments: Any, **options: Any) -> Pending:
        task = collective(result, *arguments, **options, group=self.fleet, sync_op=False)

        def wait(inputs: Any = arguments) -> Tensor:  # They must outlive the transfer.
            task.wait()
            return result

        return wait


class GlooGroup(Group):
    """Gloo has neither reduce-scatter nor all-to-all, so each rank gets all and takes its part."""

    def start_reduce_scatter(self, x: Tensor) -> Pending:
        own = self.own_part(self.all_reduce(x.contiguous().clone()))
        return lambda: own

    def all_to_all(self, x: Tensor, counts: np.ndarray) -> Tensor:
        most = int(counts.sum(axis=1).max())
        starts = most * np.arange(self.size) + counts[:, : self.rank].sum(axis=1)
        spans = zip(starts.tolist(), counts[:, self.rank].tolist(), strict=True)
        every = self.all_gather(padded(x, most))
        return paddle.concat([every[start : start + count] for start, count in spans])


class Alone(Group):
    """A group of one rank, which needs no Fleet."""

    def __init__(self) -> None:
        self.fleet, self.rank, self.size = None, 0, 1

    def start_all_reduce(self, x: Tensor, op: Any = None) -> Pending:
        return lambda: x

    start_all_gather = start_reduce_scatter = start_all_reduce

    def all_to_all(self, x: Tensor, counts: np.ndarray) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x


def padded(x: Tensor, rows: int) -> Tensor:
    """With rows of zeros, up to that many."""
    missing = rows - x.shape[0]
    return paddle.concat([x, paddle.zeros([missing, *x.shape[1:]], x.dtype)]) if missing else x


def _rows_like(x: Tensor, rows: int) -> Tensor:
    return paddle.empty([rows, *x.shape[1:]], x.dtype)
