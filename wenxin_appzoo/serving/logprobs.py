"""Log-probabilities as the model gives them: before temperature, penalties and any grammar."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Scored(NamedTuple):
    token: int
    logprob: float | None
    top: tuple["Scored", ...] = ()  # The likeliest tokens at its place, the best first.


def score(logits: Tensor, tokens: Sequence[int], top: int) -> list[Scored]:
    """`logits` has a row for each token. Only these few numbers leave the device."""
    totals, places = logits.logsumexp(axis=1, keepdim=True), paddle.to_tensor(tokens)[:, None]
    if top:
        places = paddle.concat([places, logits.topk(min(top, logits.shape[1]))[1]], axis=1)
    values = (paddle.index_sample(logits, places) - totals).numpy()
    if np.isnan(values).any():
        raise FloatingPointError("its logits are not finite")
    rows = zip(places.tolist(), values.clip(_LEAST, 0).tolist(), strict=True)
    return [Scored(ids[0], own[0], tuple(map(Scored, ids[1:], own[1:]))) for ids, own in rows]
