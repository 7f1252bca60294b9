"""95% intervals for scores, in closed form. Rows are independent; what is in one row is not.

A score's variance is the sum of the squared influence of each row (the delta method). That is what
a bootstrap of the rows would find, but it takes one pass and no random numbers.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_PRIOR_ROWS = 0.5  # Jeffreys's half an error.
_FEWEST_FOR_A_MEAN = 10


class Estimate(NamedTuple):
    score: float
    low: float
    high: float


Estimates = dict[str, Estimate | None]  # None where the rows allow no sound interval.


def wilson(share: float, count: float) -> tuple[float, float]:
    """The score interval of a proportion, which keeps a width at 0 and at 1."""
    added = _Z**2 / count
    middle = share + added / 2
    half = math.sqrt(added * share * (1 - share) + added**2 / 4)
    low, high = (middle - half) / (1 + added), (middle + half) / (1 + added)
    return (low if share > 0 else 0.0), (high if share < 1 else 1.0)


def proportion(right: np.ndarray, total: np.ndarray | int = 1) -> Estimate | None:
    """The share that is right, from each row's counts. With one decision a row, it is Wilson's."""
    rows = np.arange(len(right))
    return macro_average(rows, np.zeros_like(rows), right, np.broadcast_to(total, len(rows)), 1)


def macro_average(
    row: np.ndarray, kind: np.ndarray, right: np.ndarray, total: np.ndarray, classes: int
) -> Estimate | None:
    """The mean over `classes` of each one's proportion, from counts by `row` and `kind`."""
    totals = np.bincount(kind, total)
    if not totals.any():
        return None
    totals = totals.clip(1)
    shares = np.bincount(kind, right) / totals
    score, weight = float(shares.sum() / classes), 1 / (classes * totals[kind])
    influence = weight * (right - shares[kind] * total)
    rows = _effective_size(np.bincount(row, weight * total))
    size = _binomial_size(score, np.bincount(row, influence), rows)
    # The F1 of a few rows is too low on average, and a mean over many classes keeps that bias.
    unbiased = score + float(influence @ (total / totals[kind]))
    low, high = wilson(unbiased, min(size, _effective_size(weight, total)))
    return Estimate(score, min(low, score), max(high, score))


def roc_auc(scores: np.ndarray, positive: np.ndarray, row: np.ndarray) -> Estimate | None:
    """With DeLong's variance. A row may hold several of the scores."""
    fewer = int(min(positive.sum(), (~positive).sum()))
    if not fewer:
        return None
    above, below = scores[positive], scores[~positive]
    wins, losses = _share_beaten(above, below), 1 - _share_beaten(below, above)
    score, influence = float(wins.mean()), np.empty(len(scores))
    influence[positive] = (wins - score) / len(above)
    influence[~positive] = (losses - score) / len(below)
    return Estimate(
        score, *wilson(score, _binomial_size(score, np.bincount(row, influence), fewer))
    )


def mean(
    sums: np.ndarray, counts: np.ndarray | int = 1, *, positive: bool = False
) -> Estimate | None:
    """Student's interval for all rows' sum over their count.

    That of a `positive` score, such as a loss, is taken on a log scale, which allows for its skew.
    """
    sums, counts = sums.astype(float), np.broadcast_to(counts, len(sums))
    if not counts.any():
        return None
    score, rows = float(sums.sum() / counts.sum()), _effective_size(counts)
    error = float(np.linalg.norm(sums - score * counts) / counts.sum())
    if round(rows) < _FEWEST_FOR_A_MEAN or not error > 1e-7 * abs(score):
        return None
    half = student(rows - 1) * error * math.sqrt(rows / (rows - 1))
    if not positive or (sums < 0).any():
        return Estimate(score, score - half, score + half)
    if round(_effective_size(sums)) < _FEWEST_FOR_A_MEAN:  # A few rows hold most of the loss.
        return None
    return Estimate(score, score * math.exp(-half / score), score * math.exp(half / score))


def _binomial_size(score: float, influence: np.ndarray, fewest: float) -> float:
    """How many independent decisions would give a proportion this variance.

    A few errors do not show how errors bunch in rows. So the size starts at `fewest`, where each
    row is wholly right or wrong, and moves to the measured one as errors accumulate.
    """
    prior = _PRIOR_ROWS / fewest
    return float((score * (1 - score) + prior) / (influence @ influence + prior / fewest))


def _effective_size(weights: np.ndarray, repeats: np.ndarray | int = 1) -> float:
    """Kish's: how many things of equal weight these are worth."""
    weights = weights.astype(float)
    return float((repeats * weights).sum() ** 2 / (repeats * weights**2).sum())


def _share_beaten(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score. A tie counts as a half."""
    ordered = np.sort(others)
    below, up_to = (np.searchsorted(ordered, scores, side) for side in ("left", "right"))
    return (below + up_to) / (2 * len(others))


def student(degrees: float) -> float:
    """The 97.5% point of the t distribution, by Fisher's expansion: within 0.3% from 9 degrees."""
    first, second = (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96
    return _Z + first / degrees + second / degrees**2
