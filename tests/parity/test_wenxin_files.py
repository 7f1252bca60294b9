"""Wenxin's own configs, byte for byte, by the commands of its manual."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from tests.support import (
    ENCODER,
    ROOT,
    assert_same_weights,
    checkpoint,
    encoder_weights,
    last_weights,
    read,
    shared,
    shell,
    write,
)
from wenxin_appzoo.checkpoints.saved import find_model

BERT = "google-bert/bert-base-chinese"


@pytest.fixture
def zoo(here, monkeypatch):
    """Wenxin's tree, with the task folder as the working directory."""
    shell("wenxin", "init", "text_classification", "tasks/text_classification")
    (here / "models_hub").mkdir()
    for script in (ROOT / "wenxin_appzoo/models_hub").glob("*.sh"):
        shutil.copy(script, here / "models_hub")
    monkeypatch.chdir("tasks/text_classification")
    return here


def copy_files(source, target):
    for path in filter(Path.is_file, source.rglob("*")):
        copy = Path(target, path.relative_to(source))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def launch(script, name, *overrides):
    arguments = script, "--param_path", f"./examples/{name}.json", *overrides
    done = shell("fleetrun", "--log_dir", "log", *arguments, CPU_NUM="1", CUDA_VISIBLE_DEVICES="0")
    return done.stdout + done.stderr


def predictions():
    lines = Path("output/predict_result.txt").read_text(encoding="utf-8").split("\n")[:-1]
    return [(line.rpartition("\t")[0], json.loads(line.rpartition("\t")[2])) for line in lines]


@pytest.mark.slow
@pytest.mark.long
def test_the_manuals_three_files(zoo):
    copy_files(shared("compat/manual"), "examples")
    rows = shared("data/ocnli/train.tsv").read_text(encoding="utf-8").split("\n")
    for split, part in {"train": rows[1:19], "dev": rows[19:43], "test": rows[43:55]}.items():
        write(f"data/xnli/{split}/{split}.tsv", "\n".join([rows[0], *part, ""]))
    shell("sh", "download_ernie_3.0_ch.sh", "--from", BERT, cwd=zoo / "models_hub")
    name, run = "cls_ernie_3.0_xnli_ch", "output/cls_ernie_3.0_xnli_ch"

    log = launch("./run_trainer.py", name)
    for key in ("sampling_rate", "training_server", "use_fast_executor", "padding_id"):
        assert log.count(key) == 1
    trained = last_weights(run)
    start = load_file(zoo / "models_hub/ernie_3.0_ch_dir/params")
    assert not np.array_equal(
        trained["network.blocks.0.up.bias"], start["bert.encoder.layer.0.intermediate.dense.bias"]
    )

    launch(
        "./run_trainer.py",
        f"{name}_save_infer_from_ckpt",
        f"trainer.load_parameters={checkpoint(run, 9)}",
    )
    assert_same_weights(
        find_model(f"{run}/save_inference_model/inference_step_1").tensors(), trained
    )

    assert "no TensorRT" in launch("./run_infer_ernie3.py", f"{name}_infer")
    assert [row for row, _ in predictions()] == rows[19:43]
    right = [np.argmax(scores) == int(row[-1]) for row, scores in predictions()]
    assert np.mean(right) == read(f"{run}/summary.json")["dev"]["acc"]


@pytest.mark.slow
@pytest.mark.long
def test_the_upstream_task_folder(zoo):
    copy_files(shared("compat/upstream/text_classification"), ".")
    folder = zoo / "models_hub/ernie_3.0_base_ch_dir"
    sizes = {
        "vocab_size": 21128,
        "hidden_size": 32,
        "intermediate_size": 128,
        "max_position_embeddings": 512,
    }
    write(folder / "ernie_config.json", ENCODER | sizes)
    save_file(encoder_weights(ENCODER | sizes), folder / "params")
    shutil.copyfile(hf_hub_download(BERT, "vocab.txt"), folder / "vocab.txt")

    launch("./run_trainer.py", "cls_ernie_fc_ch")
    infer = "python", "run_infer.py", "--param_path", "./examples/cls_ernie_fc_ch_infer.json"
    stale = shell(*infer, check=False)
    assert stale.returncode == 2 and "inference_step_200, inference_step_250" in stale.stderr

    export = "output/cls_ernie_3.0_base_fc_ch_dy/save_inference_model/inference_step_251/"
    assert "one too high" in shell(*infer, f"inference.inference_model_path={export}").stderr
    texts = Path("data/predict_data/infer.txt").read_text(encoding="utf-8").split("\n")[:200]
    assert [text for text, _ in predictions()] == texts
