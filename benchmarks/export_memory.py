"""What `wenxin export` adds to its process's memory, for SmolLM2 from a two-rank checkpoint.

python benchmarks/export_memory.py DATA [LAYOUT [FLAGS...]], as in `pp_size=2 "--dtype bf16"`

It is the command's peak, less what it held when it first opened the checkpoint's tensors, with
Paddle loaded. A megabyte is a million bytes. Linux only.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slices import write_slices
from workloads import CONFIGS

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.cli import main as wenxin

FLAGS = "--format huggingface", "--dtype bf16", "--format gguf"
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
    if opened:
        Path("memory.json").write_text(json.dumps([opened[0], megabytes("VmHWM")]))


def measured(launcher: list[str], *command: object) -> list[float]:
    subprocess.run([*launcher, SCRIPT, "measure", *command], check=True, stdout=sys.stderr)
    return json.loads(Path("memory.json").read_text())


def main(data: str, layout: str = "sharding_stage=3", *flags: str) -> None:
    status = subprocess.run([sys.executable, "-c", BARE], capture_output=True, text=True).stdout
    bare, slices = megabytes("VmRSS", status), Path(data).resolve()
    launch = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    settings = "trainer.max_steps=1", "trainer.save_inference_model=true"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_slices(slices, Path(folder))
        config = CONFIGS / "full.json"
        before, peak = measured(launch, "train", config, *settings, f"trainer.parallel.{layout}")
        print(f"Rank 0 trained in {peak:.0f} MB, and held {before:.0f} MB as its export began.")
        print(f"A process that only imports Paddle holds {bare:.0f} MB.\n")
        print("| Export | Before | Peak | Added | Above `import paddle` | Seconds |")
        print("|---|---|---|---|---|---|")
        for number, own in enumerate(flags or FLAGS):
            command = "export", "output", "--to", f"export{number}", *own.split()
            start = time.perf_counter()
            before, peak = measured([sys.executable], *command)
            sizes = (f"{size:.0f} MB" for size in (before, peak, peak - before, peak - bare))
            print(f"| `{own}`", *sizes, f"{time.perf_counter() - start:.0f} |", sep=" | ")
        os.chdir(slices)


if __name__ == "__main__":
    measure(*sys.argv[2:]) if sys.argv[1] == "measure" else main(*sys.argv[1:])
