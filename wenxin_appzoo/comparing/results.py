"""How one model did on one data set, row by row."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Place(NamedTuple):
    """What pairs a row across models, whose tokens and skipped rows may differ."""

    file: str
    line: int
    nth: int = 0  # A line of JSON may hold many rows. Below 0 for a bad row.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + f" (row {self.nth + 1} there)" * (self.nth > 0)


class Row(NamedTuple):
    shown: Mapping[str, Any]  # For people, by name.
    inputs: Sequence[str]  # To look for in training data.
    choices: Sequence[str] = ()


@dataclass(frozen=True)
class Mean:
    """The rows' `values` over their `counts`, or over their number. NaN is unscored."""

    values: np.ndarray
    greater_is_better: bool | None = True
    counts: np.ndarray | None = None

    def at(self, rows: int | slice) -> np.ndarray:
        """What each gets alone."""
        return self.values[rows] / (
            1 if self.counts is None else np.maximum(self.counts[rows], 1e-12)
        )

    def of(self, rows: np.ndarray) -> float:
        count = rows.sum() if self.counts is None else self.counts[rows].sum()
        return float(self.values[rows].sum() / count)


@dataclass(frozen=True)
class Total:
    """A score of all rows at once, such as F1. `of` takes a mask of them."""

    of: Callable[[np.ndarray], float]
    greater_is_better: bool | None = True
    has_interval: bool = True
    as_mean: Mean | None = None  # If it turns out to be one for this model, as an accuracy is.


@dataclass(frozen=True)
class Results:
    scores: dict[str, Mean | Total]  # The main one first.
    outputs: Sequence[Mapping[str, Any]]
    by_row: dict[str, Mean] = field(default_factory=dict)  # These only tell rows apart.
    units: np.ndarray | None = None  # Equal for rows that are not independent.
    notes: Sequence[str] = ()
    task: str = ""


def units_of(inputs: Iterable[Any]) -> np.ndarray:
    """Rows with one input get one output from a model, so they are one draw."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(repr(it), len(numbers)) for it in inputs])


def places_of(rows: Iterable[tuple[Path | str, int]]) -> Iterator[Place]:
    """From each row's file and line."""
    earlier: Counter[tuple[str, int]] = Counter()
    for path, line in rows:
        yield Place(str(path), line, earlier[str(path), line])
        earlier[str(path), line] += 1
