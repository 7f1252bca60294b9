"""Token dispatch for MoE: tokens go to their experts' rows, and the results are summed again."""

from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels.grouped import Grouping
from wenxin_appzoo.kernels.native import Backward, differentiable

MOST_PADDING = 256  # Rows that are worth adding to save one launch.
_PRODUCTS_PER_LAUNCH = 2**31  # About what an A100 multiplies while Python starts a matmul.


class Picks:
    """`chosen` has each token's experts, as `[tokens, active]`. They come to the host, once."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self.chosen, self._on_host = chosen, chosen.numpy().ravel()
        self.loads = np.bincount(self._on_host, minlength=experts)

    @cached_property
    def shares(self) -> Tensor:
        """The fraction of the tokens that each expert got."""
        return paddle.to_tensor(self.loads / self.chosen.shape[0], "float32")


class Dispatch(Picks):
    """Sorts the tokens by expert. On an accelerator, rows of zeros even out the experts' loads."""

    def __init__(self, chosen: Tensor, experts: int, weights: int) -> None:
        """`weights` is the size of an expert's largest matrix."""
        super().__init__(chosen, experts)
        active, self._on_cpu = chosen.shape[1], chosen.place.is_cpu_place()
        sizes, tile = self.sizes(weights)
        order = np.argsort(self._on_host.astype(np.uint16), kind="stable")  # A radix sort.
        padding, rows = sizes - self.loads, np.empty_like(order)
        rows[order] = np.arange(len(order)) + (padding.cumsum() - padding).repeat(self.loads)
        places = np.full(sizes.sum(), len(order))  # Padding reads one past the end.
        places[rows] = np.arange(len(order))
        owners = np.arange(experts).repeat(sizes // tile)
        indices = [places, places // active, rows.reshape(-1, active).T.ravel(), owners]
        self._places, self._tokens, self._rows, owners = uploaded(indices)
        self.groups = Grouping(sizes, None if self._on_cpu else owners, tile)
        self._is_padded = bool(padding.any())

    def sizes(self, weights: int) -> tuple[np.ndarray, int]:
        """The rows that each expert gets, and a tile that divides them all."""
        launch = min(MOST_PADDING, _PRODUCTS_PER_LAUNCH // weights)
        return (self.loads, 1) if self._on_cpu else padded_sizes(self.loads, launch)

    def to_experts(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From a row for each token to the experts' rows, and a column of their weights."""
        is_plain = self._on_cpu and not self._is_padded
        rows = paddle.gather(x, self._tokens) if is_plain else _spread(x, self)
        return rows, self._gathered(weights.reshape([-1, 1]), self._places)

    def combine(self, results: Tensor) -> Tensor:
        """For each token, the sum of its rows."""
        return _combine(results, self)

    def _gathered(self, x: Tensor, index: Tensor) -> Tensor:
        padded = (
            paddle.concat([x, paddle.zeros([1, x.shape[1]], x.dtype)]) if self._is_padded else x
        )
        return paddle.gather(padded, index)

    def _copies(self, x: Tensor) -> Tensor:
        return self._gathered(x, self._tokens)

    def _sums(self, rows: Tensor) -> Tensor:
        by_pick = paddle.gather(rows, self._rows).reshape([self.chosen.shape[1], -1, rows.shape[1]])
        return paddle.add_n(by_pick.unbind())


class OneToken:
    """The `Dispatch` of a single token, whose shapes are known without asking the device."""

    def __init__(self, chosen: Tensor) -> None:
        self.chosen, self.groups = chosen, Grouping(None, chosen.flatten())

    def to_experts(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return x.tile([self.chosen.shape[1], 1]), weights.reshape([-1, 1])

    def combine(self, results: Tensor) -> Tensor:
        return paddle.add_n(results.unsqueeze(1).unbind())


def padded_sizes(loads: np.ndarray, launch: int) -> tuple[np.ndarray, int]:
    """The rows that each expert gets, and a tile that divides them all.

    Neighbors of one size share a launch, which costs as much as `launch` rows. These sizes cost the
    least. So however uneven the loads, the padding is below `launch + tile` rows an expert.
    An expert without tokens gets no rows, and its weights are not read.
    """
    used = np.flatnonzero(loads)
    tile = 1 << max(int(loads.sum() // len(used) // 4).bit_length() - 1, 0)
    steps, own = np.arange(len(used)), -(-loads[used] // tile) * tile
    # For the run from each used expert (a column) to each later one (a row).
    largest = np.maximum.accumulate(np.tril(np.broadcast_to(own[:, None], (len(own),) * 2)))
    costs = largest * (steps[:, None] - steps + 1.0) + launch
    costs[(used - steps)[:, None] != used - steps] = np.inf
    least, starts = np.zeros(len(used) + 1), []
    for last, row in enumerate(costs):
        totals = least[: last + 1] + row[: last + 1]
        starts.append(start := int(totals.argmin()))
        least[last + 1] = totals[start]
    sizes, stop = np.zeros_like(loads), len(used)
    while stop:
        start = starts[stop - 1]
        sizes[used[start:stop]], stop = largest[stop - 1, start], start
    return sizes, tile


def uploaded(indices: list[np.ndarray]) -> list[Tensor]:
    """In one copy."""
    whole = paddle.to_tensor(np.concatenate(indices, dtype=np.int32))
    return [whole[slice(*span)] for span in pairwise(accumulate(map(len, indices), initial=0))]


# Each is the other's gradient. That of `gather` would add in 16 bits, and in no fixed order.
@differentiable
def _spread(x: Tensor, dispatch: Dispatch) -> tuple[Tensor, Backward]:
    return dispatch._copies(x), lambda dy: (dispatch._sums(dy),)


@differentiable
def _combine(results: Tensor, dispatch: Dispatch) -> tuple[Tensor, Backward]:
    return dispatch._sums(results), lambda dy: (dispatch._copies(dy),)
