"""The parts that a comparison is declared with."""

from dataclasses import dataclass, field
from pathlib import Path

Command = list[str | Path]  # Arguments of Python.


@dataclass(frozen=True)
class Side:
    """A program that prints the time and peak memory of one run.

    Before its first run come `setup`, and then `tuning`, which picks a peer's settings and names
    them. A command that several sides of a workload need is run once.
    """

    name: str
    command: Command
    work: list[str]  # The arguments of operations.py. With none, the program prints its `count`.
    environment: dict[str, str] = field(default_factory=dict)
    setup: list[Command] = field(default_factory=list)
    tuning: Command | None = None
    missing: str | None = None  # Why it cannot be measured here.


@dataclass(frozen=True)
class Line:
    """A row of the table."""

    ours: Side
    peer: Side
    unit: str | None = "rows/s"  # None: only memory is compared, which takes one run.
    same_text: bool = False  # Whether both must print the same `text`.


def sides_of(lines: list[Line]) -> list[Side]:
    """Those that can run, in the order of one repeat. One that several lines share runs once."""
    sides = (side for line in lines if not line.ours.missing for side in (line.ours, line.peer))
    return list({side.name: side for side in sides if not side.missing}.values())
