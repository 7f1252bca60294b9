"""What `wenxin export` adds to its process's memory, for SmolLM2 from a two-rank checkpoint.

python benchmarks/export_memory.py DATA [LAYOUT [FLAGS...]], as in `pp_size=2 "--dtype bf16"`

It is the command's peak, less what it held when it first opened the checkpoint's tensors, with
Paddle loaded. Then come the peaks of `wenxin convert`. A megabyte is a million bytes. Linux only.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from slices import write_slices
from workloads import CONFIGS

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.cli import main as wenxin
from wenxin_appzoo.common.launch import is_first_rank

FLAGS = "--format huggingface", "--dtype bf16", "--format gguf"
PLATFORMS = "paddle", "mcore", "huggingface", "paddle"  # The first is the checkpoint.
SCRIPT = str(Path(__file__).resolve())
BARE = "import paddle; print(open('/proc/self/status').read())"


def megabytes(key: str, status: str = "") -> float:
    status = status or Path("/proc/self/status").read_text()
    return int(re.findall(rf"{key}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def measure(*command: str) -> None:
    """Run it here. The first rank leaves its memory at each opening of tensors, and its peak."""
    opened, tensors = [], SavedModel.tensors

    def watched(saved: SavedModel) -> object:
        if "paddle" in sys.modules and saved.manifest:
            opened.append(megabytes("VmRSS"))
        return tensors(saved)

    SavedModel.tensors = watched
    assert wenxin(list(command)) == 0
    if is_first_rank():
        Path("memory.json").write_text(json.dumps([next(iter(opened), 0), megabytes("VmHWM")]))


def measured(launcher: list[str], *command: object) -> list[float]:
    """What `measure` left, and the CPU seconds."""
    start = sum(os.times()[2:4])
    subprocess.run([*launcher, SCRIPT, "measure", *command], check=True, stdout=sys.stderr)
    return [*json.loads(Path("memory.json").read_text()), sum(os.times()[2:4]) - start]


def print_exports(flags: tuple[str, ...]) -> None:
    status = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True).stdout
    bare = megabytes("VmRSS", status)
    print(f"\n| Export | Before | Peak | Added | Above `import paddle`'s {bare:.0f} MB | CPU s |")
    print("|---|---|---|---|---|---|")
    for number, own in enumerate(flags):
        command = "export", "output", "--to", f"export{number}", *own.split()
        before, peak, seconds = measured([sys.executable], *command)
        sizes = (f"{size:.0f} MB" for size in (before, peak, peak - before, peak - bare))
        print(f"| `{own}`", *sizes, f"{seconds:.0f} |", sep=" | ")


def print_conversions() -> None:
    print("\n| Conversion | Peak | CPU s |\n|---|---|---|")
    folder = "output"
    for source, target in pairwise(PLATFORMS):
        platforms = f"--load_platform={source}", f"--save_platform={target}"
        paths = f"--load_ckpt_path={folder}", f"--save_ckpt_path=as-{target}"
        _, peak, seconds = measured([sys.executable], "convert", *platforms, *paths)
        print(f"| `{source}` to `{target}` | {peak:.0f} MB | {seconds:.1f} |")
        folder = f"as-{target}"


def main(data: str, layout: str = "sharding_stage=3", *flags: str) -> None:
    slices = Path(data).resolve()
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    settings = "trainer.max_steps=1", "trainer.save_inference_model=true"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_slices(slices, Path(folder))
        config = CONFIGS / "full.json"
        held, peak, _ = measured(launch, "train", config, *settings, f"trainer.parallel.{layout}")
        print(f"Rank 0 trained in {peak:.0f} MB, and held {held:.0f} MB as its export began.")
        print_exports(flags or FLAGS)
        print_conversions()
        os.chdir(slices)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1] == "measure" else main(*sys.argv[1:])
