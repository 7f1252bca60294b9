"""From single runs to a Markdown table of their medians."""

from dataclasses import dataclass
from statistics import median

from sides import Line

HEADER = (
    "| Workload | Ours | Memory | Share of the matrix-product rate | Against | Its rate "
    "| Its memory | Ratio |\n" + "|---" * 8 + "|"
)


@dataclass(frozen=True)
class Run:
    seconds: float
    count: int  # Rows, pairs or tokens.
    operations: int  # 0 where there is no estimate.
    memory_gb: float
    text: str | None = None
    note: str | None = None

    @property
    def rate(self) -> float:
        return self.count / self.seconds


def table_row(line: Line, runs: dict[str, list[Run]], product_rate: float) -> str:
    """`runs` has each side's, by name. A ratio is taken within a repeat, and then the median."""

    def rate_and_memory(side: list[Run]) -> list[str]:
        rate, memory = median(run.rate for run in side), median(run.memory_gb for run in side)
        return [f"{rate:.2f} {line.unit}" if line.unit else "", f"{memory:.2f} GB"]

    if line.ours.missing:
        cells = [f"Unmeasured: {line.ours.missing}", "", "", line.peer.name, "", "", ""]
        return f"| {' | '.join([line.ours.name, *cells])} |"
    ours = runs[line.ours.name]
    share = median(run.operations / run.seconds for run in ours) / product_rate
    cells = [*rate_and_memory(ours), f"{share:.0%}" if line.unit and share else "", line.peer.name]
    if line.peer.missing:
        cells += [f"Unmeasured: {line.peer.missing}", "", ""]
    else:
        theirs = runs[line.peer.name]
        ratio = median(a.rate / b.rate for a, b in zip(ours, theirs, strict=True))
        cells += [*rate_and_memory(theirs), f"{ratio:.2f}×" if line.unit else ""]
    return f"| {' | '.join([line.ours.name, *cells])} |"
