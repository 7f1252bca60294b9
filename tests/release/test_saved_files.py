"""Checkpoints, adapters and exports that the release wrote load, predict the same, and resume.

The two runs with dropout need a compiled build of the kernels: Paddle's own draws other masks.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import wenxin_appzoo as wenxin
from tests.release.outcomes import LAST_STEP, checkpoint, dev_scores, history, predictions
from tests.release.saved import EXPORTS, RUNS, assert_holds
from tests.support import fleetrun

pytestmark = pytest.mark.usefixtures("project")

TWO_RANKS = [name for name, run in RUNS.items() if run["two_ranks"]]
WEIGHTS_ONLY = ("huggingface", "ernie-paddle", "peft")


def tolerance(name):
    """Where activations are rounded to 8 bits, another processor's last bit can tip one over."""
    return 2e-2 if name.endswith(("fp8", "_int8", "-int8", "-quantized")) else 1e-4


def assert_ends_with_the_release_weights(folder, name):
    expected = load_file(f"expected/{name}.safetensors")
    actual = load_file(folder / f"save_checkpoints/checkpoints_step_{LAST_STEP}/model.safetensors")
    assert actual.keys() == expected.keys()
    for key, values in expected.items():  # The last update alone moves a weight by up to 2.5e-3.
        np.testing.assert_allclose(actual[key], values, 0, tolerance(name) / 10, err_msg=key)


@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_predicts_the_same(name):
    assert_holds(predictions(f"runs/{name}", name), RUNS[name]["predictions"], tolerance(name))
    assert_holds(dev_scores(checkpoint(name), name), RUNS[name]["dev"], tolerance(name))


@pytest.mark.parametrize("name", RUNS)
def test_checkpoint_resumes_to_the_same_losses_and_weights(name, tmp_path, monkeypatch):
    """Even under `bf16`, which the release took as fp32 on a CPU."""
    monkeypatch.setenv("WENXIN_CPU_BF16", "1")
    run = shutil.copytree(f"runs/{name}", tmp_path / "run")
    settings = [f"trainer.output_path={run}", "trainer.precision=bf16"]
    wenxin.train(f"{name}.json", settings, resume=True)
    assert not (run / "previous").exists(), "the run started again"
    assert_holds(history(run), RUNS[name]["resumed"], tolerance(name))
    assert_ends_with_the_release_weights(run, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tp2", "pp2", "zero3"])
def test_two_rank_checkpoint_resumes_on_two_ranks(name, tmp_path):
    run = shutil.copytree(f"runs/{name}", tmp_path / "run")
    fleetrun(2, f"{name}.json", *RUNS[name]["two_ranks"], f"trainer.output_path={run}", "--resume")
    assert not (run / "previous").exists(), "the run started again"
    assert_holds(history(run), RUNS[name]["unbroken"])


@pytest.mark.parametrize("name", [name for name in RUNS if name not in TWO_RANKS])
def test_new_run_from_the_same_seed_has_the_same_losses(name, tmp_path):
    wenxin.train(f"{name}.json", [f"trainer.output_path={tmp_path}"])
    assert_holds(history(tmp_path), RUNS[name]["unbroken"], tolerance(name))
    assert_ends_with_the_release_weights(tmp_path, name)


@pytest.mark.parametrize("name", EXPORTS)
def test_export_predicts_the_same(name):
    export, folder = EXPORTS[name], f"exports/{name}"
    if export["format"] == "onnx":
        pytest.importorskip("onnxruntime")
    else:
        assert_holds(dev_scores(folder, export["run"]), export["dev"], tolerance(name))
    for runtime in ("eager", "graph") if export["format"] == "paddle" else ("auto",):
        found = predictions(folder, export["run"], runtime=runtime)
        assert_holds(found, export["predictions"], tolerance(name))


@pytest.mark.parametrize("name", [n for n in EXPORTS if EXPORTS[n]["format"] in WEIGHTS_ONLY])
def test_checkpoint_exports_to_the_same_tensors(name, tmp_path):
    export = EXPORTS[name]
    today = wenxin.export(f"runs/{export['run']}", tmp_path / "export", export["format"])
    for released in Path("exports", name).iterdir():
        assert (today / released.name).is_file()
        if released.suffix == ".safetensors":
            actual, expected = load_file(today / released.name), load_file(released)
            assert actual.keys() == expected.keys()
            for key, values in expected.items():
                np.testing.assert_allclose(actual[key], values, 0, 1e-6, err_msg=key)
