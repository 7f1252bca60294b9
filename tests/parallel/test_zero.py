"""ZeRO beside CP and EP, and under a Model of the user's, against one process."""

import numpy as np
import pytest

from tests.parallel.layouts import (
    LORA,
    RECOMPUTE,
    ROUTER_LOSSES,
    assert_matches_one_process,
    layout,
    set_up,
    set_up_experts,
    train_alone,
    train_in_one_job,
    weights,
)
from tests.support import checkpoint, write

pytestmark = [pytest.mark.slow, pytest.mark.long]

# The network runs twice, and one matrix's gradient is complete long after its block's are.
OWN_MODEL = """
import wenxin_appzoo as wenxin

@wenxin.register
class Penalized(wenxin.Model.by_name("Sft")):
    def run(self, batch):
        penalty = self.network.blocks[1].qkv.weight.square().mean()
        for _ in range(200):
            penalty = penalty * 1.001
        return (super().run(batch) + super().run(batch)) / 2 - penalty
"""


RUNS = {
    "dense": (set_up, RECOMPUTE),
    "experts": (set_up_experts, ROUTER_LOSSES),
    "adapted experts": (set_up_experts, [*ROUTER_LOSSES, *LORA, *RECOMPUTE]),
    "own": (set_up, ['imports=["penalized"]', "model.type=Penalized"]),
}
JOBS = {
    "2 ranks": [
        ("dense", layout(cp_size=2, sharding_stage=3)),
        ("experts", layout(cp_size=2, sharding_stage=2)),
        ("experts", layout(2, ep_size=2, sharding_stage=3)),
        ("own", layout(2)),
        ("own", layout(2, sharding_stage=2)),
    ],
    "4 ranks": [
        ("experts", layout(4, ep_size=2, sharding_stage=2)),
        ("adapted experts", layout(2, cp_size=2, ep_size=2, sharding_stage=3)),
    ],
}


@pytest.mark.parametrize("job", JOBS)
def test_a_layout_matches_one_process_and_resumes_exactly(here, monkeypatch, own_classes, job):
    write("penalized.py", OWN_MODEL)
    monkeypatch.syspath_prepend(here)
    runs = []
    for number, (name, (_, *split)) in enumerate(JOBS[job]):
        prepare, settings = RUNS[name]
        if not (folder := here / name).exists():
            folder.mkdir()
            monkeypatch.chdir(folder)
            prepare(folder)
            train_alone("sft.json", *settings)
        runs.append((folder, "sft.json", [*split, *settings, f"trainer.output_path=run{number}"]))
    first, config, settings = runs[0]
    again = f"trainer.load_checkpoint={checkpoint('run0', 5)}", "trainer.output_path=again"
    monkeypatch.chdir(here)
    train_in_one_job(JOBS[job][0][1][0], [*runs, (first, config, [*settings, *again])])
    for number, (folder, _, _) in enumerate(runs):
        monkeypatch.chdir(folder)
        assert_matches_one_process(f"run{number}")
    np.testing.assert_array_equal(weights(first / "again", 10), weights(first / "run0", 10))
