"""Predicting for the texts of all waiting requests together: any task that generates nothing."""

from collections.abc import Sequence
from copy import copy
from itertools import islice
from typing import Any

from wenxin_appzoo.common.device_memory import OutOfDeviceMemory
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.serving.engine import Engine, Job
from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.options import Limits

_ROWS_A_STEP = 8  # Of one request, so that a long one holds no short one up.


class Texts(Job):
    """One request's texts or pairs, encoded as in training."""

    def __init__(
        self,
        model: Inference,
        items: Sequence[Any],
        reader: Reader | None = None,
        param: str = "input",
    ) -> None:
        self.rows: list[Examples] = []
        self.truncated: list[bool] = []
        self.predictions: list[dict[str, Any]] = []
        # Other threads encode too, and a reader counts what it cuts.
        reader = copy(reader or model.reader)
        for index, item in enumerate(items):
            reader.report = DataReport()
            try:
                self.rows.append(reader.encode_items([item], model.assets))
                model.assets.require_fit(self.rows[-1])  # Later, it would fail a shared batch.
            except UserError as error:
                reason = str(error).removeprefix("Item 0: ")
                raise ApiError(400, f"{param}[{index}]: {reason}", param=param) from None
            self.truncated.append(reader.report.truncated > 0)


class ClassificationEngine(Engine[Texts]):
    def __init__(self, model: Inference, limits: Limits) -> None:
        super().__init__(limits)
        self._model = model

    def step(self, jobs: list[Texts]) -> None:
        try:
            self._predict(jobs)
        except OutOfDeviceMemory as error:
            if len(jobs) == 1:
                self.fail(jobs, error)
            else:  # Only a request that does not fit alone fails.
                for job in jobs:
                    self.step([job])

    def _predict(self, jobs: list[Texts]) -> None:
        shares = [job.rows[len(job.predictions) :][:_ROWS_A_STEP] for job in jobs]
        batch = Examples.joined([row for share in shares for row in share])
        predictions = iter(self._model.run(batch))
        for job, share in zip(jobs, shares, strict=True):
            job.predictions += islice(predictions, len(share))
            if len(job.predictions) == len(job.rows):
                self.finish(job, job.predictions)
