"""What the benchmarks run on. python machine.py prints its best matrix product, in FLOP/s."""

import os
import platform
import re
import timeit
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from wenxin_appzoo.common.runtime import default_threads
from wenxin_appzoo.kernels.cpu import chosen_build

PACKAGES = "wenxin_appzoo paddlepaddle numpy torch transformers trl peft onnxruntime openvino"
# As Linux names them, on x86-64 and on Arm.
_BF16 = ("avx512_bf16", "amx_bf16", "bf16")
_INSTRUCTIONS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "amx_int8", "sve", "i8mm", *_BF16)


def _cpu_info(key: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^(?:{key})\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return ""


def instructions() -> list[str]:
    """Those that decide the speed of a matrix product."""
    return [name for name in _INSTRUCTIONS if name in _cpu_info("flags|Features").split()]


def has_bf16() -> bool:
    """A compiler that is too old leaves our kernels without, and so in fp32."""
    build = chosen_build()
    return bool(build and build.has_bf16) and os.environ.get("WENXIN_CPU_BF16") != "0"


def processor() -> str:
    """A virtual machine's name may leave the generation out."""
    name = _cpu_info("model name") or platform.processor() or platform.machine()
    keys = "cpu family", "model", "CPU part"
    numbers = [f"{key.split()[-1]} {value}" for key in keys if (value := _cpu_info(key))]
    return ", ".join([name, *numbers, *instructions(), f"{default_threads()} threads"])


def versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def product_rate(size: int = 3072) -> float:
    """The best of several square float32 products in NumPy."""
    left, right, out = np.random.default_rng(0).random((3, size, size), np.float32)
    with threadpool_limits(default_threads()):
        seconds = timeit.repeat(lambda: np.matmul(left, right, out=out), number=1, repeat=8)
    return 2 * size**3 / min(seconds)


if __name__ == "__main__":
    print(product_rate())
