"""The unit of work that a schedule runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wenxin_appzoo.data.examples import Examples


@dataclass(frozen=True)
class MicroBatch:
    """`begin` runs before the network, on every stage. `finish` gets the Model's outputs, on the
    last, and gives the loss to differentiate.
    """

    rows: Examples
    finish: Callable[[Any], Any]
    begin: Callable[[], None] = lambda: None
