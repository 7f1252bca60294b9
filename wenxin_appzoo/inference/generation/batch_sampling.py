"""The next token of each reply in a batch, chosen where the logits are.

On an accelerator only the chosen tokens come to the host, and the logits of a reply that follows a
grammar. `Sampler.candidates` defines the distribution, and each Sampler supplies its own random
numbers, so a batch cannot change them.
"""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.sampling import Sampler

# The likeliest token's weight. Weights are integers, whose sums are the same in any order.
_FULL_WEIGHT = 2.0**40
_TINY = 1e-30  # It and its inverse are ordinary fp32 numbers.
_LARGEST_DRAW = 1 - 2.0**-22  # Times a total, it stays below that total in fp32.


def pick_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[int | Exception]:
    """For each row of fp32 `logits` a token, or why there is none."""
    if logits.place.is_cpu_place():
        return list(map(_pick_on_host, samplers, logits.numpy()))
    tokens = np.full(len(samplers), -1)
    if free := [row for row, sampler in enumerate(samplers) if not sampler.constraint]:
        own = logits if len(free) == len(samplers) else logits.gather(paddle.to_tensor(free))
        tokens[free] = choose([samplers[row] for row in free], own).tolist()
    return [
        sampler.note(token) if token >= 0 else _pick_on_host(sampler, logits[row].numpy())
        for row, (sampler, token) in enumerate(zip(samplers, tokens.tolist(), strict=True))
    ]


def choose(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """-1 where the scores are not finite in fp32."""
    scores = _penalized(samplers, logits)
    gaps = scores.max(axis=1, keepdim=True) - scores
    if any(sampler.options.temperature for sampler in samplers):
        # At temperature 0 the best tokens alone have weight, and a draw of 0 takes the first.
        draws = [it.draw() * _LARGEST_DRAW if it.options.temperature else 0 for it in samplers]
        sums = weights_of([sampler.options for sampler in samplers], gaps).cumsum(axis=1)
        drawn = (sums[:, -1:].astype("float32") * _column(draws)).astype("int64")
        tokens = (sums <= drawn).sum(axis=1)
    else:
        tokens = scores.argmax(axis=1)
    return paddle.where(paddle.isnan(gaps).any(axis=1), paddle.full_like(tokens, -1), tokens)


def weights_of(options: Sequence[Generation], gaps: Tensor) -> Tensor:
    """Each token's share of its row, from how far its score is below the best."""
    rates = _column([-1 / np.clip(it.temperature, _TINY, 1 / _TINY) for it in options])
    shares = (gaps * rates).exp()
    weights = _likeliest(options, gaps, (shares * _FULL_WEIGHT).astype("int64"))
    if any(floors := [it.min_p for it in options]):
        return weights * (shares >= _column(floors)).astype("int64")
    return weights


def _likeliest(options: Sequence[Generation], gaps: Tensor, weights: Tensor) -> Tensor:
    """Those within `top_k` and `top_p`."""
    rows, vocabulary = gaps.shape
    ks = [it.top_k if 0 < it.top_k < vocabulary else vocabulary for it in options]
    ps = [max(it.top_p, _TINY) if it.top_p < 1 else 2 for it in options]  # 2 outlasts rounding.
    if min(ks) == vocabulary and min(ps) == 2:
        return weights
    order = paddle.argsort(gaps, axis=1, stable=True)
    if min(ks) < vocabulary:
        last = paddle.index_sample(order, _column([k - 1 for k in ks], "int64"))
        weights = weights * (gaps <= paddle.index_sample(gaps, last)).astype("int64")
    if min(ps) < 2:
        ranked = paddle.index_sample(weights, order)
        sums = ranked.cumsum(axis=1)
        enough = (sums[:, -1:].astype("float32") * _column(ps)).ceil().astype("int64")
        ranked = ranked * (sums - ranked < enough).astype("int64")
        places = order + _column(np.arange(rows) * vocabulary, "int64")
        flat = weights.flatten().scatter_(places.flatten(), ranked.flatten())
        weights = flat.reshape([rows, vocabulary])
    return weights


def _penalized(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    tokens, factors, amounts = zip(*(sampler.penalties() for sampler in samplers), strict=True)
    places = np.concatenate([row * logits.shape[1] + own for row, own in enumerate(tokens)])
    if not len(places):
        return logits
    flat, index = logits.flatten(), paddle.to_tensor(places)
    factor, amount = (paddle.to_tensor(np.concatenate(it), "float32") for it in (factors, amounts))
    scores = paddle.gather(flat, index)
    scores = paddle.where(scores < 0, scores * factor, scores / factor) - amount
    return paddle.scatter(flat, index, scores).reshape(logits.shape)


def _pick_on_host(sampler: Sampler, logits: np.ndarray) -> int | Exception:
    try:
        return sampler.pick(logits)
    except (FloatingPointError, ValueError) as error:  # Of this reply alone.
        return error


def _column(values: Sequence[float] | np.ndarray, dtype: str = "float32") -> Tensor:
    return paddle.to_tensor(np.array(values, dtype)[:, None])
