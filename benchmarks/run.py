"""Time each workload beside its tuned peer, alternating, and print the medians."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from comparisons import HERE, WORKLOADS, Command, Comparison, comparison
from machine import processor, versions
from slices import write_slices
from table import HEADER, Run, table_row

tell = partial(print, file=sys.stderr)


def python(command: Command, folder: Path, environment: dict[str, str] | None = None) -> str:
    """The output of a process of its own."""
    # Where this variable is set, it holds NumPy back from the processor's best instructions.
    inherited = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    done = subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=inherited | (environment or {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"{done.stderr}\nExit status {done.returncode}: {' '.join(map(str, command))}")
    return done.stdout


def seconds(figures: dict[str, Any]) -> float:
    """`wenxin train` prints its summary, where DPO's reference pass stands apart."""
    return sum(figures.get(key, 0) for key in ("seconds", "train_seconds", "reference_seconds"))


def prepare(plan: Comparison, folder: Path) -> str | None:
    """Returns what is to be said about the peer."""
    for command in plan.setup:
        python(command, folder)
    return json.loads(python(plan.tuning, folder)) if plan.tuning else plan.notice


def measure(plan: Comparison, folder: Path, repeats: int) -> tuple[dict[str, list[Run]], float]:
    """The runs of each side, and the best matrix-product rate seen between them."""
    work = {
        side.name: json.loads(python([HERE / "operations.py", *side.work], folder))
        for side in plan.sides
    }
    runs, product_rates = defaultdict(list), []
    for repeat in range(1, repeats + 1):
        product_rates.append(float(python([HERE / "machine.py"], folder)))
        tell(f"{repeat}/{repeats} matrix product: {product_rates[-1] / 1e9:.0f} GFLOP/s")
        for side in plan.sides:
            figures = json.loads(python(side.command, folder, side.environment))
            memory = figures["peak_memory_mb"] / 1024
            own = work[side.name]
            sampled = own.get("per_completion_token", 0) * figures.get("completion_tokens", 0)
            run = Run(seconds(figures), own["count"], own["operations"] + sampled, memory)
            runs[side.name].append(run)
            tell(
                f"{repeat}/{repeats} {side.name}: {run.count} in {run.seconds:.2f} s, "
                f"{run.rate:.2f}/s, {memory:.2f} GB"
            )
    return runs, max(product_rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder described in docs/development.md")
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    results, notes, best = [], [], 0.0
    for workload in arguments.only or WORKLOADS:
        plan = comparison(workload)
        tell(f"Preparing {workload}.")
        with tempfile.TemporaryDirectory() as name:
            write_slices(arguments.data, Path(name))
            if note := prepare(plan, Path(name)):
                notes.append(note)
                tell(note)
            runs, product_rate = measure(plan, Path(name), arguments.repeats)
        results += [(line, runs) for line in plan.lines]
        best = max(best, product_rate)

    print(HEADER, *(table_row(line, runs, best) for line, runs in results), "", sep="\n")
    machine = f"{processor()}; best float32 matrix product {best / 1e9:.0f} GFLOP/s"
    for note in (machine, f"Medians of {arguments.repeats} run(s)", versions(), *notes):
        print(f"- {note}")


if __name__ == "__main__":
    main()
