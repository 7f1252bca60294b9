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

from comparisons import HERE, WORKLOADS
from machine import processor, versions
from sides import Command, Line, Side, sides_of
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


def prepare(sides: list[Side], folder: Path) -> list[str]:
    """Returns the settings that the peers have chosen."""
    for command in dict.fromkeys(tuple(command) for side in sides for command in side.setup):
        python(list(command), folder)
    return [f"{it.name}: {json.loads(python(it.tuning, folder))}" for it in sides if it.tuning]


def run_once(side: Side, work: dict[str, int] | None, folder: Path) -> Run:
    figures = json.loads(python(side.command, folder, side.environment))
    work = work or {"count": figures["count"], "operations": 0}
    sampled = work.get("per_completion_token", 0) * figures.get("completion_tokens", 0)
    memory, said = figures["peak_memory_mb"] / 1024, map(figures.get, ("text", "note"))
    return Run(seconds(figures), work["count"], work["operations"] + sampled, memory, *said)


def measure(lines: list[Line], folder: Path, repeats: int) -> tuple[dict[str, list[Run]], float]:
    """The runs of each side, and the best matrix-product rate seen between them."""
    sides, runs, product_rates = sides_of(lines), defaultdict(list), []
    works = {
        work: json.loads(python([HERE / "operations.py", *work], folder))
        for work in {tuple(side.work) for side in sides if side.work}
    }
    for repeat in range(1, repeats + 1):
        product_rates.append(float(python([HERE / "machine.py"], folder)))
        tell(f"{repeat}/{repeats} matrix product: {product_rates[-1] / 1e9:.0f} GFLOP/s")
        for side in sides:
            runs[side.name].append(run := run_once(side, works.get(tuple(side.work)), folder))
            tell(
                f"{repeat}/{repeats} {side.name}: {run.count} in {run.seconds:.2f} s, "
                f"{run.rate:.2f}/s, {run.memory_gb:.2f} GB"
            )
        for line in (line for line in lines if line.same_text):
            ours, theirs = (runs[side.name][-1].text for side in (line.ours, line.peer))
            if not ours or ours != theirs:
                sys.exit(f"{line.ours.name} wrote\n{ours!r}\nbut {line.peer.name}\n{theirs!r}")
    return runs, max(product_rates)


def show(results: list[tuple[Line, dict[str, list[Run]]]], rate: float, notes: list[str]) -> None:
    rows = [table_row(line, runs, rate) for line, runs in results]
    machine = f"{processor()}; best float32 matrix product {rate / 1e9:.0f} GFLOP/s"
    print(HEADER, *rows, "", *(f"- {note}" for note in (machine, *notes)), "", sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder described in docs/development.md")
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--row", action="append", metavar="NAME", help="as the table names it")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    chosen = {name: WORKLOADS[name] for name in arguments.only or WORKLOADS}
    names = [line.ours.name for lines in chosen.values() for line in lines]
    if not set(wanted := arguments.row or names) <= set(names):
        parser.error(f"--row takes one of: {'; '.join(names)}")

    results, best = [], 0.0
    notes = [f"Medians of {arguments.repeats} run(s); one run for memory alone", versions()]
    for workload, every in chosen.items():
        if not (lines := [line for line in every if line.ours.name in wanted]):
            continue
        tell(f"Preparing {workload}.")
        repeats = arguments.repeats if any(line.unit for line in lines) else 1
        with tempfile.TemporaryDirectory() as name:
            write_slices(arguments.data, Path(name))
            said = prepare(sides_of(lines), Path(name))
            runs, product_rate = measure(lines, Path(name), repeats)
        said += [f"{side}: {own[0].note}" for side, own in runs.items() if own[0].note]
        own_results = [(line, runs) for line in lines]
        show(own_results, product_rate, said)  # So that an interrupted run loses nothing.
        results, notes, best = results + own_results, notes + said, max(best, product_rate)
    show(results, best, notes)


if __name__ == "__main__":
    main()
