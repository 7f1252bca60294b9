"""What quantization costs and gains: python benchmarks/quantization.py DATA FOLDER [PART ...]

The parts are methods, qat, lora, classifier and speed. Some use what `methods` and
`classifier` left in FOLDER, and the last needs the machine to itself. One of METHODS, or
Q4_K_M, is a part too, which measures only that.
"""

import json
import shutil
import statistics
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from comparisons import GGUF, HERE, to_gguf
from run import python
from slices import write_slices
from workloads import CONFIGS, NEW_TOKENS, SMOLLM

CALIBRATED = ["--calibration-data", "web_train.jsonl"]
METHODS = {
    "wint8": ["--method", "wint8"],
    "wint4": ["--method", "wint4", *CALIBRATED],
    "wint4-mixed": ["--method", "wint4", *CALIBRATED, "--bits", "6.16"],  # Q4_K_M has 6.165.
    "wint4-plain": ["--method", "wint4", "--plain-rounding"],
    "nf4": ["--method", "nf4"],
    "fp8": ["--method", "fp8", *CALIBRATED],
}
SCORED = ["--data", "web_test.jsonl", "--max-loss", "1000"]
REPEATS = 3


def wenxin(folder: Path, *arguments: str | Path) -> dict[str, Any]:
    return json.loads(python(["-m", "wenxin_appzoo", *arguments], folder))


def methods(folder: Path) -> None:
    print("Blocks in float32:", python([HERE / "held_memory.py"], folder).strip(), "MB")
    for name in METHODS:
        method(name, folder)
    q4_k_m(folder)


def method(name: str, folder: Path) -> None:
    result = wenxin(folder, "quantize", SMOLLM, *METHODS[name], *SCORED, "--to", name)
    if name != "fp8":  # Which would keep its master weights.
        result["blocks_in_memory"] = float(python([HERE / "held_memory.py", name], folder))
    print(name, result, flush=True)


def q4_k_m(folder: Path) -> None:
    if not all(map(shutil.which, ("llama-imatrix", "llama-quantize"))):
        print("Q4_K_M is not measured: it needs llama-imatrix and llama-quantize on PATH.")
        return
    result = python([HERE / "peer_q4_k_m.py", CALIBRATED[1], SCORED[1]], folder)
    print("Q4_K_M", json.loads(result), flush=True)


def qat(folder: Path) -> None:
    config, aware = CONFIGS / "web.json", ["model.quantization.type=fp8", "trainer.output_path=qat"]
    for settings in ([], aware):
        print(*settings, wenxin(folder, "train", config, *settings), flush=True)
    wenxin(folder, "quantize", "output/web", *METHODS["fp8"], "--to", "ptq")
    for model in ("output/web", "ptq", "qat/save_inference_model/inference_step_30"):
        scored = ["trainer.is_eval_dev=true", f"trainer.load_parameters={model}"]
        print(model, wenxin(folder, "eval", config, *scored), flush=True)


def lora(folder: Path) -> None:
    config = CONFIGS / "instructions.json"
    for model in (SMOLLM, "wint8"):  # Each run falls from a start of its own.
        start = ["model.lora=null", f"trainer.load_parameters={model}", "trainer.output_path=start"]
        print(model, wenxin(folder, "eval", config, *start), flush=True)
    for settings in ([], ["model.quantization.type=wint8"]):
        run = f"trainer.output_path=lora{len(settings)}"
        print(*settings, wenxin(folder, "train", config, run, *settings), flush=True)


def classifier(folder: Path) -> None:
    wenxin(folder, "train", CONFIGS / "reviews.json", "trainer.is_eval_dev=false")
    flags = ["--method", "int8", "--data", "reviews_dev.tsv", "--to", "int8"]
    print(wenxin(folder, "quantize", "output/reviews", *flags), flush=True)


def speed(folder: Path) -> None:
    generate, predict = [HERE / "ours.py", "generate", "1"], [HERE / "ours.py", "predict", "auto"]
    sides = {
        "float": (NEW_TOKENS, generate),
        **{name: (NEW_TOKENS, [*generate, name]) for name in METHODS if "plain" not in name},
        "float classifier": (256, [*predict, "output/reviews"]),
        "int8 classifier": (256, [*predict, "int8"]),
    }
    if shutil.which("llama-bench"):
        shutil.rmtree((folder / GGUF).parent, ignore_errors=True)
        python(to_gguf("q8_0"), folder)
        print(python([HERE / "peer_llama.py", "tune", GGUF], folder))
        sides = {"llama.cpp": (NEW_TOKENS, [HERE / "peer_llama.py", "run", GGUF]), **sides}
    rates = defaultdict(list)
    for _ in range(REPEATS):
        for name, (count, command) in sides.items():
            rates[name].append(count / json.loads(python(command, folder))["seconds"])
    for name, own in rates.items():
        print(f"{name}: {statistics.median(own):.1f} a second, of", *(f"{r:.1f}" for r in own))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (methods, qat, lora, classifier, speed)}
    alone = {name: partial(method, name) for name in METHODS} | {"Q4_K_M": q4_k_m}
    write_slices(Path(sys.argv[1]), Path(sys.argv[2]))
    for chosen in sys.argv[3:] or parts:
        (parts | alone)[chosen](Path(sys.argv[2]))
