"""Data parallelism and ZeRO on two simulated GPUs: what is sent, and that it changes no result."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.gpu import simulator
from tests.gpu.support import ON_DEVICE
from tests.grpo import set_up_grpo
from tests.language import write_decoder, write_language_tasks
from tests.parallel.layouts import RECOMPUTE, layout, set_up_experts, weights
from tests.support import checkpoint, curve, shell, write
from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.pieces import open_saved

pytestmark = [pytest.mark.slow, pytest.mark.simulated]

RANKS, MICRO_BATCHES = 2, 2
SETTINGS = [
    *(ON_DEVICE, "trainer.precision=bf16", "trainer.max_steps=4", "trainer.eval_steps=4"),
    *("trainer.train_log_step=2", "trainer.save_model_step=2"),
    "dataset_reader.train_reader.config.batch_size=1",
    "model.optimization.learning_rate=1e-3",
]
# Bytes for each parameter, as in Rajbhandari et al. (2020), with fp32 gradients and 16-bit weights.
TEXTBOOK = {
    0: 2 * 4,  # An all-reduce, which is a reduce-scatter and an all-gather.
    1: 4 + 2,  # A reduce-scatter of the gradients, and an all-gather of the weights.
    2: 4 * MICRO_BATCHES + 2,
    3: (4 + 2 + 2) * MICRO_BATCHES,  # Weights are gathered for both passes.
}
RECIPE = [
    *("model.quantization.type=fp8", "trainer.parallel.offload_optimizer=true"),
    *(f"model.optimization.{it}_dtype=bf16" for it in ("moments", "master")),
]
EXPORTS = ["trainer.save_inference_model=true"]
FP16 = ["trainer.precision=fp16", "model.optimization.init_loss_scaling=256"]
# Each is a config, a stage, and the settings that one device gets too.
RUNS = {
    **{f"stage{n}": ("sft.json", n, [*RECOMPUTE, *EXPORTS * (n == 1)]) for n in TEXTBOOK},
    "fp16": ("sft.json", 3, [*FP16, "trainer.parallel.offload_optimizer=true"]),
    "grpo": ("grpo.json", 2, ["model.beta=0.1", "trainer.parallel.offload_optimizer=true"]),
    "recipe": ("experts/sft.json", 1, [*RECIPE, "model.experts.correction_rate=0.01"]),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its folder, and for each rank what the third step of each run did."""
    if not simulator.current():
        pytest.skip("needs the simulated GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("job"))
        set_up_grpo(folder)
        write_language_tasks(folder, write_decoder(folder / "dense"))
        set_up_experts(folder / "experts")
        runs = {
            name: (config, [*SETTINGS, *layout(RANKS, sharding_stage=stage)[1:], *settings])
            for name, (config, stage, settings) in RUNS.items()
        }
        start = f"trainer.load_checkpoint={checkpoint('stage2', 2)}"
        runs["resumed"] = "sft.json", [*runs["stage2"][1], start]
        for name, (_, settings) in runs.items():
            settings.append(f"trainer.output_path={name}")
        script = Path(__file__).with_name("sharded_rank.py")
        devices = simulator.environment(os.environ["SIMULATOR_DEVICE"], devices=RANKS)
        launch = "fleetrun", "--devices", "0,1", "--log_dir", "log"
        shell(*launch, script, write("runs.json", runs), timeout=240, **devices)
    return folder, [pickle.loads((folder / f"rank{n}.pickle").read_bytes()) for n in range(RANKS)]


def sent(ran):
    """Bytes from one rank, on a ring. The simulator counts each collective's input."""
    share = (RANKS - 1) / RANKS
    costs = {"all_reduce": 2 * share, "reduce_scatter": share, "all_gather": RANKS - 1}
    others = ran.collective_bytes() - sum(map(ran.collective_bytes, costs))
    return others + sum(cost * ran.collective_bytes(name) for name, cost in costs.items())


@pytest.mark.parametrize("stage", TEXTBOOK)
def test_an_update_sends_the_textbooks_bytes_during_its_backward_pass(job, stage):
    folder, ranks = job
    expected = TEXTBOOK[stage] * (RANKS - 1) / RANKS * weights(folder / "stage0", 4).size
    for seen in (rank[f"stage{stage}"] for rank in ranks):
        print(f"{sent(seen['step']):.0f} bytes, {sent(seen['step']) / expected:.3f} of that")
        assert 0.6 < sent(seen["step"]) / expected < 1.2
        first, last = (it.collectives("*reduce*", "float32") for it in seen["backward"])
        assert last > 0 and first == (last if stage > 1 else 0)


def test_a_step_that_logs_nothing_pickles_nothing(job):
    quiet = [name for name in RUNS if name != "grpo"]  # Its ranks exchange their completions.
    for rank in job[1]:
        assert [rank[name]["pickles"] for name in quiet] == [0] * len(quiet)
        assert rank["grpo"]["pickles"] > 0


@pytest.mark.parametrize("names", [["stage0", "stage1", "stage2", "stage3"], ["fp16"], ["grpo"]])
def test_it_follows_one_devices_curve(job, monkeypatch, names):
    monkeypatch.chdir(job[0])
    config, _, settings = RUNS[names[0]]
    single = f"single-{names[0]}"
    wenxin.train(config, [*SETTINGS, *layout()[1:], *settings, f"trainer.output_path={single}"])
    for name in names:
        for key in ("loss", "grad_norm"):
            assert curve(name, key) == pytest.approx(curve(single, key), rel=1e-3, abs=1e-6)


def test_the_fp8_recipe_follows_one_devices_curve(job, monkeypatch):
    """Each rank rounds its own slice at random, and last bits tip values over to the next code."""
    monkeypatch.chdir(job[0])
    config, _, settings = RUNS["recipe"]
    wenxin.train(config, [*SETTINGS, *layout()[1:], *settings, "trainer.output_path=single"])
    assert curve("recipe") == pytest.approx(curve("single"), rel=0.02)
    ours, alone = (weights(run, 4) - weights(run, 2) for run in ("recipe", "single"))
    assert np.corrcoef(ours, alone)[0, 1] > 0.5


def test_checkpoints_and_exports_have_the_master_weights(job):
    folder, _ = job
    saved = open_saved(checkpoint(folder / "stage1", 4) / "model.safetensors")
    exported = open_tensors(folder / "stage1/save_inference_model/inference_step_4")
    table = saved["network.embeddings.word.weight"]
    assert (table.view(np.uint32) & 0xFFFF).any()
    np.testing.assert_array_equal(exported["model.embed_tokens.weight"], table)
    np.testing.assert_array_equal(weights(folder / "resumed", 4), weights(folder / "stage2", 4))
