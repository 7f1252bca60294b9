"""The peak memory of one rank of a large example on the simulated GPU, against `wenxin plan`.

  python benchmarks/gpu_ranks.py [EXAMPLE...] [KEY=VALUE...]

An EXAMPLE is written as sft/ernie_4.5_300b_a47b_fp8. The rank is the first of the stage that
`plan` finds fullest, and its peers are imagined. Every row has the full length; for a
vision-language model, three quarters of it are images. The peak is that of the second update,
which has one more micro-batch than the pipeline has stages. `plan` is given less its runtime.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpu_shapes import GB, measured_run, shapes_alone, write_model
from PIL import Image

import wenxin_appzoo
from tests.gpu import simulator
from wenxin_appzoo.api.planning import read_run
from wenxin_appzoo.checkpoints import weights
from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.common.runtime import load_paddle
from wenxin_appzoo.config import load_config
from wenxin_appzoo.reports.memory.activations import Tokens
from wenxin_appzoo.reports.memory.estimate import Estimator

EXAMPLES = [
    "sft/ernie_4.5_300b_a47b_fp8_32k",
    "sft/ernie_4.5_300b_a47b_full_32k",
    "sft/ernie_4.5_300b_a47b_wint8mix",
    "sft/ernie_4.5_vl_424b_a47b_32k",
    "dpo/ernie_4.5_21b_a3b_32k",
]
COLUMNS = "GPUs", "Stage", "Peak GB", "Plan", "Off by", "Whole run", "Host GB", "Plan"
_READER = "dataset_reader.train_reader.config"
_IMAGE_SIDE, _IMAGE_TOKENS = 896, 1026


def write_rows(path: Path, count: int, length: int, *, pairs: bool, sees: bool) -> None:
    """A byte is a token, and the chat template takes a few."""
    images = [str(path.with_name("image.png"))] * (3 * length // 4096 * sees)
    Image.new("RGB", (_IMAGE_SIDE, _IMAGE_SIDE)).save(path.with_name("image.png"))
    length -= 16 + _IMAGE_TOKENS * len(images)
    replies = {"chosen": "a" * length, "rejected": "b" * length}
    rest: dict[str, Any] = replies if pairs else {"output": "a" * length}
    rest |= {"images": images} if images else {}
    rows = ({"instruction": f"{row:04}", **rest} for row in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def measure(example: str, overrides: list[str], stage: int | None, folder: Path) -> list[str]:
    load_paddle()  # Which completes the simulator.
    from tests.gpu.simulator import memory
    from tests.gpu.simulator.host_arrays import uniform
    from tests.gpu.simulator.peers import imagine_peers

    task, name = example.split("/")
    os.chdir(Path(wenxin_appzoo.__file__).with_name("tasks") / task)
    path, overrides = f"examples/{name}.json", [*overrides, "trainer.device=gpu"]
    stated = load_config(path, overrides, "plan").trainer.parallel
    devices = (stated.dp_size or 1) * stated.replica_size
    overrides += [f"trainer.gradient_accumulation_steps={stated.pp_size + 1}"]
    work, setup = read_run(load_config(path, overrides, "plan"), devices)
    stages = Estimator(work).stages(setup)
    if stage is None:
        stage = stages.index(max(stages, key=lambda it: it.total))

    config = work.network.to_json()
    write_model(folder / "model", config)
    kind = {"pairs": task == "dpo", "sees": "vision_config" in config}
    write_rows(folder / "rows.jsonl", 2 * setup.global_batch, work.max_seq_len, **kind)
    (folder / "run").mkdir()
    overrides += [f"model.pretrained={folder / 'model'}", f"trainer.output_path={folder / 'run'}"]
    overrides += [f"{_READER}.data_path={folder / 'rows.jsonl'}", "dataset_reader.dev_reader=null"]
    # Only the last stage has a loss to log, or the reference's scores, which take no memory here.
    overrides += ["trainer.logging_steps=3", *["model.reference_free=true"] * (task == "dpo")]
    peers = imagine_peers(stage * devices // stated.pp_size, devices)

    def begin(tokens: int) -> None:
        peers.states = [Tokens(tokens, setup.parallel).own, work.network.hidden_size]

    def read(tensors: Any, stored: Any, shape: list[int], *_: Any, **__: Any) -> Any:
        """Going through 800 GB of holes, a piece at a time, would take minutes."""
        return uniform(shape, BFLOAT16)

    with shapes_alone(), patch.object(weights, "_read", read):
        step, whole = measured_run(path, overrides, begin)
    planned = stages[stage].total - stages[stage].runtime
    sizes = step.peak_memory, planned, whole, memory.peak_on_host(), stages[stage].offloaded
    cells = [f"{size / GB:.1f}" for size in sizes]
    off_by = f"{planned / step.peak_memory - 1:+.1%}"
    return [str(devices), str(stage), *cells[:2], off_by, *cells[2:]]


def print_row(name: str, cells: Any) -> None:
    print(name.ljust(42), *(cell.rjust(9) for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="EXAMPLE")
    parser.add_argument("--stage", type=int, help="one that begins and ends between blocks")
    parser.add_argument("--verbose", action="store_true", help="show the runs' logs")
    parser.add_argument("--only", help=argparse.SUPPRESS)  # Fleet starts once in a process.
    arguments = parser.parse_intermixed_args()
    if not arguments.only:
        print_row("Example", COLUMNS)
        variables = os.environ | simulator.environment("h100", shapes_only=True)
        for example in [word for word in arguments.words if "=" not in word] or EXAMPLES:
            command = [sys.executable, *sys.argv, "--only", example]
            if status := subprocess.run(command, env=variables).returncode:
                sys.exit(status)
        return
    if not arguments.verbose:
        logging.disable(logging.INFO)
    overrides = [word for word in arguments.words if "=" in word]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WENXIN_HOME"] = folder
        print_row(arguments.only, measure(arguments.only, overrides, arguments.stage, Path(folder)))


if __name__ == "__main__":
    main()
