"""A student's loss against a teacher's top-k probabilities, without ever holding all the logits."""

from typing import NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels.log_probs import over_logits, score

_MIN_PROB = 1e-30  # Where the top k are the whole vocabulary, nothing remains on either side.


class TopK(NamedTuple):
    ids: Tensor  # `[tokens, k]`
    probs: Tensor  # `[tokens, k + 1]`. The last is that of all other ids together.


def top_k(logits: Tensor, k: int, temperature: float) -> TopK:
    probs = F.softmax(logits.astype("float32") / temperature)
    top, ids = paddle.topk(probs, k)
    return TopK(ids, paddle.concat([top, _remainder(probs, ids)], axis=1))


def distillation_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    tied: bool,
    teacher: TopK,
    temperature: float,
    weight: float,
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and without a gradient its target's log-probability.

    The loss is (1 - weight) * cross-entropy + weight * temperature² * KL(teacher || student), where
    the KL is over k + 1 outcomes. Mixed here, the two terms share every product with the head.
    """

    def objective(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        own = TopK(teacher.ids[rows], teacher.probs[rows])
        return _objective(logits, targets[rows], own, temperature, weight)

    values = over_logits(hidden, head, tied, objective)
    return -values[:, 0], values[:, 1].detach()


def _objective(
    logits: Tensor, targets: Tensor, teacher: TopK, temperature: float, weight: float
) -> tuple[Tensor, Tensor]:
    (ids, taught), places = teacher, targets.unsqueeze(1)
    is_shared = temperature == 1  # Then one softmax serves both terms.
    soft = logits if is_shared else logits / temperature
    top, at_target = _take(soft, ids), _take(soft, places)
    first, probs = score(soft, ids[:, 0])  # What it leaves at that id is overwritten below.
    log_total = top[:, :1] - first.unsqueeze(1)
    top, rest = top - log_total, _remainder(probs, ids).clip(_MIN_PROB)
    log_ratios = taught.clip(_MIN_PROB).log() - paddle.concat([top, rest.log()], axis=1)
    divergence = (taught * log_ratios).sum(axis=1)

    # The KL's gradient is the student's probability less the teacher's. Outside the top k, that is
    # the teacher's remainder, shared out as the student's is.
    pull = weight * temperature
    push = pull + (1 - weight) * is_shared
    errors = probs.multiply_(push - pull * taught[:, -1:] / rest)
    _put(errors, ids, push * top.exp() - pull * taught[:, :-1])
    if is_shared:
        picked = (at_target - log_total).squeeze(1)
        _put(errors, places, _take(errors, places) - (1 - weight))
    else:
        picked, hard = score(logits, targets)
        errors.add_(hard.scale_(1 - weight))
    gain = (1 - weight) * picked - weight * temperature**2 * divergence
    return paddle.stack([gain, picked], axis=1), errors


def _remainder(probs: Tensor, ids: Tensor) -> Tensor:
    """It zeroes `probs` at `ids`. One less their sum would be mostly rounding error."""
    _put(probs, ids, paddle.zeros(ids.shape, probs.dtype))
    return probs.sum(axis=1, keepdim=True)


def _take(x: Tensor, ids: Tensor) -> Tensor:
    return paddle.take_along_axis(x, ids, axis=1, broadcast=False)


def _put(x: Tensor, ids: Tensor, values: Tensor) -> None:
    x.put_along_axis_(ids, values, axis=1)
