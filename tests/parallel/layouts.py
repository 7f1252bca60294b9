"""Real `fleetrun` jobs on loopback, held to one process."""

from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.experts import MOE, write_experts
from tests.language import write_decoder, write_language_tasks
from tests.retrieval import groups, retrieval_config, write_embedder
from tests.support import checkpoint, curve, dev_metric, fleetrun, shell, steps_in, write
from tests.zoo import write_lines
from wenxin_appzoo.checkpoints.pieces import open_saved

# Seven rows of differing lengths make updates of 4 and of 3 micro-batches, so in every other one
# a copy runs short. The gradient is always clipped.
SETTINGS = [
    "dataset_reader.train_reader.config.batch_size=1",
    "model.optimization.learning_rate=1e-3",
    "model.optimization.max_grad_norm=0.05",
    "model.optimization.weight_decay=0.1",
    "trainer.max_steps=10",
    "trainer.eval_step=5",
    "trainer.save_model_step=5",
]
LORA = ["model.lora.rank=4", "model.lora.lora_plus_scale=2"]
RECOMPUTE = ["trainer.is_recompute=true"]
BATCH_OF_64 = ["dataset_reader.train_reader.config.batch_size=16", "trainer.save_model_step=1"]

ROUTER_LOSSES = [f"model.experts.{name}_loss=0.1" for name in ("balance", "z", "orthogonal")]


def layout(dp=1, **keys):
    """The number of ranks, and the overrides that keep the global batch."""
    stated = [f"trainer.parallel.{key}={value}" for key, value in keys.items()]
    ranks = dp * keys.get("tp_size", 1) * keys.get("cp_size", 1) * keys.get("pp_size", 1)
    return ranks, *stated, f"trainer.gradient_accumulation_steps={4 // dp}"


def set_up(folder, **changes):
    write_language_tasks(folder, write_decoder(folder / "model", **changes))


def set_up_experts(folder, config=MOE):
    """Rows are of a few tokens, so most experts get none on some rank."""
    write_language_tasks(folder, write_experts(folder / "model", config))


def set_up_embedding(folder, write_model=write_embedder):
    """Under `BATCH_OF_64`, the second update is one micro-batch, so a rank has none."""
    train, dev = (
        write_lines("train.jsonl", groups(70, 1)),
        write_lines("dev.jsonl", groups(9, 1, 1)),
    )
    write(
        "embedding.json", retrieval_config("Embedding", write_model(folder / "model"), train, dev)
    )


def train(config, ranks, *overrides):
    if ranks == 1:
        return wenxin.train(config, [*SETTINGS, *overrides])
    return fleetrun(ranks, config, *SETTINGS, *overrides)


def train_alone(config, *overrides):
    train(config, *layout(), *overrides, "trainer.output_path=single", "trainer.save_model_step=1")


JOB = """
import os
import wenxin_appzoo as wenxin

for folder, config, overrides in {}:
    os.chdir(folder)
    wenxin.train(config, overrides)
"""


def train_in_one_job(ranks, runs):
    """Each (folder, config, overrides) in turn, since a launch costs more than a run."""
    runs = [(str(folder), config, [*SETTINGS, *overrides]) for folder, config, overrides in runs]
    script = write("job.py", JOB.format(runs))
    shell("fleetrun", "--nproc_per_node", ranks, "--log_dir", "log", script)


def assert_each_matches_one_process(ranks_and_layout, cases):
    """A case is (set_up, config, settings). Returns the folder of each."""
    (ranks, *split), runs = ranks_and_layout, []
    for number, (prepare, config, settings) in enumerate(cases):
        (folder := Path(f"case{number}").resolve()).mkdir()
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            prepare(folder)
            train_alone(config, *settings)
        runs.append((folder, config, [*split, *settings]))
    train_in_one_job(ranks, runs)
    for folder, _, _ in runs:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            print(folder.name)
            assert_matches_one_process()
    return [folder for folder, _, _ in runs]


def weights(run, step):
    tensors = open_saved(checkpoint(run, step) / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def assert_matches_one_process(run="run", start=0):
    for key in ("loss", "grad_norm"):
        assert curve(run, key) == pytest.approx(curve("single", key)[start:], rel=1e-4)
    key = dev_metric(run)
    assert curve(run, key, "dev")[-1] == pytest.approx(curve("single", key, "dev")[-1], rel=1e-4)
    assert min(curve("single", "grad_norm")) > 0.05
    # The first step has a rate of 0, so its weights are those of the start.
    moved = np.linalg.norm(weights("single", 10) - weights("single", 1))
    off = np.linalg.norm(weights(run, steps_in(run)[-1]) - weights("single", 10))
    assert off < 0.01 * moved
    assert not list(Path(run).rglob("*.partial"))
    errors = [
        np.abs(np.divide(curve(run, key), curve("single", key)[start:]) - 1).max()
        for key in ("loss", "grad_norm")
    ]
    print(f"loss within {errors[0]:.0e}, norm {errors[1]:.0e}, weights {off / moved:.0e}")


def assert_same_routing(run, single):
    for key in ("balance_loss", "z_loss", "expert_load_max", "expert_load_min"):
        for phase in ("train", "dev"):
            assert curve(run, key, phase) == pytest.approx(curve(single, key, phase), rel=1e-4)
    assert min(curve(run, "expert_load_min")) == 0
