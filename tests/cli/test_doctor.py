"""`wenxin doctor` on a CPU. tests/gpu has it on a GPU."""

import ctypes
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, doctor, shell, write
from wenxin_appzoo.kernels.cpu import chosen_build

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.slow]  # Each imports Paddle anew.
compiled = pytest.mark.skipif(not chosen_build(), reason="needs the compiled kernels")


def with_modules(**sources):
    """They come before all that is installed. Each Python process runs `sitecustomize`."""
    for name, source in sources.items():
        write(f"modules/{name}.py", source)
    return {"PYTHONPATH": os.pathsep.join(["modules", str(ROOT)])}


@compiled
def test_a_sound_installation_passes_and_gives_no_secret_away():
    secrets = {"HF_TOKEN": "hunter2", "LOGNAME": "li.lei", "FLAGS_log_dir": "/data/li.lei/logs"}
    status, lines, output = doctor(PADDLE_PLACE_TYPE="cpu", **secrets)
    assert status == 0 and "hunter2" not in output and "FLAGS_log_dir=/data/USER/logs" in output
    for name in ("Dependencies", "Paddle", "Compiled attention", "Paddle Inference"):
        assert lines[name].startswith("passed")
    for name in ("Fused GPU kernels", "TensorRT"):
        assert lines[name].startswith("unavailable")


@compiled
def test_a_wrong_kernel_and_one_that_crashes_are_named_and_the_rest_still_checked():
    faults = "import os\nfrom wenxin_appzoo.kernels.cpu import chosen_build\nit = chosen_build()\n"
    faults += "it.swiglu, it.rotate = it.geglu, lambda *_: os.kill(os.getpid(), 9)\n"
    status, lines, output = doctor(PADDLE_PLACE_TYPE="cpu", **with_modules(sitecustomize=faults))
    assert status == 1 and output.endswith("Failed: Compiled activations, Compiled RoPE.\n")
    assert re.search("off by .* WENXIN_KERNELS=paddle", lines["Compiled activations"])
    assert "ended the process (Killed" in lines["Compiled RoPE"]
    assert lines["Compiled AdamW"].startswith("passed")


HIDDEN = """import importlib.util as u
find = u.find_spec
u.find_spec = lambda name, *rest: None if name == "paddle" else find(name, *rest)"""


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        ({"sitecustomize": HIDDEN}, r'pip install "paddlepaddle-gpu'),
        ({"paddle": "raise ImportError('/home/han/libcuda.so')"}, "/home/USER/libcuda.*Reinstall"),
        ({"paddle": "import os; os.kill(os.getpid(), 9)"}, "ended the process.*Install a build"),
    ],
    ids=["missing", "raises", "crashes"],
)
def test_it_helps_where_paddle_does_not_load(modules, expected):
    status, lines, output = doctor(**with_modules(**modules))
    assert status == 1 and lines["Paddle"].startswith("failed") and re.search(expected, output)
    assert lines["Dependencies"].startswith("passed") and "Device" not in lines


def test_two_builds_of_paddle_a_wrong_version_and_a_configs_absent_device_fail(task):
    for name, version in [("paddlepaddle_xpu", "3.3.0"), ("protobuf", "7.1")]:
        record = f"Name: {name}\nVersion: {version}\n"
        write(f"modules/{name}-{version}.dist-info/METADATA", record)
    Path("train.tsv").unlink()
    settings = "trainer.PADDLE_PLACE_TYPE=xpu", "trainer.parallel.dp_size=4"
    status, lines, output = doctor(task, *settings, **with_modules())
    assert status == 1
    assert f"fleetrun --nproc_per_node 4 wenxin doctor {task} {' '.join(settings)}" in output
    assert re.match(r'failed.*protobuf 7.1.*pip install "protobuf', lines["Dependencies"])
    assert re.match("failed.*overwrite each other", lines["Paddle's package"])
    assert re.match("failed.*'xpu'", lines["Device"])


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_tensorrts_library_from_pip_is_where_paddle_looks_when_its_bare_name_fails(monkeypatch):
    import paddle

    from wenxin_appzoo.inference.tensorrt import why_no_tensorrt

    write("tensorrt_libs/__init__.py", "")
    write("library.c", "int wenxin_test_symbol(void) { return 10; }")
    shell("cc", "-shared", "-fPIC", "library.c", "-o", "tensorrt_libs/libnvinfer.so.10")
    monkeypatch.setattr(paddle.inference, "get_trt_compile_version", lambda: (10, 5, 0))
    monkeypatch.syspath_prepend(Path.cwd())
    why_no_tensorrt("gpu")
    assert ctypes.CDLL(None).wenxin_test_symbol() == 10
