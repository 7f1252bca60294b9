"""95% intervals for scores of which nothing is known but how to compute them."""

import io
import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from numbers import Real
from typing import Any

import numpy as np

from wenxin_appzoo.evaluation.intervals import Estimate, Estimates

Columns = dict[str, np.ndarray]

_RESAMPLES = 400
_FEWEST_ROWS = 30
_SECONDS_EACH, _SPARE_SECONDS = 0.05, 2  # Slower metrics would hold up the run's end.
_MOST_ROWS = 5000  # In a resample. Of more rows, the spread is scaled down by the root of n.


def bootstrap(metrics: Callable[[Columns], Mapping[str, Any]], rows: Columns) -> Estimates:
    """Percentile intervals. Each column must have an entry for each row, in one fixed order."""
    count = len(next(iter(rows.values())))
    if count < _FEWEST_ROWS:
        return {}
    size, random = min(count, _MOST_ROWS), np.random.default_rng(0)
    draws: list[Mapping[str, Any]] = []
    deadline = time.monotonic() + _SPARE_SECONDS
    while len(draws) < _RESAMPLES and time.monotonic() < deadline + _SECONDS_EACH * len(draws):
        pick = random.integers(count, size=size)
        draws.append(quietly(metrics, {key: it[pick] for key, it in rows.items()}))
    # Last, so that a function that also writes a file leaves that of the real rows.
    scores = {
        name: float(it) for name, it in quietly(metrics, rows).items() if isinstance(it, Real)
    }
    if len(draws) < _RESAMPLES:
        return {}
    return {
        name: _percentiles(score, [draw.get(name) for draw in draws], math.sqrt(size / count))
        for name, score in scores.items()
    }


def quietly(metrics: Callable[[Columns], Mapping[str, Any]], rows: Columns) -> Mapping[str, Any]:
    """A resample may lack what a score needs, such as a class. What it prints is noise."""
    unread = io.StringIO()
    try:
        with warnings.catch_warnings(), redirect_stdout(unread), redirect_stderr(unread):
            warnings.simplefilter("ignore")
            return metrics(rows)
    except Exception:
        return {}


def _percentiles(score: float, draws: list[Any], scale: float) -> Estimate | None:
    values = np.array(draws, float)  # None becomes NaN.
    if not np.isfinite(values).all():
        return None
    low, high = np.quantile(values, [0.025, 0.975], method="weibull").tolist()
    # Draws pile up at a bound that they cannot pass, as for 29 right of 30, and lie to one side of
    # a count or a maximum. Their spread is then not the score's.
    if not values.min() < low < score < high < values.max():
        return None
    return Estimate(score, score + scale * (low - score), score + scale * (high - score))
