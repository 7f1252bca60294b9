"""The parts of `report.html` that a Model can ask for."""

from typing import TYPE_CHECKING, Any

import numpy as np

from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.evaluation.coverage import Coverage
from wenxin_appzoo.reports.charts import chart
from wenxin_appzoo.reports.results import Results
from wenxin_appzoo.reports.run_page import classifier_details
from wenxin_appzoo.training.observations import REPLY

if TYPE_CHECKING:
    from wenxin_appzoo.training.job import Job

_COVERAGES = (100, 95, 90, 80, 70, 60, 50, 25)


def _confusion(job: "Job", reader: Reader, phase: str, results: Results) -> dict[str, Any]:
    seen = results.observed.get(phase, {})
    has_classes = {"true", "predicted", "confidence"} <= seen.keys()
    return (
        classifier_details(seen, reader, job.data[phase], job.model.assets) if has_classes else {}
    )


def _coverage(job: "Job", reader: Reader, phase: str, results: Results) -> dict[str, Any]:
    """The cut-offs are chosen on one phase, so that the other can confirm them."""
    curves = {name: it for name, seen in results.observed.items() if (it := _curve(seen))}
    if phase not in curves:
        return {}
    cut_offs = curves[phase].cut_offs(_COVERAGES)
    lines = {
        name: [
            (100 * cut.coverage, 100 * cut.accuracy.score)
            for cut in map(curve.at, curve.cut_offs(range(100, 8, -2)))
            if cut.accuracy
        ]
        for name, curve in curves.items()
    }
    return {
        "coverage": {name: list(map(curve.at, cut_offs)) for name, curve in curves.items()},
        "coverage_chart": chart("Accuracy, %", lines, across="% answered", shown=(99, 100)),
    }


def _curve(seen: dict[str, np.ndarray]) -> Coverage | None:
    """A row with several labels is right only if all are."""
    for ours, theirs in (("predicted", "true"), ("chosen", "marked")):
        if {ours, theirs, "confidence"} <= seen.keys() and np.isfinite(seen["confidence"]).all():
            right = (seen[ours] == seen[theirs]).reshape(len(seen[ours]), -1).all(axis=1)
            return Coverage(seen["confidence"], right)
    return None


def _scored_replies(job: "Job", reader: Reader, phase: str, results: Results) -> dict[str, Any]:
    from wenxin_appzoo.reports.replies import scored_replies  # It needs Paddle.

    seen = results.observed.get(phase, {})
    has_some = REPLY in seen and phase in job.prompts
    return {"scored_replies": scored_replies(job.prompts[phase], seen)} if has_some else {}


def _replies(job: "Job", reader: Reader, phase: str, results: Results) -> dict[str, Any]:
    from wenxin_appzoo.reports.replies import sample_replies

    if scored := _scored_replies(job, reader, phase, results):
        return scored
    can_run = job.model.generates and not job.parallel.ranks.splits_weights
    return {"replies": sample_replies(job.model, job.data[phase])} if can_run else {}


SECTIONS = {
    "confusion": _confusion,
    "coverage": _coverage,
    "replies": _replies,
    "scored_replies": _scored_replies,
}
