"""The loss of each data set, where the dev or test data is a mix."""

from collections import defaultdict

import numpy as np
from paddle import Tensor

from wenxin_appzoo.data.batching import batches_by_length
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.mixing import dataset_losses
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.training.job import Job


class DatasetLosses:
    """A loss is known only by batch, so no batch of `batches` has rows of two data sets."""

    def __init__(self, job: Job, data: Examples, batching: ReaderConfig) -> None:
        self._job, self._names, self._origins = job, dataset_losses(data, batching), data.datasets
        self._terms: list[tuple[int, str, float, float]] = []
        sets = [np.flatnonzero(self._origins == it) for it in self._names] or [np.arange(len(data))]
        self.batches = [
            rows[batch]
            for rows in sets
            for batch in batches_by_length(data.lengths[rows], batching)
        ]

    def add(self, terms: dict[str, Tensor], batch: Examples, rows: np.ndarray) -> None:
        for name, term in terms.items() if self._names else ():
            count = self._job.model.count(name, batch)
            self._terms.append((int(self._origins[rows[0]]), name, term.item(), count))

    def take(self) -> dict[str, float]:
        """Every rank must call it."""
        sums: dict[tuple[int, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
        for of_rank in self._job.parallel.ranks.gather(self._terms) if self._names else ():
            for dataset, name, *term_and_count in of_rank:
                sums[dataset, name] += term_and_count
        losses = dict.fromkeys(self._names.values(), 0.0)
        for (dataset, _), (term, count) in sums.items():
            losses[self._names[dataset]] += float(term / (count or 1))
        return losses
