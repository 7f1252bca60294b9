"""Searching by vectors, and how high the relevant documents come."""

from collections.abc import Iterable, Iterator

import numpy as np

from wenxin_appzoo.evaluation.intervals import Estimates, proportion

_DEPTH = 10
_RECALLS = (1, 5, 10, 100)
_SCORES_AT_ONCE = 1 << 24
SCORES = (f"ndcg_at_{_DEPTH}", f"mrr_at_{_DEPTH}", *(f"recall_at_{k}" for k in _RECALLS))


def similarities(queries: np.ndarray, documents: np.ndarray) -> Iterator[np.ndarray]:
    """Each query's dot product with every document, in bounded memory."""
    step = _SCORES_AT_ONCE // max(len(documents), 1) + 1
    for start in range(0, len(queries), step):
        yield from queries[start : start + step] @ documents.T


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def ranks_of(relevant: np.ndarray, others: np.ndarray) -> np.ndarray:
    """From 1, given the scores. A tie or a NaN is lost, or a collapsed model would be perfect."""
    best_first = np.sort(relevant)[::-1]
    beaten_by = [len(others) - np.count_nonzero(others < score) for score in best_first]
    return np.sort(beaten_by) + np.arange(1, len(relevant) + 1)


def by_query(ranks: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
    """Each of `SCORES`, from the ranks of each query's relevant documents."""

    def scores(own: np.ndarray) -> list[float]:
        gain = (1 / np.log2(1 + own[own <= _DEPTH])).sum()
        ideal = (1 / np.log2(2 + np.arange(min(len(own), _DEPTH)))).sum()
        return [gain / ideal, (own[0] <= _DEPTH) / own[0], *((own <= k).mean() for k in _RECALLS)]

    table = np.array(list(map(scores, ranks)), float).reshape(-1, len(SCORES))
    return dict(zip(SCORES, table.T, strict=True))


def means(scores: dict[str, np.ndarray]) -> dict[str, float]:
    return {name: float(each.mean()) if len(each) else 0.0 for name, each in scores.items()}


def estimates(scores: dict[str, np.ndarray]) -> Estimates:
    return {name: proportion(each) if len(each) else None for name, each in scores.items()}
