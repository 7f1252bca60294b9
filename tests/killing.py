"""Killing a run at random moments, and resuming it each time."""

import os
import random
import signal
import time
from pathlib import Path

from tests.forking import Fork, forked
from tests.support import (
    assert_same_weights,
    curve,
    dev_metric,
    last_weights,
    read,
    shell,
    steps_in,
)

LOG = Path("train.log")
DROPOUT = {
    "task.json": ["model.dropout=0.1"],
    "sft.json": ["model.dropout=0.1"],
    "dpo.json": ["model.lora.dropout=0.1"],
    "pretrain.json": ["model.dropout=0.1"],
}


def start(*arguments):
    LOG.unlink(missing_ok=True)
    return Fork(["wenxin", "train", *arguments], os.devnull, LOG)


def wait_until(condition, process, interval=0.0005):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, LOG.read_text()
        assert time.monotonic() < deadline
        time.sleep(interval)


def drafts():
    return set(Path("run/save_checkpoints").glob(".*.*.partial"))


def newest_step():
    saved = Path("run/save_checkpoints").glob("checkpoints_*")
    return max((int(path.name.rpartition("_")[2]) for path in saved), default=0)


def assert_kills_change_nothing(config, kills, *overrides):
    """Every other kill is aimed into a save. Returns how many left a half-written one."""
    settings = [
        *(config, *(overrides or DROPOUT[config]), f"trainer.max_steps={12 * kills + 20}"),
        *("trainer.save_model_step=3", "trainer.save_total_limit=2", "trainer.eval_step=5"),
        "model.optimization.learning_rate=1e-3",
    ]
    shell("wenxin", "train", *settings, "trainer.output_path=whole")
    rng, inside_saves = random.Random(0), 0
    for kill in range(kills):
        stale, reached = drafts(), newest_step()
        with start(*settings, "--resume") as process:
            wait_until(lambda reached=reached: newest_step() > reached, process, interval=0.005)
            if kill % 2 == 0:
                wait_until(lambda stale=stale: drafts() - stale, process)
            else:
                time.sleep(rng.uniform(0, 0.06))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        inside_saves += bool(drafts() - stale)
    assert "Resuming from" in forked("wenxin", "train", *settings, "--resume").stderr

    assert_same_weights(last_weights("run"), last_weights("whole"))
    assert curve("run") == curve("whole")
    assert curve("run", dev_metric("run"), "dev") == curve("whole", dev_metric("run"), "dev")
    assert read("run/summary.json")["best"] == read("whole/summary.json")["best"]
    assert steps_in("run") == steps_in("whole")
    return inside_saves
