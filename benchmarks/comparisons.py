"""Which programs each workload runs, and which of them are set against each other."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from workloads import CONFIGS, MINILM, PROMPTS, SMOLLM

HERE = Path(__file__).resolve().parent
WORKLOADS = ("classify", "sft", "dpo", "grpo", "predict", "generate", "embed", "embed_training")
# The training peers' best allocator settings. The product sets its own.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}

Command = list[str | Path]  # Arguments of Python.
GGUF = Path("smollm_gguf/model.gguf")


def to_gguf(dtype: str) -> Command:
    export = ["-m", "wenxin_appzoo", "export", SMOLLM]
    return [*export, "--format", "gguf", "--dtype", dtype, "--to", GGUF.parent]


@dataclass(frozen=True)
class Side:
    """A program that prints the time and peak memory of one run."""

    name: str
    command: Command
    work: list[str]  # The arguments of operations.py.
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Line:
    ours: Side
    peer: Side | None
    unit: str = "rows/s"


@dataclass(frozen=True)
class Comparison:
    """`setup` runs once, and then `tuning`, which picks the peer's settings and names them."""

    lines: list[Line]
    setup: list[Command] = field(default_factory=list)
    tuning: Command | None = None
    notice: str | None = None

    @property
    def sides(self) -> list[Side]:
        """In the order of one repeat. A side that several lines share runs once."""
        sides = (side for line in self.lines for side in (line.ours, line.peer) if side)
        return list({side.name: side for side in sides}.values())


def comparison(workload: str) -> Comparison:
    if workload == "generate":
        return _generation()
    if workload.startswith("embed"):
        return _embedding(workload)
    return _prediction() if workload == "predict" else _training(workload)


def _train(config: str) -> Command:
    return ["-m", "wenxin_appzoo", "train", CONFIGS / f"{config}.json"]


def _training(workload: str) -> Comparison:
    library, suffix = ("transformers", "tsv") if workload == "classify" else ("trl", "json")
    ours, data = Side(workload, _train(workload), [workload]), f"{workload}.{suffix}"
    peer = Side(library, [HERE / "peers.py", workload, data], [workload], ALLOCATOR)
    unit = {"dpo": "pairs/s", "grpo": "completions/s"}.get(workload, "rows/s")
    return Comparison([Line(ours, peer, unit)])


def _prediction() -> Comparison:
    default = Side("predict", [HERE / "ours.py", "predict"], ["predict"])
    graph = Side("predict, static graph", [HERE / "ours.py", "predict", "graph"], ["predict"])
    peer = Side("onnxruntime", [HERE / "peer_onnx.py", "run"], ["predict"])
    return Comparison(
        [Line(ours, peer) for ours in (default, graph)],
        setup=[_train("predict"), [HERE / "onnx_files.py"]],
        tuning=[HERE / "peer_onnx.py", "tune"],
    )


def _embedding(workload: str) -> Comparison:
    trains = workload == "embed_training"
    ours = Side(workload, _train(workload) if trains else [HERE / "ours.py", workload], [workload])
    job = ["train", MINILM, "pairs.csv"] if trains else ["encode"]
    peer = Side("sentence-transformers", [HERE / "peer_embedding.py", *job], [workload], ALLOCATOR)
    return Comparison([Line(ours, peer, "pairs/s" if trains else "rows/s")])


def _generation() -> Comparison:
    one, many = ["generate", "1"], ["generate", str(len(PROMPTS))]
    single = Side("generate", [HERE / "ours.py", *one], one)
    batch = Side(f"generate, {len(PROMPTS)} prompts at once", [HERE / "ours.py", *many], many)
    wide = Side("generate, weights that need fp32", [*single.command, "full_floats"], one)
    setup: list[Command] = [[HERE / "full_floats.py", "full_floats"]]

    def lines(peer: Side | None) -> list[Line]:
        pairs = (single, peer), (wide, peer), (batch, single)
        return [Line(ours, against, "tokens/s") for ours, against in pairs]

    if not shutil.which("llama-bench"):
        notice = "llama.cpp was skipped: llama-bench is not on PATH. Build it for this processor."
        return Comparison(lines(None), setup, notice=notice)
    peer = Side("llama.cpp", [HERE / "peer_llama.py", "run", GGUF], one)
    return Comparison(
        lines(peer),
        setup=[*setup, to_gguf("f32")],
        tuning=[HERE / "peer_llama.py", "tune", GGUF],
    )
