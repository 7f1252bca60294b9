"""A Model's observations, kept by row, so that its metrics can be taken of any rows."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import INFERENCES
from wenxin_appzoo.comparing.candidates import Candidate, Loaded
from wenxin_appzoo.comparing.results import Mean, Results, Total
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import is_built_in
from wenxin_appzoo.evaluation.bootstrap import Columns, quietly
from wenxin_appzoo.evaluation.intervals import Estimates
from wenxin_appzoo.models.loading import without_weights
from wenxin_appzoo.models.model import Model

_LOSS = "loss"


def observe(candidate: Candidate, loaded: Loaded, examples: Examples, counts: list[int]) -> Results:
    """`counts` are each row's examples. Any after those are a corpus for the rows to search."""
    judge = without_weights(candidate.prediction.saved, candidate.prediction.assets)
    judge.eval()
    seen: list[Columns] = [{}] * len(examples)
    shown: list[Mapping[str, Any]] = [{}] * len(examples)
    losses, main = np.zeros((len(examples), 2)), judge.best_metric_on(examples)
    each = _outputs(candidate, loaded, judge, examples)
    with paddle.no_grad():
        for index, row, outputs, told in tqdm(each, total=len(examples), unit="row", disable=None):
            seen[index] = judge.observe(outputs, row) | {"row": np.array([index])}
            shown[index] = told
            if main == _LOSS:
                terms = judge.loss(outputs, row)
                losses[index] = sum(map(float, terms.values())), judge.count(next(iter(terms)), row)
    observations, firsts = _Observations(judge, seen, counts), np.cumsum(counts) - counts
    own = judge.scores_by_row(observations.joined, examples)
    by_row = {name: Mean(1.0 * it[firsts], _direction(judge, name)) for name, it in own.items()}
    scores = dict(observations.scores(by_row, main))
    if main == _LOSS and _LOSS not in scores:
        sums, sizes = np.add.reduceat(losses[: sum(counts)], firsts).T
        scores[_LOSS] = Mean(sums, False, sizes)
    elif main in scores and not by_row:
        by_row[main] = Mean(observations.alone(main), scores[main].greater_is_better)
    return Results(
        dict(sorted(scores.items(), key=lambda item: item[0] != main)),
        [shown[first] for first in firsts],
        by_row,
        judge.sampling_units(examples)[firsts],
        task=INFERENCES.find(candidate.prediction.options.type).task,
    )


class _Observations:
    def __init__(self, judge: Model, seen: list[Columns], counts: list[int]) -> None:
        self._judge, self._seen, self._counts = judge, seen, counts
        self._metrics = copy(judge).metrics  # It may set attributes.
        self.joined = _joined(seen)
        self._lengths = {key: np.array([len(row[key]) for row in seen]) for key in seen[0]}
        self._known: dict[bytes, dict[str, float]] = {}

    def scores(self, by_row: dict[str, Mean], main: str) -> Iterator[tuple[str, Mean | Total]]:
        """One that is the mean of what each row gets alone has a better interval as that."""
        estimates: Estimates = {}
        with suppress(LookupError, TypeError, ValueError):  # A subclass may observe other things.
            estimates = self._judge.estimate_scores(self.joined)
        for name, total in _numbers(self._metrics(self.joined)).items():
            greater = self._judge.maximizes(name) if name == main else _direction(self._judge, name)
            if name in by_row:
                yield name, by_row[name]
            # A built-in one with no direction, such as a threshold, is no score.
            elif greater is not None or not is_built_in(self._judge.metrics):
                values = self.alone(name)
                is_mean = math.isclose(values.mean(), total, rel_tol=1e-6, abs_tol=1e-12)
                has_interval = name not in estimates or estimates[name] is not None
                as_mean = Mean(values, greater) if is_mean else None
                yield name, Total(partial(self._score, name), greater, has_interval, as_mean)

    def alone(self, name: str) -> np.ndarray:
        return np.array([scores.get(name, math.nan) for scores in self._of_each_row])

    @cached_property
    def _of_each_row(self) -> list[dict[str, float]]:
        rows = (self._seen[a:b] for a, b in pairwise(accumulate(self._counts, initial=0)))
        return [_numbers(quietly(self._metrics, _joined(row))) for row in rows]

    def _score(self, name: str, rows: np.ndarray) -> float:
        if (key := np.packbits(rows).tobytes()) not in self._known:
            kept = np.r_[
                rows.repeat(self._counts), np.ones(len(self._seen) - sum(self._counts), bool)
            ]
            observed = {
                name: it[kept.repeat(self._lengths[name])] for name, it in self.joined.items()
            }
            self._known[key] = _numbers(quietly(self._metrics, observed))
        return self._known[key].get(name, math.nan)


def _outputs(
    candidate: Candidate, loaded: Loaded, judge: Model, rows: Examples
) -> Iterator[tuple[int, Examples, Any, Mapping[str, Any]]]:
    """For each row: its index, itself, what its Model scores, and what a user would be told."""
    if type(judge).predict is not Model.predict:  # What it predicts is not what it is scored on.
        for index, row in enumerate(rows.chunks(1)):
            with loaded.model.autocast():
                outputs = loaded.model.run(row)
            yield index, row, outputs, {}
        return
    is_graph = candidate.prediction.saved.described.format == "onnx"
    if is_graph and 1 < judge.sequences < rows.sequence_counts.max():
        raise UserError(
            f"{candidate.name} is an ONNX export, which takes {judge.sequences} texts in a row. "
            "Score it on labeled pairs, or name its run."
        )
    inference = loaded.inference
    for indices, parts in inference.each_batch(rows, partial(_by_row, inference, judge)):
        for index, (row, outputs) in zip(indices.tolist(), parts, strict=True):
            yield (
                index,
                row,
                paddle.to_tensor(outputs),
                _prediction(candidate, inference, judge, outputs, row),
            )


def _by_row(
    inference: Any, judge: Model, outputs: np.ndarray, batch: Examples
) -> list[tuple[Examples, np.ndarray]]:
    rows = list(batch.chunks(1))
    layouts = (
        [batch.lengths] if judge.per_token else [np.ones(len(batch), int), batch.sequence_counts]
    )
    for counts in layouts:
        if counts.sum() == len(outputs):
            return list(zip(rows, np.split(outputs, np.cumsum(counts)[:-1]), strict=True))
    return [(row, inference.runtime(row)) for row in rows]


def _prediction(
    candidate: Candidate, inference: Any, judge: Model, outputs: np.ndarray, row: Examples
) -> Mapping[str, Any]:
    if np.isnan(outputs).any():
        raise UserError(
            f"{candidate.name} gives outputs that are not numbers. Its weights are damaged."
        )
    if judge.per_token or len(outputs) == 1:
        with suppress(KeyError):  # It may read what only the rows to predict have.
            return inference.as_columns(inference.interpret_batch(outputs, row)[0])
    elif outputs[0].size == 1:  # A score for each of the row's texts.
        return {"scores": outputs.ravel().tolist()}
    return {}


def _direction(judge: Model, name: str) -> bool | None:
    declared = any(name in vars(it).get("greater_is_better", ()) for it in type(judge).__mro__)
    return judge.maximizes(name) if declared else None


def _joined(seen: list[Columns]) -> Columns:
    return {key: np.concatenate([each[key] for each in seen]) for key in seen[0]}


def _numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(it) for name, it in scores.items() if isinstance(it, Real)}
