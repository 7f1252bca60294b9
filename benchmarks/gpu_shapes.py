"""Memory and kernel launches of real-size models, on the simulated GPU. It does not show speed.

  python benchmarks/gpu_shapes.py [CASE...] [KEY=VALUE...]

Training is LoRA on one row of 4,096 tokens, with gradient checkpointing; the counts are those of
the second update. Generation follows a prompt of 1,024 tokens; the counts are those of one token.
KEY=VALUE overrides the training config, or with `inference.` an option of generation.
"""

import argparse
import gc
import json
import logging
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import wenxin_appzoo as wenxin
from tests.gpu import simulator
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.families import read_network_config

GB = 1 << 30
ROW, PROMPT = 4096, 1024
_COMMON = {"max_position_embeddings": 32768, "torch_dtype": "bfloat16"}
MODELS = {
    "Qwen2.5-7B": {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
    "ERNIE-4.5-21B-A3B": {
        "model_type": "ernie4_5_moe",
        "vocab_size": 103424,
        "hidden_size": 2560,
        "intermediate_size": 12288,
        "num_hidden_layers": 28,
        "num_attention_heads": 20,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "moe_num_experts": 64,
        "moe_k": 6,
        "moe_num_shared_experts": 2,
        "moe_intermediate_size": 1536,
        "moe_layer_start_index": 1,
    },
}
QWEN, ERNIE = MODELS
_EXPORT = "trainer.save_inference_model=true"
TRAINING = {
    "lora": (QWEN, []),
    "wint8": (QWEN, ["model.quantization.type=wint8", _EXPORT]),
    "nf4": (QWEN, ["model.quantization.type=nf4", _EXPORT]),
    "moe": (ERNIE, []),
}
CASES = [*TRAINING, "generate"]
COLUMNS = {
    "Case": 24,
    "Peak GB": 8,
    "Whole run": 10,
    "Plan": 6,
    "Kernels": 8,
    "Flash calls": 12,
    "To host": 8,
    "To GPU": 7,
}


@dataclass
class Result:
    name: str
    step: simulator.Record
    whole_run: int  # The peak with loading, and with the export if there is one.
    plan: float | None = None


def tensor_shapes(network: Network) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Under Hugging Face's names."""
    naming = network.namings[0]
    for name, spec in network.params.items():
        stored = naming.find(name, naming.prefixes[0])
        *leading, total = spec.shape[bool(stored.stack) :]
        for own in stored.unstacked():
            for part, width in zip(own.names, own.widths_within(total), strict=True):
                yield part, (*leading, width)[:: -1 if own.transposed else 1]


def write_model(folder: Path, config: dict[str, Any]) -> None:
    """Its bf16 weights are one hole in a sparse file, and its tokens are bytes."""
    from tests.experts import VL, write_tokenizer

    marks = {key: VL[key] for key in VL if key.endswith("token_id") and "vision_config" in config}
    write_tokenizer(folder, config)
    (folder / "config.json").write_text(json.dumps(_COMMON | config | marks | {"eos_token_id": 1}))
    header, end = {}, 0
    for tensor, shape in tensor_shapes(read_network_config(folder / "config.json")):
        start, end = end, end + 2 * math.prod(shape)
        header[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


@contextmanager
def shapes_alone() -> Iterator[None]:
    """On the host too. A fused kernel's check needs real values, as it compares them."""
    from tests.gpu.simulator.host_arrays import uniform_weights
    from wenxin_appzoo.kernels import fast_paths

    check = simulator.with_values()(fast_paths.find_fault)
    with uniform_weights(), patch.object(fast_paths, "find_fault", check):
        yield


class Measured(Exception):
    """Ends a run that will not be exported."""


def measured_run(
    config: Any, overrides: list[str], begin: Callable[[int], None] = lambda tokens: None
) -> tuple[simulator.Record, int]:
    """Its second update, and the peak of it all. `begin` is told the tokens of the first row."""
    from wenxin_appzoo.training.trainer import Trainer

    steps, update = [], Trainer.update

    def recorded(trainer: Trainer, *arguments: Any) -> dict[str, float]:
        """Not a Callback, for whose sake ZeRO would keep the weights in fp32."""
        begin(int(trainer.job.data["train"].lengths[0]))
        with simulator.record() as step:
            measured = update(trainer, *arguments)
        steps.append(step)
        if len(steps) == 2 and _EXPORT not in overrides:
            raise Measured
        return measured

    settings = ["trainer.max_steps=2", "trainer.report_to=[]", "trainer.save_inference_model=false"]
    with simulator.record() as whole, patch.object(Trainer, "update", recorded), suppress(Measured):
        wenxin.train(config, [*settings, *overrides])
    return steps[-1], whole.peak_memory


def train(case: str, overrides: list[str]) -> Result:
    model, overrides = TRAINING[case][0], [*TRAINING[case][1], *overrides]
    rows = ({"instruction": str(digit), "output": "a" * (ROW - 10)} for digit in range(2))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_path": "rows.jsonl", "batch_size": 1, "max_seq_len": ROW}
    config = {
        "dataset_reader": {"train_reader": {"config": data}},
        "model": {"type": "Sft", "pretrained": model, "lora": {"r": 8}},
        "trainer": {
            "device": "gpu",
            "output_path": case,
            "logging_steps": 1,
            "gradient_checkpointing": True,
        },
    }
    step, whole = measured_run(config, overrides)
    plan = wenxin.plan(config, overrides, memory=simulator.current().memory / GB)
    *_, runtime, total = re.search(r"^ +a device .*", plan, re.MULTILINE)[0].split()
    return Result(f"{model} {case}", step, whole, float(total) - float(runtime))


def generate(batches: list[int], options: dict[str, Any]) -> list[Result]:
    """One token's counts are the difference between a reply of three tokens and one of two."""
    with simulator.record() as loading:
        model = wenxin.load(QWEN, batch_size=max(batches), **options)
        model.generate(["Kernels are checked as they are first used."], max_new_tokens=2)
    results = []
    for batch in batches:
        records = []
        for tokens in (2, 3):
            prompts = [f"{tokens}{row:03}".ljust(PROMPT - 9, "a") for row in range(batch)]
            with simulator.record() as ran:
                model.generate(prompts, max_new_tokens=tokens)
            records.append(ran)
        token = simulator.Record(ran.counters - records[0].counters, ran.peak_memory)
        whole = max(loading.peak_memory, ran.peak_memory)
        results.append(Result(f"{QWEN} batch {batch}", token, whole))
    return results


def print_row(cells: Any) -> None:
    (first, *rest), (width, *widths) = cells, COLUMNS.values()
    print(first.ljust(width), *map(str.rjust, rest, widths), flush=True)


def report(result: Result, kernels: int) -> None:
    step = result.step
    peaks = (f"{size / GB:.1f}" for size in (step.peak_memory, result.whole_run))
    flash = step.launches("flash*") - step.launches("flash*_grad")
    counts = step.launches(), flash, step.copies("d2h"), step.copies("h2d")
    plan = f"{result.plan:.1f}" if result.plan else ""
    print_row([result.name, *peaks, plan, *(f"{count:,}" for count in counts)])
    for (name, dtype), count in step.kernels().most_common(kernels):
        print(f"{count:>12,}  {name} {dtype}")


def measure(arguments: argparse.Namespace) -> None:
    cases = [word for word in arguments.words if "=" not in word] or CASES
    settings = [word for word in arguments.words if "=" in word]
    overrides = [word for word in settings if not word.startswith("inference.")]
    pairs = (word.removeprefix("inference.").split("=", 1) for word in {*settings} - {*overrides})
    options = dict(pairs)
    for name, config in MODELS.items():
        write_model(Path(name), config)
    if not arguments.verbose:
        logging.disable(logging.INFO)
    print_row(COLUMNS)
    with shapes_alone():
        for case in cases:
            is_training = case in TRAINING
            found = [train(case, overrides)] if is_training else generate(arguments.batch, options)
            for result in found:
                report(result, arguments.kernels)
            gc.collect()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--device", default="a100", choices=simulator.DEVICES)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32], help="of generation")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the commonest")
    parser.add_argument("--verbose", action="store_true", help="show the runs' logs")
    arguments = parser.parse_intermixed_args()
    if unknown := [word for word in arguments.words if "=" not in word and word not in CASES]:
        parser.error(f"{unknown[0]} is not one of: {', '.join(CASES)}")
    if not simulator.current():
        variables = simulator.environment(arguments.device, shapes_only=True)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | variables)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Our own kernels for the CPU, where an export is checked, would not be skipped.
        os.environ.update(WENXIN_HOME=folder, WENXIN_KERNELS="paddle")
        measure(arguments)


if __name__ == "__main__":
    main()
