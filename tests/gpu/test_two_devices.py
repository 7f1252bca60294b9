"""Real `fleetrun` jobs in bf16 on several devices, held to one device."""

import os
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import paddle
import pytest

import wenxin_appzoo as wenxin
from tests.experts import MOE, write_experts
from tests.gpu import simulator
from tests.gpu.support import ON_DEVICE
from tests.language import write_language_tasks
from tests.parallel.layouts import JOB, LORA, RECOMPUTE, ROUTER_LOSSES, layout, set_up_experts
from tests.support import ROOT, curve, shell, write

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("precision", ["bf16"], indirect=True)]
SETTINGS = [
    *(ON_DEVICE, "trainer.precision=bf16", "trainer.max_steps=4", "trainer.eval_steps=4"),
    "dataset_reader.train_reader.config.batch_size=1",
    "model.optimization.learning_rate=1e-3",
]
# The layout; the collective that it lives by; how many of the two blocks a rank runs.
LAYOUTS = {
    "dp": (layout(2), "all_reduce", 2),
    "zero3": (layout(2, sharding_stage=3), "all_gather", 2),
    "tp": (layout(tp_size=2), "all_reduce", 2),
    "pp": (layout(pp_size=2), "send", 1),
}


def two_devices(count=2):
    """The variables of a job that has them."""
    if simulator.current():
        return simulator.environment(os.environ["SIMULATOR_DEVICE"], devices=count)
    if paddle.device.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")
    return {"PYTHONPATH": str(ROOT)}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_follows_one_devices_curve(here, decoder, name, precision):
    (_, *overrides), collective, blocks = LAYOUTS[name]
    write_language_tasks(here, decoder)
    launch = "fleetrun", "--devices", "0,1", "--log_dir", "log", Path(__file__).with_name("rank.py")
    shell(*launch, "sft.json", *SETTINGS, *overrides, timeout=240, **two_devices())
    wenxin.train("sft.json", [*SETTINGS, *layout()[1:], "trainer.output_path=single"])
    slack = 2e-2 if name == "tp" else 1e-3  # Each rank rounds its own part of a sum.
    for key, phase in [("loss", "train"), ("grad_norm", "train"), ("loss", "dev")]:
        assert curve("run", key, phase) == pytest.approx(curve("single", key, phase), rel=slack)

    for rank in (0, 1) if simulator.current() else ():
        ran = pickle.loads(Path(f"rank{rank}.pickle").read_bytes())
        # The second update has three rows, and the replica that runs short repeats one.
        micro_batches = 2 if name in ("dp", "zero3") else 3
        assert ran.launches("flashmask_attention", "bfloat16") == blocks * micro_batches
        assert ran.collectives(collective, "*float*") > 0


# Rounding tips a router's near ties, so in bf16 every token gets all experts.
FP32 = "trainer.precision=fp32"
ROUTED = "model.pretrained=routed", FP32
# The layouts of a job have the same `tp_size` and `pp_size`.
SPLIT_JOBS = {
    "tp": [
        (layout(tp_size=2, sequence_parallel=True), ()),
        (layout(tp_size=2, ep_size=2), (*LORA, *RECOMPUTE)),
    ],
    "cp": [(layout(cp_size=2), ()), (layout(2, ep_size=2), ()), (layout(2, ep_size=2), ROUTED)],
    "pp": [
        (layout(tp_size=2, pp_size=2, ep_size=2, offload_optimizer=True), RECOMPUTE),
        (layout(tp_size=2, pp_size=2, ep_size=2), ROUTED),
    ],
}


@pytest.mark.parametrize("name", SPLIT_JOBS)
def test_sp_cp_and_ep_follow_one_devices_curve(here, name, precision):
    set_up_experts(here, MOE | {"moe_k": MOE["moe_num_experts"]})
    write_experts(here / "routed")
    common, cases = [*SETTINGS, *ROUTER_LOSSES, "trainer.max_steps=10"], SPLIT_JOBS[name]
    runs = [
        (str(here), "sft.json", [*common, *split, *more, f"trainer.output_path=run{number}"])
        for number, ((_, *split), more) in enumerate(cases)
    ]
    ranks = cases[0][0][0]
    launch = "fleetrun", "--devices", ",".join(map(str, range(ranks))), "--log_dir", "log"
    shell(*launch, write("job.py", JOB.format(runs)), **two_devices(ranks))

    @cache
    def alone(*settings):
        folder = f"single{alone.cache_info().misses}"
        wenxin.train(
            "sft.json", [*common, *layout()[1:], *settings, f"trainer.output_path={folder}"]
        )
        return folder

    for number, (split, more) in enumerate(cases):
        for key in ("loss", "grad_norm"):
            off = apart(f"run{number}", alone(*more), key)
            # Each of two runs in bf16 may be as far from fp32 as one device's is.
            limit = 1e-4 if more is ROUTED else 2 * apart(alone(*more), alone(*more, FP32), key)
            print(f"{split[1:-1]}: {key} within {off:.1e} of {limit:.1e}")
            assert off < limit < 0.05


def apart(run, other, key):
    return np.abs(np.divide(curve(run, key), curve(other, key)) - 1).max()
