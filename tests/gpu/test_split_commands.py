"""`infer` under tensor parallelism, and `doctor` on a layout, on two devices."""

from pathlib import Path

import pytest

from tests.gpu.support import DEVICE, ON_DEVICE
from tests.gpu.test_two_devices import two_devices
from tests.parallel.layouts import set_up_experts
from tests.parallel.test_doctor import DENSE, FAULTY, SPARSE, bandwidths, task
from tests.parallel.test_prediction import JOB, SAMPLED, TP, alone, case
from tests.support import read, shell, write

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("precision", ["bf16"], indirect=True)]
LAUNCH = "fleetrun", "--devices", "0,1", "--log_dir", "log"


def test_infer_splits_the_weights_and_the_cache(here, precision):
    set_up_experts(here)
    place, generation = f"inference.PADDLE_PLACE_TYPE={DEVICE}", [*SAMPLED, "seed=1"]
    cases = {
        "fp32": case("model", place, generation=generation),
        "half": case("model", place, f"inference.dtype={precision}", generation=SAMPLED),
    }
    write("cases.json", cases)
    shell(*LAUNCH, JOB, timeout=240, **two_devices())
    assert read("fp32.jsonl") == alone(*cases["fp32"])
    first, second = read("half.0.json"), read("half.1.json")
    assert first == second and 0.5 < first["share"] < 0.52
    assert first["token_bytes"] == 2 * 3 * 8 * 2  # Three blocks, and one of two KV heads of 8.


def test_doctor_passes_a_layout_within_its_precision(here, precision):
    words = task("sparse", SPARSE), ON_DEVICE, TP, "trainer.parallel.ep_size=2"
    shell(*LAUNCH, "wenxin", "doctor", *words, timeout=240, **two_devices())
    print(output := Path("log/workerlog.0").read_text())
    assert output.count(f"is allowed with {precision}") == 2 and "No check failed." in output
    assert "passed       Gradient norm in fp32" in output
    assert bandwidths(output).keys() == {"world", "tensor", "tokens", "experts"}


def test_doctor_finds_in_fp32_what_rounding_would_hide(here, precision):
    write("faulty.py", f"FACTOR = 1.2{FAULTY}")
    faulty = 'imports=["faulty.py"]', "trainer.type=Faulty", f"trainer.precision={precision}"
    words = task("dense", DENSE), ON_DEVICE, "trainer.parallel.pp_size=2", *faulty
    done = shell(*LAUNCH, "wenxin", "doctor", *words, check=False, timeout=240, **two_devices())
    print(output := Path("log/workerlog.0").read_text())
    assert done.returncode and "Failed: Each tensor's gradient in fp32." in output
