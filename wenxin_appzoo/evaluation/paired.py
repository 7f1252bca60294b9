"""The difference between two models' scores on the same rows, with its 95% interval.

Pairing takes out how hard each row is, so only the rows that the models score apart leave doubt.
Where those are few, a plain t interval or a bootstrap is far too sure, and these are wider.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wenxin_appzoo.evaluation.intervals import student

_Z = student(math.inf)
FEWEST_FOR_A_MEAN, FEWEST_FOR_A_JACKKNIFE = 10, 30
_FEWEST_CHANGED = 6  # Five rows all fall on one side by chance more than one time in twenty.
_GROUPS = 200
_ROUNDING = 1e-5  # Of a score. One model differs from itself so much in another runtime.


class Difference(NamedTuple):
    """The second score less the first."""

    value: float
    interval: tuple[float, float] | None = None  # None if there is nothing to take a spread from.
    too_few: bool = False

    @property
    def sign(self) -> int:
        """0 unless the whole interval lies on one side."""
        return (self.interval[0] > 0) - (self.interval[1] < 0) if self.interval else 0


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ~np.isclose(first, second, rtol=_ROUNDING, atol=0)


def difference_of_means(
    first: np.ndarray,
    second: np.ndarray,
    counts: tuple[np.ndarray, np.ndarray] | None = None,
    units: np.ndarray | None = None,
) -> Difference:
    """Each score is its rows' sum over their `counts`, or over their number.

    Rows with one value in `units` are not independent, as the questions on one passage.
    """
    first, second = np.asarray(first, float), np.asarray(second, float)
    of_first, of_second = counts or (np.ones(len(first)), np.ones(len(first)))
    means = first.sum() / of_first.sum(), second.sum() / of_second.sum()
    value, unit = float(means[1] - means[0]), _numbered(units, len(first))
    if (size := int(unit.max()) + 1) < FEWEST_FOR_A_MEAN:
        return Difference(value, too_few=True)
    is_plain = size == len(first) and (of_first == 1).all() and (of_second == 1).all()
    if is_plain and np.isin([first, second], (0, 1)).all():
        gains, losses = int((second > first).sum()), int((second < first).sum())
        return Difference(value, _bonett_price(gains, losses, size))
    changed = len(np.unique(unit[differ(first, second) | (of_first != of_second)]))
    if not changed:
        return Difference(value)
    influence = (second - means[1] * of_second) / of_second.sum()
    influence -= (first - means[0] * of_first) / of_first.sum()
    # A heavy unit pulls the mean toward itself, and a few such are a small sample.
    shares = np.bincount(unit, of_first) / of_first.sum()
    error = math.sqrt((np.bincount(unit, influence) ** 2 / (1 - shares).clip(1e-9)).sum())
    # Where most units tie, Satterthwaite's degrees of freedom are twice those that do not.
    half = student(min(max(1 / (shares @ shares) - 1, 1), 2 * changed)) * error
    low, high = value - float(half), value + float(half)
    return Difference(
        value, (low, high) if changed >= _FEWEST_CHANGED else (min(low, 0.0), max(high, 0.0))
    )


def difference_of_totals(
    first: Callable[[np.ndarray], float],
    second: Callable[[np.ndarray], float],
    rows: int,
    units: np.ndarray | None = None,
) -> Difference:
    """For a score of all rows at once, such as F1. Each function scores the rows of a mask.

    A jackknife: it leaves out each of some groups of rows in turn, from both sides.
    """
    every, unit = np.ones(rows, bool), _numbered(units, rows)
    scores = first(every), second(every)
    value = float(scores[1] - scores[0])
    if (size := int(unit.max()) + 1) < FEWEST_FOR_A_JACKKNIFE:
        return Difference(value, too_few=True)
    groups = min(size, _GROUPS)
    group = (np.random.default_rng(0).permutation(size) % groups)[unit]
    without = np.array([(first(kept), second(kept)) for kept in map(group.__ne__, range(groups))])
    if not np.isfinite(without).all():
        return Difference(value, too_few=True)
    if not differ(*without.T).any():
        return Difference(value)
    shifts = without[:, 1] - without[:, 0]
    return Difference(value, _around(value, (shifts - shifts.mean()) * math.sqrt(1 - 1 / groups)))


def _numbered(units: np.ndarray | None, rows: int) -> np.ndarray:
    return np.arange(rows) if units is None else np.unique(units, return_inverse=True)[1]


def _bonett_price(gains: int, losses: int, rows: int) -> tuple[float, float]:
    """Wald's interval for paired proportions, after adding one gain and one loss."""
    gained, lost = (gains + 1) / (rows + 2), (losses + 1) / (rows + 2)
    middle = gained - lost
    half = _Z * math.sqrt((gained + lost - middle**2) / (rows + 2))
    return max(middle - half, -1.0), min(middle + half, 1.0)


def _around(value: float, influence: np.ndarray) -> tuple[float, float]:
    """Student's interval, with Satterthwaite's degrees of freedom: few, if few rows matter."""
    if not (variance := float(influence @ influence)):
        return value, value
    excess = float(np.square(influence**2 / variance).sum()) - 1 / len(influence)
    half = student(min(len(influence) - 1, 2 / max(excess, 1e-12))) * math.sqrt(variance)
    return value - half, value + half
