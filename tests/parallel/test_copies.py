"""Real `fleetrun` jobs on loopback, against one process."""

from pathlib import Path

import pytest

import wenxin_appzoo as wenxin
from tests.support import (
    assert_same_weights,
    checkpoint,
    curve,
    fleetrun,
    last_weights,
    read,
    write,
)

pytestmark = pytest.mark.slow

# 30 rows make 5 micro-batches of 7, so one rank has no rows in each epoch's last update, and none
# in the evaluation. Dropout is on. A large epsilon keeps Adam from magnifying rounding noise.
SETTINGS = [
    "dataset_reader.train_reader.config.batch_size=7",
    "dataset_reader.train_reader.config.epoch=2",
    "model.optimization.epsilon=1e-4",
    "model.optimization.layer_decay_ratio=0.8",
    "model.optimization.max_grad_norm=0.2",
    "trainer.save_model_step=2",
]
ALONE = [*SETTINGS, "trainer.gradient_accumulation_steps=2"]


@pytest.mark.parametrize("sharding", [False, True])
def test_two_ranks_equal_one_process_and_resume_as_one(task, sharding):
    single = wenxin.train(task, [*ALONE, "trainer.output_path=single"])
    fleetrun(
        2,
        "--param_path",
        task,
        *SETTINGS,
        f"trainer.use_sharding={sharding}",
        "trainer.is_recompute=1",
    )
    for key in ("loss", "grad_norm", "acc"):
        assert curve("run", key) == pytest.approx(curve("single", key), rel=1e-4)
    assert curve("run", "loss", "dev") == pytest.approx(curve("single", "loss", "dev"), rel=1e-4)
    assert read("run/summary.json")["dev"]["per_class"] == single["dev"]["per_class"]
    assert read("run/summary.json")["intervals"] == single["intervals"]
    assert_same_weights(last_weights("run"), last_weights("single"), atol=1e-5)

    resumed = ["trainer.output_path=resumed", f"trainer.load_checkpoint={checkpoint('run', 2)}"]
    wenxin.train(task, [*ALONE, *resumed])
    assert_same_weights(last_weights("resumed"), last_weights("single"), atol=1e-5)


def test_three_sharded_ranks_resume_one_process_and_export(task):
    alone = [*SETTINGS, "trainer.gradient_accumulation_steps=3", "trainer.output_path=single"]
    wenxin.train(task, alone)
    resumed = f"trainer.load_checkpoint={checkpoint('single', 2)}"
    fleetrun(
        3, task, *SETTINGS, resumed, "trainer.use_sharding=1", "trainer.save_inference_model=1"
    )
    assert_same_weights(last_weights("run"), last_weights("single"), atol=1e-5)
    assert wenxin.load("run/save_inference_model/inference_step_4").predict(["好"])


def test_one_ranks_failure_ends_the_job(task):
    write(
        "failing.py",
        """
import wenxin_appzoo as wenxin

@wenxin.register
class Failing(wenxin.Trainer):
    def update(self, *arguments):
        if self.ranks.rank == 1 and self.state.step == 1:
            raise RuntimeError("rank one gives up")
        return super().update(*arguments)
""",
    )
    done = fleetrun(2, task, 'imports=["failing"]', "trainer.type=Failing", check=False)
    assert done.returncode != 0
    assert "rank one gives up" in Path("log/workerlog.1").read_text()
    others = Path("log/workerlog.0").read_text()
    assert "ERROR: Rank 1 on " in others and "ended with RuntimeError: rank one gives up" in others
    assert "Traceback" not in others
