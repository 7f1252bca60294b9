"""How well scores agree with graded labels."""

import numpy as np


def pearson(a: np.ndarray, b: np.ndarray) -> float:
    """0 where either side is constant."""
    a, b = (side - side.mean() for side in (np.asarray(a, float), np.asarray(b, float)))
    spread = np.sqrt((a @ a) * (b @ b))
    return float(a @ b / spread) if spread else 0.0


def spearman(a: np.ndarray, b: np.ndarray) -> float:
    return pearson(_ranks(a), _ranks(b))


def rank_errors(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How far apart each row's two ranks are, as a share of all rows."""
    return np.abs(_ranks(a) - _ranks(b)) / len(a)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]
