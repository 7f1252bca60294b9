"""Copying a large tensor a few rows at a time, so that no second one is made on the way."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class LazyRows:
    """An array whose rows are read when they are sliced. As a Loader, it gives them all."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # From the first row, and up to the second.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read(*rows.indices(self.shape[0])[:2])

    def __call__(self) -> np.ndarray:
        return self[:]


Rows = np.ndarray | LazyRows


def chunks_of(array: Rows) -> Iterator[tuple[slice, np.ndarray]]:
    """Each run of rows, after its place."""
    array = np.atleast_1d(array) if isinstance(array, np.ndarray) else array
    step = max(1, _VALUES_AT_ONCE // max(1, math.prod(array.shape[1:])))
    for start in range(0, array.shape[0], step):
        yield (rows := slice(start, start + step)), array[rows]
