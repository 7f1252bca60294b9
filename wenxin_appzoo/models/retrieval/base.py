"""What an embedding model and a reranker share: they are scored alike, on the same data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.retrieval.rows import POSITIVE, first_texts, identities, is_scored
from wenxin_appzoo.evaluation import retrieval
from wenxin_appzoo.evaluation.bootstrap import bootstrap
from wenxin_appzoo.evaluation.correlation import pearson, rank_errors, spearman
from wenxin_appzoo.evaluation.intervals import Estimates
from wenxin_appzoo.models.model import Model

CORRELATIONS = ("spearman", "pearson")


class Retriever(Model):
    """Subclasses observe a scored pair's `similarity` and `score`, or what their `ranks` needs."""

    best_metric = retrieval.SCORES[0]
    greater_is_better = dict.fromkeys([*retrieval.SCORES, *CORRELATIONS], True)
    report_sections = ()
    evaluates_at_start = True

    def ranks(self, observed: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
        """For each query, those of its positives."""
        raise NotImplementedError

    def ranked_queries(self, observed: dict[str, np.ndarray]) -> np.ndarray:
        """The identities of the queries that `ranks` has, in its order."""
        return np.unique(observed["query"][observed["role"] == POSITIVE])

    def scores_by_row(
        self, observed: dict[str, np.ndarray], rows: Examples
    ) -> dict[str, np.ndarray]:
        """A query's scores go to its first row."""
        if "score" in observed:
            return {"rank_error": rank_errors(observed["similarity"], observed["score"])}
        queries, first = np.unique(identities(rows)[first_texts(rows)], return_index=True)
        places = first[np.searchsorted(queries, self.ranked_queries(observed))]
        table = np.full((len(retrieval.SCORES), len(rows)), np.nan)
        table[:, places] = list(retrieval.by_query(self.ranks(observed)).values())
        return dict(zip(retrieval.SCORES, table, strict=True))

    def best_metric_on(self, dev: Examples) -> str:
        is_usual = self.best_metric == Retriever.best_metric
        return CORRELATIONS[0] if is_usual and is_scored(dev) else self.best_metric

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        if "score" in observed:
            pairs = observed["similarity"], observed["score"]
            return {"spearman": spearman(*pairs), "pearson": pearson(*pairs)}
        if "role" not in observed:
            return {}
        return retrieval.means(retrieval.by_query(self.ranks(observed)))

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        if "score" not in observed:
            return retrieval.estimates(retrieval.by_query(self.ranks(observed)))
        order = np.argsort(observed["row"])
        return bootstrap(self.metrics, {key: it[order] for key, it in observed.items()})


def groups_of(keys: np.ndarray) -> list[np.ndarray]:
    """The places of each different key, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.unique(keys[order], return_index=True)[1][1:]) if len(keys) else []
