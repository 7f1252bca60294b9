"""Gradient caching (Gao et al., 2021), for a loss that compares all the rows of an update.

The micro-batches first run without gradients. The whole loss is then differentiated as far as
their outputs, and each runs again, under the same dropout, to take its share back to the weights.
So the gradient is that of one large batch, in the memory of a micro-batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.parallel.micro_batch import MicroBatch
from wenxin_appzoo.parallel.model import ParallelModel
from wenxin_appzoo.parallel.ranks import Ranks


def run_with_gradient_cache(
    parallel: ParallelModel,
    micro_batches: Sequence[MicroBatch],
    numbers: Sequence[int | None],
    whole_loss: Callable[[Tensor], Tensor],
) -> None:
    """`numbers` place this rank's micro-batches in the update; None only keeps it in step.

    `whole_loss` gets the outputs of all ranks, in that order.
    """
    ranks = parallel.ranks
    own: dict[int, np.ndarray] = {}
    gradients: dict[int, Tensor] = {}

    def note(number: int | None, outputs: Tensor) -> None:
        if number is not None and ranks.is_logging_rank:
            own[number] = outputs.detach().numpy()

    def differentiate(row_shape: Sequence[int]) -> None:
        parts = _of_all_ranks(own, len(micro_batches), row_shape, ranks)
        outputs = paddle.to_tensor(np.concatenate(list(parts.values())), stop_gradient=False)
        (gradient,) = paddle.grad(whole_loss(outputs), outputs)
        shares = gradient.split([len(part) for part in parts.values()])
        gradients.update(zip(parts, shares, strict=True))

    def back(number: int | None, outputs: Tensor) -> Tensor:
        if not gradients:  # The first waits here with its graph, and so runs only once.
            note(number, outputs)
            differentiate(outputs.shape[1:])
        return (outputs * (0 if number is None else gradients[number])).sum()

    def ending_in(finish: Callable[..., Tensor | None]) -> list[MicroBatch]:
        pairs = zip(micro_batches, numbers, strict=True)
        return [replace(it, finish=partial(finish, number)) for it, number in pairs]

    with paddle.no_grad():
        parallel.run(ending_in(note)[1:])
    parallel.run(ending_in(back))


def _of_all_ranks(
    own: dict[int, np.ndarray], most: int, row_shape: Sequence[int], ranks: Ranks
) -> dict[int, np.ndarray]:
    """In order. Each rank has at `most` so many, and sends them padded to one size."""
    if ranks.size == 1:
        return dict(sorted(own.items()))
    listed = [(number, len(part)) for number, part in own.items()]
    lists = ranks.stacked(listed + [(-1, 0)] * (most - len(own))).astype(int)
    missing = lists[..., 1].sum(axis=1).max() - sum(map(len, own.values()))
    rows = np.concatenate([*own.values(), np.zeros((missing, *row_shape), np.float32)])
    every = ranks.groups.world.all_gather(paddle.to_tensor(rows[None])).numpy()
    parts = {
        number: part
        for (numbers, counts), values in zip(lists.swapaxes(1, 2).tolist(), every, strict=True)
        for number, part in zip(numbers, np.split(values, np.cumsum(counts)), strict=False)
    }
    return {number: parts[number] for number in sorted(parts) if number >= 0}
