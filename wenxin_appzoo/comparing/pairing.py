"""From each model's results on one data set to what is reported of them all."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from wenxin_appzoo.comparing.results import Mean, Place, Results, Row, Total
from wenxin_appzoo.evaluation.paired import (
    Difference,
    differ,
    difference_of_means,
    difference_of_totals,
)

Json = dict[str, Any]
_ROWS_SHOWN = 50  # Of those that got better, and of those that got worse.


class Pairing:
    """Every model is held against the first, on the rows that all have a score for."""

    def __init__(
        self, names: Sequence[str], rows: Mapping[Place, Row], results: Sequence[Results]
    ) -> None:
        self._names, self._rows, self._results = names, rows, results
        self._places = list(rows)
        self.shared: dict[str, Sequence[Any]] = {}
        for name in (it for it in results[0].scores if all(it in own.scores for own in results)):
            scores = [own.scores[name] for own in results]
            means = [it.as_mean if isinstance(it, Total) else it for it in scores]
            self.shared[name] = means if all(means) else scores
        helpers = (it for it in results[0].by_row if all(it in own.by_row for own in results))
        self._by_row: dict[str, Sequence[Mean]] = {
            name: [own.by_row[name] for own in results] for name in helpers
        }
        self._by_row |= {name: it for name, it in self.shared.items() if isinstance(it[0], Mean)}

    def scores(self) -> Json:
        return {name: self._score(scores) for name, scores in self.shared.items()}

    def by_file(self) -> Json:
        """The main score for each file, such as a subject, if there are several."""
        files, (name, scores) = (
            np.array([it.file for it in self._places]),
            next(iter(self.shared.items())),
        )
        masks = {str(file): (files == file) & self._scored(scores) for file in dict.fromkeys(files)}
        return {
            file: {"rows": int(rows.sum()), name: [_finite(it.of(rows)) for it in scores]}
            for file, rows in masks.items()
            if rows.any() and len(masks) > 1
        }

    def changes(self, seen: Sequence[set[Place]]) -> Iterator[Json]:
        """For each later model, the rows that moved most, by the first score in which any did."""
        for model in range(1, len(self._names)):
            gains = {
                name: _gains(it[0], it[model])
                for name, it in self._by_row.items()
                if it[0].greater_is_better is not None
            }
            if not gains:
                continue
            name = next((name for name, it in gains.items() if it.any()), next(iter(gains)))
            change: Json = {"model": self._names[model], "score": name}
            for side, own in (("better", gains[name]), ("worse", -gains[name])):
                most = np.argsort(-own, kind="stable")[: min(int((own > 0).sum()), _ROWS_SHOWN)]
                change[side] = int((own > 0).sum())
                change[f"{side}_rows"] = [self.row(int(it), seen, (0, model)) for it in most]
            yield change

    def row(self, index: int, seen: Sequence[set[Place]], models: Sequence[int]) -> Json:
        place = self._places[index]
        return {
            "place": str(place),
            "row": dict(self._rows[place].shown),
            "models": [
                {
                    "model": self._names[model],
                    "output": dict(self._results[model].outputs[index]),
                    "scores": {
                        name: _finite(it[model].at(index)) for name, it in self._by_row.items()
                    },
                    "in_training_data": place in seen[model],
                }
                for model in models
            ],
        }

    def _scored(self, scores: Sequence[Any]) -> np.ndarray:
        unscored = [np.isnan(it.values) for it in scores if isinstance(it, Mean)]
        return ~np.any([np.zeros(len(self._places), bool), *unscored], axis=0)

    def _score(self, scores: Sequence[Any]) -> Json:
        (first, *others), rows = scores, self._scored(scores)
        values = [_finite(it.of(rows)) if rows.any() else None for it in scores]
        return {
            "rows": int(rows.sum()),
            "greater_is_better": first.greater_is_better,
            "values": values,
            "differences": [
                {"model": name, **self._against(first, it, rows, None not in (values[0], value))}
                for name, it, value in zip(self._names[1:], others, values[1:], strict=True)
            ],
        }

    def _against(self, first: Any, second: Any, rows: np.ndarray, has_values: bool) -> Json:
        if not has_values:
            return {"difference": None, "interval": None, "verdict": "unscored"}
        units = None if (own := self._results[0].units) is None else own[rows]
        if isinstance(first, Mean) and isinstance(second, Mean):
            counts = None
            if first.counts is not None and second.counts is not None:
                counts = first.counts[rows], second.counts[rows]
            found = difference_of_means(first.values[rows], second.values[rows], counts, units)
        else:
            found = difference_of_totals(first.of, second.of, len(rows), units)
            if found.interval and not (first.has_interval and second.has_interval):
                return {"difference": found.value, "interval": None, "verdict": "no sound interval"}
        return {
            "difference": found.value,
            "interval": list(found.interval) if found.interval else None,
            "verdict": _verdict(found, first.greater_is_better),
        }


def _verdict(difference: Difference, greater_is_better: bool | None) -> str:
    if difference.too_few:
        return "too few rows to tell"
    if not difference.sign:
        return "no clear difference"
    if greater_is_better is None:
        return "higher" if difference.sign > 0 else "lower"
    return "better" if (difference.sign > 0) == greater_is_better else "worse"


def _gains(first: Mean, second: Mean) -> np.ndarray:
    before, after = first.at(slice(None)), second.at(slice(None))
    gains = np.nan_to_num(np.where(differ(before, after), after - before, 0))
    return gains if first.greater_is_better else -gains


def _finite(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None
