"""The log-probability of each target token, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.dense import matmul
from wenxin_appzoo.kernels.gradient_sums import Summed
from wenxin_appzoo.kernels.native import Backward, differentiable, requires_grad, runs_natively
from wenxin_appzoo.kernels.precision import lowered

LOGITS_AT_ONCE = 1 << 25
# Each chunk reads the whole head, and adds a whole gradient. A GPU would wait for its memory.
LOGITS_AT_ONCE_ON_DEVICE = 1 << 27

# From the fp32 logits of some rows, which it may overwrite, to their values and the gradient of
# the negated values. Of values with several columns, only the first has a gradient.
Objective = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def log_probs(hidden: Tensor, head: Tensor, targets: Tensor, tied: bool) -> Tensor:
    """`head` is `[hidden, vocabulary]`, or if `tied`, the embedding `[vocabulary, hidden]`."""
    return over_logits(hidden, head, tied, lambda logits, rows: score(logits, targets[rows]))


def over_logits(hidden: Tensor, head: Tensor, tied: bool, objective: Objective) -> Tensor:
    """Each token's values, from a chunk of logits at a time."""
    summed = Summed(head)
    return _over_logits(hidden, summed.argument, summed, tied, objective, paddle.is_grad_enabled())


def rows_at_once(head: Tensor, tied: bool) -> int:
    logits = LOGITS_AT_ONCE if head.place.is_cpu_place() else LOGITS_AT_ONCE_ON_DEVICE
    return max(1, logits // head.shape[0 if tied else 1])


def log_probs_reference(hidden: Tensor, head: Tensor, targets: Tensor, tied: bool) -> Tensor:
    logits = paddle.matmul(hidden, head, transpose_y=tied)
    return -F.cross_entropy(logits, targets, reduction="none").reshape([-1])


@differentiable
def _over_logits(
    hidden: Tensor, _: Tensor, summed: Summed, tied: bool, objective: Objective, learning: bool
) -> tuple[Tensor, Backward]:
    """A frozen head needs only each token's gradient, which the forward pass can find at once.
    A trainable head needs the incoming gradient first, so it computes the logits again.
    """
    head = summed.weight
    matrix, step, results, slopes = lowered(head), rows_at_once(head, tied), [], []
    states = lowered(hidden)
    chunks = [slice(start, start + step) for start in range(0, hidden.shape[0], step)]

    def scored(rows: slice) -> tuple[Tensor, Tensor]:
        logits = matmul(states[rows], matrix, transpose_b=tied).astype("float32")
        picked, errors = objective(logits, rows)
        return picked, errors.astype(states.dtype)

    for rows in chunks:
        picked, errors = scored(rows)
        results.append(picked)
        if learning and requires_grad(hidden) and not requires_grad(head):
            slopes.append(matmul(errors, matrix, transpose_b=not tied))
        del errors  # Before the next chunk is made.

    @paddle.no_grad()
    def backward(gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient if gradient.ndim == 1 else gradient[:, 0]

        def weighted(x: Tensor, rows: slice = slice(None)) -> Tensor:
            return x[rows].astype("float32") * -gradient[rows].unsqueeze(1)

        d_head: Any = paddle.zeros(head.shape, "float32") if requires_grad(head) else None
        for rows in chunks if requires_grad(head) else ():
            errors = scored(rows)[1]
            slopes.append(matmul(errors, matrix, transpose_b=not tied))
            a, b = (errors, weighted(states, rows).astype(states.dtype))[:: 1 if tied else -1]
            d_head.add_(matmul(a, b, transpose_a=True).astype("float32"))
            del errors, a, b
        d_head = None if d_head is None else summed.gradient(d_head)
        return weighted(paddle.concat(slopes)).astype(hidden.dtype), d_head

    return paddle.concat(results), backward


def score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """As `score_reference`, but it may overwrite the logits."""
    return (_score if runs_natively(logits) else score_reference)(logits, targets)


def score_reference(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, and the probabilities less 1 at each target."""
    probs, places = F.softmax(logits), targets.unsqueeze(1)
    # On a CPU, `log_softmax` takes time in the square of the vocabulary, and `logsumexp` is slow.
    picked = paddle.index_sample(logits, places) - logits.max(axis=1, keepdim=True)
    picked += probs.max(axis=1, keepdim=True).log()
    return picked.squeeze(1), probs.put_along_axis_(places, picked.exp() - 1, axis=1)


def _score(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    (rows, width), targets = logits.shape, targets.astype("int64")
    if targets.shape != [rows] or targets.min() < 0 or targets.max() >= width:
        raise ValueError(f"Expected {rows} targets from 0 to {width - 1}, not {targets}.")
    picked = native.empty(rows)
    native.library.score_targets(logits, targets, picked, rows, width)
    return picked, logits
