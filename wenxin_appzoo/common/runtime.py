"""Loading Paddle, and choosing its device and threads."""

import ctypes
import gc
import importlib.util
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from wenxin_appzoo.common.allocator import spare_memory, tune_allocator
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.home import import_with_home
from wenxin_appzoo.common.log import log, root_logger_hidden
from wenxin_appzoo.common.signals import held

_NO_PADDLE = """PaddlePaddle is not installed. Install exactly one of its builds:
  CPU   pip install "paddlepaddle>=3.2.2,<3.4"     (in a clone: pip install ".[cpu]")
  GPU   pip install "paddlepaddle-gpu>=3.2.2,<3.4" \
-i https://www.paddlepaddle.org.cn/packages/stable/cu126/
  XPU and NPU builds come from the same index: https://www.paddlepaddle.org.cn/install/quick"""

# Importing Paddle, as fleetrun does before it starts us, sets the variable to 1 if unset.
_STATED_THREADS = os.environ.get("OMP_NUM_THREADS", "")
if _STATED_THREADS == "1" and ("paddle" in sys.modules or "PADDLE_TRAINER_ID" in os.environ):
    _STATED_THREADS = ""

_chosen: dict[str, int | None] = {}
_eager_guards: set[Any] = set()


class Device(NamedTuple):
    name: str  # As `gpu:0`.
    threads: int | None


class _KeepSigterm:
    """Paddle's import gives SIGTERM to its crash reporter, which prints a C++ stack and may hang.

    This import hook finds nothing. It only gets at that call before it is made, so that the handler
    is back at once. Real crashes are still reported.
    """

    def find_spec(self, *_: Any) -> None:
        core: Any = sys.modules.get("paddle.base.core")
        if hasattr(core, "init_glog"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            core.init_glog = partial(self._call, core.init_glog)

    def _call(self, init_glog: Any, program: str) -> None:
        # Unlike `signal.signal`, this works in any thread.
        sigaction, handler = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(256)
        sigaction(signal.SIGTERM, None, handler)
        init_glog(program)
        sigaction(signal.SIGTERM, handler, None)


_KEEP_SIGTERM = _KeepSigterm()


def claim_process() -> None:
    """For a command, which has no caller whose allocator and collector should be left alone."""
    _chosen["claimed"] = True


@contextmanager
def uncollected(module: str) -> Iterator[None]:
    """Around a large import, whose objects all stay. Collecting would add a quarter to its time."""
    if module in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if _chosen.get("claimed"):
            gc.freeze()  # Later collections, and the exit, then pass them over.
        gc.enable()


def allow_open_files() -> None:
    """As many as the system grants. Its usual 1024 is only where a process starts."""
    with suppress(ImportError, ValueError):  # Windows has no such limit; macOS may refuse.
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def prepare_environment() -> None:
    """Settings that Paddle and its libraries read once, as they load."""
    if os.name == "posix" and "paddle" not in sys.modules and _KEEP_SIGTERM not in sys.meta_path:
        sys.meta_path.insert(0, _KEEP_SIGTERM)
    warnings.filterwarnings("ignore", message="No ccache found")
    os.environ.setdefault("GLOG_minloglevel", "1")
    # Or ONNX Runtime reports to Microsoft as it loads, before its API can turn that off.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # Paddle's idle threads would spin for 200 ms, on the cores that our kernels need.
    os.environ.setdefault("KMP_BLOCKTIME", "0")
    cpu = _read("/proc/cpuinfo")
    if "AuthenticAMD" in cpu and " avx2" in cpu:
        # Otherwise the MKL inside Paddle runs at a third of its speed on AMD.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")


def load_paddle() -> Any:
    if "paddle" not in sys.modules and importlib.util.find_spec("paddle") is None:
        raise UserError(_NO_PADDLE)
    prepare_environment()
    # Half an import could not be repeated, as in a notebook.
    with held(overriding=False), root_logger_hidden(), uncollected("paddle"):
        paddle = import_with_home("paddle", ".cache/paddle")
    # It belongs to the importing thread. Freed as that ends, it would put the rest in static mode.
    _eager_guards.add(paddle.base.framework.global_var._functional_dygraph_context_manager)
    return paddle


def paddle_flag(name: str) -> Any:
    """None if this version or build of Paddle lacks it."""
    try:
        return load_paddle().get_flags(name)[name]
    except ValueError:
        return None


def set_up_device(place: str | None, threads: int | None = None, *, streams: bool = False) -> str:
    """Make `place`, or else the best device, Paddle's current one. Returns its kind.

    For a job that `streams` a model, memory matters more than speed.
    """
    paddle = load_paddle()
    wanted = place or os.environ.get("PADDLE_PLACE_TYPE") or None
    place = choose_device(wanted, _visible_devices(paddle))
    if place == "cpu":
        use_device(Device("cpu", threads))
        if _chosen.get("claimed"):
            (spare_memory if streams else tune_allocator)()
    else:
        # fleetrun tells each rank its device through this variable.
        index = os.environ.get(f"FLAGS_selected_{place}s", "0").split(",")[0]
        use_device(Device(f"{place}:{index}", threads))
    return place


def device_in_use() -> Device | None:
    """None until one has been set up."""
    if "threads" not in _chosen:
        return None
    return Device(sys.modules["paddle"].get_device(), _chosen["threads"])


def use_device(device: Device | None) -> None:
    if device is None:
        return
    paddle, _chosen["threads"] = sys.modules["paddle"], device.threads
    paddle.set_device(device.name)
    if device.name == "cpu":
        paddle.base.core.set_num_threads(threads_in_use())


def choose_device(wanted: str | None, devices: dict[str, int]) -> str:
    """`devices` counts the visible devices of each kind that this build of Paddle supports."""
    if wanted is None:
        return next((kind for kind, count in devices.items() if count), "cpu")
    if wanted == "cpu" or devices.get(wanted):
        return wanted
    setting = f"The device (PADDLE_PLACE_TYPE) is '{wanted}'"
    if wanted in devices:
        raise UserError(
            f"{setting}, but Paddle finds no {wanted.upper()}. Check the driver and the variable "
            "that lists visible devices, such as CUDA_VISIBLE_DEVICES, or choose 'cpu'."
        )
    if wanted == "gpu" and not devices:
        log.warning(
            "*** The device is 'gpu', but this build of Paddle is for the CPU only. "
            "RUNNING ON THE CPU, which is much slower. Install paddlepaddle-gpu to use a GPU. ***"
        )
        return "cpu"
    raise UserError(
        f"{setting}, but this build of Paddle runs on: {', '.join([*devices, 'cpu'])}. Choose one "
        "of those, or install the build for your device."
    )


def threads_in_use() -> int:
    return _chosen.get("threads") or default_threads()


def default_threads() -> int:
    """OMP_NUM_THREADS if the user set it, else this rank's share of the cores."""
    stated = _STATED_THREADS.split(",")[0]
    if stated.isdigit() and int(stated) > 0:
        return int(stated)
    return max(1, cores() // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")))


def peak_memory(device: str) -> dict[str, int]:
    """This process's peaks so far, in MB; 0 where the system does not tell."""
    if found := re.search(r"VmHWM:\s*(\d+) kB", _read("/proc/self/status")):
        host = int(found[1]) >> 10
    elif sys.platform == "darwin":
        import resource

        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20
    else:
        host = 0
    peaks = {"peak_memory_mb": host}
    if device == "gpu":
        peaks["peak_gpu_memory_mb"] = load_paddle().device.cuda.max_memory_allocated() >> 20
    return peaks


def driver_version() -> str | None:
    """That of NVIDIA's driver, on Linux."""
    found = re.search(r"\b\d+(\.\d+)+", _read("/proc/driver/nvidia/version"))
    return found[0] if found else None


@cache  # Each batch of a prediction asks.
def cores() -> int:
    """Physical cores that this process may use, within a container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    count = len({_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(count, max(1, int(quota) // int(period))) if quota.isdigit() else count


def _visible_devices(paddle: Any) -> dict[str, int]:
    devices = {}
    if paddle.is_compiled_with_cuda():
        devices["gpu"] = paddle.device.cuda.device_count()
    if paddle.is_compiled_with_xpu():
        devices["xpu"] = paddle.device.xpu.device_count()
    if paddle.is_compiled_with_custom_device("npu"):
        visible = paddle.device.get_available_custom_device() or []
        devices["npu"] = sum(name.startswith("npu") for name in visible)
    return devices


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
