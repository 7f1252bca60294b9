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

    def differentiate() -> None:
        parts = dict(sorted(part for each in ranks.gather(own) for part in each.items()))
        outputs = paddle.to_tensor(np.concatenate(list(parts.values())), stop_gradient=False)
        (gradient,) = paddle.grad(whole_loss(outputs), outputs)
        shares = gradient.split([len(part) for part in parts.values()])
        gradients.update(zip(parts, shares, strict=True))

    def back(number: int | None, outputs: Tensor) -> Tensor:
        if not gradients:  # The first waits here with its graph, and so runs only once.
            note(number, outputs)
            differentiate()
        return (outputs * (0 if number is None else gradients[number])).sum()

    def ending_in(finish: Callable[..., Tensor | None]) -> list[MicroBatch]:
        pairs = zip(micro_batches, numbers, strict=True)
        return [replace(it, finish=partial(finish, number)) for it, number in pairs]

    with paddle.no_grad():
        parallel.run(ending_in(note)[1:])
    parallel.run(ending_in(back))
