"""What evaluations leave beside their scores: observations by row, and values fitted on dev."""

from pathlib import Path

import numpy as np

from wenxin_appzoo.checkpoints.manifest import NOT_YET_FITTED
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.bootstrap import Columns
from wenxin_appzoo.training.accumulator import MetricAccumulator
from wenxin_appzoo.training.dev_fit import CheckingAccumulator, FittingAccumulator
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.observations import Observations, write_observations


class Evaluations:
    def __init__(self, job: Job, saves: bool) -> None:
        """A run that `saves` no weights has nowhere to keep fitted values, and so fits none."""
        self._job = job
        self._fits = saves and bool(job.model.options.fitted_on_dev)
        self.fingerprints = {phase: data.fingerprint() for phase, data in job.data.items()}
        self.observed: Observations = {}

    def accumulator(self, data: Examples) -> MetricAccumulator:
        model, ranks = self._job.model, self._job.parallel.ranks
        if not self._fits:
            return MetricAccumulator(model, ranks)
        if data is self._job.data.get("dev"):
            return FittingAccumulator(model, ranks, data)
        return CheckingAccumulator(model, ranks)

    def add(self, data: Examples, by_row: Columns) -> None:
        """To the Model's observations of these rows, and in their order."""
        if by_row:
            observed = self.observed.setdefault(data.fingerprint(), {})
            order = observed.setdefault("row", np.arange(len(data)))
            observed |= {name: values[order] for name, values in by_row.items()}

    def note_update(self) -> None:
        """What was fitted belongs to the earlier weights."""
        self._job.model.dev_fit = NOT_YET_FITTED if self._fits else {}

    @property
    def model_needs_dev(self) -> bool:
        """Whether the Model is incomplete until the dev data is scored again."""
        return self._fits and self._job.model.dev_fit == NOT_YET_FITTED

    def write(self, checkpoint: Path) -> None:
        marks = [mark for mark in self.fingerprints.values() if mark in self.observed]
        write_observations(checkpoint, {mark: self.observed[mark] for mark in marks})
