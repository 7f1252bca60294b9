"""One checkpoint's scores, with their intervals and the observations behind them."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from wenxin_appzoo.evaluation.bootstrap import Columns, bootstrap
from wenxin_appzoo.evaluation.intervals import Estimate, Estimates, mean, proportion
from wenxin_appzoo.training.observations import scores_in

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model

Intervals = dict[str, list[float] | None]


class Results:
    """`scores`, `intervals` and `observed` are keyed by phase."""

    def __init__(
        self,
        model: "Model",
        step: int,
        scores: Mapping[str, dict[str, Any]],
        observed: dict[str, Columns],
        dev_fit: dict[str, Any],
    ) -> None:
        self.step, self.observed, self.dev_fit = step, observed, dev_fit
        self.scores = {phase: scores[phase] for phase in observed if phase in scores}
        self.intervals = {
            phase: _intervals(model, observed[phase], own) for phase, own in self.scores.items()
        }

    def to_json(self) -> dict[str, Any]:
        """With only the scores that are numbers."""
        scores = {
            phase: {name: self.scores[phase][name] for name in intervals}
            for phase, intervals in self.intervals.items()
        }
        return {"step": self.step, **scores, "intervals": self.intervals}

    def lines(self, is_best: bool) -> Iterator[str]:
        """For the log."""
        step = f"step {self.step}" + " (the best)" * is_best
        for phase, intervals in self.intervals.items():
            shown = "  ".join(
                f"{name} {self.scores[phase][name]:.4g} [{ends[0]:.4g}, {ends[1]:.4g}]"
                for name, ends in intervals.items()
                if ends
            )
            yield f"95% intervals on {phase} at {step}:  {shown or 'none is sound on these rows'}"


def _intervals(model: "Model", observed: Columns, scores: Mapping[str, Any]) -> Intervals:
    """For each of the scores that is a number."""
    estimates: Estimates = {}
    with suppress(LookupError, TypeError, ValueError):  # A subclass may observe other things.
        estimates = model.estimate_scores(observed)
    # Or give a name, such as `loss` or `f1`, another meaning.
    estimates = _of_these(scores, estimates)
    if not type(model).metrics.__module__.startswith("wenxin_appzoo."):
        estimates = _of_these(scores, _resampled(model, observed)) | estimates
    estimates |= _of_scorers(observed)
    numbers = [name for name, score in scores.items() if isinstance(score, int | float)]
    return {name: [it.low, it.high] if (it := estimates.get(name)) else None for name in numbers}


def _of_scorers(observed: Columns) -> Estimates:
    def estimate(scores: np.ndarray) -> Estimate | None:
        return proportion(scores) if len(scores) and np.isin(scores, (0, 1)).all() else mean(scores)

    return {name: estimate(it[~np.isnan(it)]) for name, it in scores_in(observed).items()}


def _of_these(scores: Mapping[str, Any], estimates: Estimates) -> Estimates:
    def agrees(it: Estimate, score: Any) -> bool:
        is_number = isinstance(score, int | float) and all(map(math.isfinite, it))
        return is_number and math.isclose(it.score, score, rel_tol=1e-4, abs_tol=1e-6)

    return {name: it for name, it in estimates.items() if not it or agrees(it, scores.get(name))}


def _resampled(model: "Model", observed: Columns) -> Estimates:
    if "row" not in observed or any(len(it) != len(observed["row"]) for it in observed.values()):
        return {}
    order = np.argsort(observed["row"])  # They come in an order that depends on batches and ranks.
    metrics = copy(model).metrics  # It may set attributes, which the export would then use.
    return bootstrap(metrics, {key: it[order] for key, it in observed.items()})
