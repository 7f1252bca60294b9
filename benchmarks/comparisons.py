"""Which programs each workload runs, and which of them are set against each other."""

import shutil
from dataclasses import replace
from pathlib import Path

from machine import has_bf16
from sides import Command, Line, Side
from workloads import CONFIGS, LONG_CONTEXT, LONG_PROMPT, MINILM, PROMPTS, SMOLLM

HERE = Path(__file__).resolve().parent
# The training peers' fastest allocator settings. The product sets its own.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}
GGUF = Path("smollm_gguf/model.gguf")
NO_BF16 = None if has_bf16() else "no bf16 instructions are to be had here"
NO_LLAMA = None if shutil.which("llama-bench") else "llama-bench is not on PATH"
_LIBRARIES = {"classify": "transformers", "sft": "trl", "dpo": "trl", "grpo": "trl"}


def wenxin(*arguments: str | Path) -> Command:
    return ["-m", "wenxin_appzoo", *arguments]


def to_gguf(dtype: str, folder: str | Path = GGUF.parent) -> Command:
    return wenxin("export", SMOLLM, "--format", "gguf", "--dtype", dtype, "--to", folder)


def _train(config: str, *overrides: str) -> Command:
    return wenxin("train", CONFIGS / f"{config}.json", *overrides)


def _trainers(workload: str, label: str = "", ours: str = "", theirs: str = "") -> Line:
    """`ours` is an override and `theirs` a flag of peers.py, which `label` names."""
    data = f"{workload}.{'tsv' if workload == 'classify' else 'json'}"
    peer: Command = [HERE / "peers.py", workload, data, *theirs.split()]
    return Line(
        Side(workload + label, _train(workload, *ours.split()), [workload]),
        Side(_LIBRARIES[workload] + label, peer, [workload], ALLOCATOR),
        {"dpo": "pairs/s", "grpo": "completions/s"}.get(workload, "rows/s"),
    )


def _training(workload: str) -> list[Line]:
    fp32 = _trainers(workload)
    bf16 = _trainers(workload, ", bf16", "trainer.precision=bf16", "--bf16")
    name, paddle = f"{workload}, without compiled kernels", {"WENXIN_KERNELS": "paddle"}
    return [
        fp32,
        replace(fp32, ours=replace(fp32.ours, name=name, environment=paddle)),
        replace(bf16, ours=replace(bf16.ours, missing=NO_BF16)),
    ]


def _checkpointing(workload: str) -> Line:
    """The peer has the default allocator, since its fastest one never gives memory back."""
    settings = "trainer.gradient_checkpointing=true", "--gradient-checkpointing"
    line = _trainers(workload, ", gradient checkpointing", *settings)
    peer = replace(line.peer, name=f"{_LIBRARIES[workload]}, {line.ours.name}", environment={})
    return Line(line.ours, peer, unit=None)


def _prediction() -> list[Line]:
    def ours(name: str, *arguments: str, then: Command | None = None) -> Side:
        setup = [_train("predict"), *([then] if then else [])]
        return Side(name, [HERE / "ours.py", "predict", *arguments], ["predict"], setup=setup)

    def peer(name: str, script: str, precision: str) -> Side:
        run, tune = ([HERE / script, job, precision] for job in ("run", "tune"))
        return Side(name, run, ["predict"], setup=[[HERE / "onnx_files.py"]], tuning=tune)

    to_int8 = wenxin("quantize", "output/predict", "--method=int8", "--to=int8")
    int8 = ours("predict, int8", "auto", "int8", then=to_int8)
    bf16 = replace(ours("predict, bf16", "auto", "output/predict", "bf16"), missing=NO_BF16)
    onnx = peer("onnxruntime", "peer_onnx.py", "fp32")
    return [
        Line(ours("predict"), onnx),
        Line(ours("predict, static graph", "graph"), onnx),
        Line(int8, peer("onnxruntime, dynamic int8", "peer_onnx.py", "int8")),
        Line(bf16, peer("OpenVINO, bf16", "peer_openvino.py", "bf16")),
    ]


def _embedding(workload: str, ours: Command, job: Command, unit: str) -> list[Line]:
    peer = Side("sentence-transformers", [HERE / "peer_embedding.py", *job], [workload], ALLOCATOR)
    return [Line(Side(workload, ours, [workload]), peer, unit)]


def _llama(label: str, work: list[str], *dtypes: str) -> Side:
    """It reads the file that it is fastest with."""
    files = ",".join(f"{dtype}/model.gguf" for dtype in dtypes)
    run, tune = ([HERE / "peer_llama.py", job, files, work[0]] for job in ("run", "tune"))
    setup = [to_gguf(dtype, dtype) for dtype in dtypes]
    return Side(f"llama.cpp, {label}", run, work, setup=setup, tuning=tune, missing=NO_LLAMA)


def _generation() -> list[Line]:
    one, many = ["generate", "1"], ["generate", str(len(PROMPTS))]

    def ours(label: str, model: str, *setup: Command) -> Side:
        return Side(f"generate, {label}", [HERE / "ours.py", *one, model], one, setup=[*setup])

    tune, merge = _train("adapter"), wenxin("export", "adapter", "--dtype=bf16", "--to=merged")
    round_off = wenxin("quantize", SMOLLM, "--method=wint8", "--to=wint8")
    full = ours("F32", "full_floats", [HERE / "full_floats.py", "full_floats"])
    half, half_peer = ours("16 bits", SMOLLM), _llama("16 bits", one, "f16", "bf16")
    pairs = [
        (full, _llama("F32", one, "f32")),
        (half, half_peer),
        (ours("a LoRA adapter on 16 bits", "adapter", tune), half_peer),
        (ours("a merged 16-bit export", "merged", tune, merge), half_peer),
        (Side(f"generate, {len(PROMPTS)} prompts at once", [HERE / "ours.py", *many], many), half),
        (ours("8 bits", "wint8", round_off), _llama("Q8_0", one, "q8_0")),
    ]
    return [Line(*pair, "tokens/s") for pair in pairs]


def _context(case: str, name: str) -> Line:
    ours = Side(name, [HERE / "ours.py", case], [case])
    return Line(ours, _llama(name, [case], "f16", "bf16"), "tokens/s")


def _lookup(task: str) -> Line:
    on, off = (
        Side(f"{task}, {label} prompt lookup", [HERE / "ours.py", "lookup", task, tokens], [])
        for label, tokens in (("with", "10"), ("without", "0"))
    )
    return Line(on, off, "tokens/s", same_text=True)


WORKLOADS = {
    "classify": _training("classify"),
    "sft": _training("sft"),
    "dpo": [_trainers("dpo")],
    "predict": _prediction(),
    "generate": _generation(),
    "context": [
        _context("prefill", f"a prompt of {LONG_PROMPT:,} tokens"),
        _context("decode", f"decoding after {LONG_CONTEXT:,} tokens"),
    ],
    "lookup": [_lookup("rewriting"), _lookup("story")],
    "memory": [_checkpointing(workload) for workload in ("classify", "sft", "dpo")],
    "grpo": [_trainers("grpo")],
    "embed": _embedding("embed", [HERE / "ours.py", "embed"], ["encode"], "rows/s"),
    "embed_training": _embedding(
        "embed_training", _train("embed_training"), ["train", MINILM, "pairs.csv"], "pairs/s"
    ),
}
