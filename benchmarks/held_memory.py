"""python held_memory.py [FOLDER] prints the resident MB that a model's block matrices take.

Without a quantized export, that is SmolLM2 in fp32.
"""

import ctypes
import gc
import sys
from pathlib import Path

from workloads import SMOLLM

from wenxin_appzoo import tune_allocator
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.common.runtime import set_up_device


def resident_mb() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def main(folder: str = SMOLLM) -> None:
    set_up_device("cpu")
    tune_allocator()
    from wenxin_appzoo.models.loading import load_trained

    saved = find_model(folder)
    model = load_trained(saved, saved.assets(), dtype="fp32")
    with_blocks = resident_mb()
    for layer in model.network.blocks.sublayers():
        vars(layer).pop("matmul", None)
        for parameter in layer.parameters():
            parameter._clear_data()
    print(with_blocks - resident_mb())


if __name__ == "__main__":
    main(*sys.argv[1:])
