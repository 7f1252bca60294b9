"""Every config in Wenxin's task folders, byte for byte, on a tiny stand-in for each model."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from tests.forking import forked
from tests.parity.test_tasks import write_ernie_m_vocabulary
from tests.parity.test_wenxin_files import BERT, copy_files
from tests.support import ENCODER, encoder_weights, read, shared, write

# Text classification's cls_ernie_fc_ch is in test_wenxin_files.py. (task, config, rows predicted)
CONFIGS = [
    ("text_classification", "cls_bow_ch", 200),
    ("text_classification", "cls_ernie_m_1.0_base_one_sent", 200),
    ("text_matching", "mtch_bow_pairwise_ch", 500),
    ("text_matching", "mtch_ernie_fc_pointwise_ch", 500),
    ("text_matching", "mtch_ernie_pairwise_simnet_ch", 500),
    ("sequence_labeling", "seqlab_ernie_fc_ch", 24),
    ("information_extraction_many_to_many", "many_to_many_ie_relation_ernie_fc_ch", 100),
]
SIZES = {"num_hidden_layers": 1, "max_position_embeddings": 514}


def write_stand_in(folder, config_name, vocab_size):
    config = ENCODER | SIZES | {"vocab_size": vocab_size}
    write(folder / config_name, {key: config[key] for key in config if key != "model_type"})
    save_file(encoder_weights(config), folder / "params")


def set_up(root, task):
    copy_files(shared(f"compat/upstream/{task}"), root / "tasks" / task)
    forked("wenxin", "init", task.removesuffix("_many_to_many"), root / "scripts")
    for script in ("run_trainer.py", "run_infer.py"):
        shutil.copy(root / "scripts" / script, root / "tasks" / task)
    return root / "tasks" / task


def supply_ernie_m(root, folder):
    """Its data and its SentencePiece model are not in the task folder."""
    hub = root / "models_hub/ernie_m_1.0_base_dir"
    write_stand_in(hub, "ernie_m_1.0_base_config.json", 250002)
    pieces, _ = write_ernie_m_vocabulary(hub / "erniem.vocab.txt")
    shutil.copyfile(pieces, folder / "data/dict/sentencepiece.bpe.model")
    for split in ("train", "test", "predict"):
        shutil.copytree(
            folder / f"data/{split}_data", folder / f"data/{split}_data_one_sent_multilingual"
        )


@pytest.mark.parametrize(("task", "name", "rows"), CONFIGS, ids=[name for _, name, _ in CONFIGS])
@pytest.mark.long
def test_a_config_and_its_twin(here, task, name, rows):
    folder, hub = set_up(here, task), here / "models_hub/ernie_3.0_base_ch_dir"
    write_stand_in(hub, "ernie_config.json", 21128)
    shutil.copyfile(hf_hub_download(BERT, "vocab.txt"), hub / "vocab.txt")
    if "ernie_m" in name:
        supply_ernie_m(here, folder)

    def run(script, config, *overrides, **how):
        path = f"./examples/{config}.json"
        return forked("python", script, "--param_path", path, *overrides, cwd=folder, **how)

    config, summary = (
        read(folder / f"examples/{name}.json"),
        json.loads(run("run_trainer.py", name).stdout),
    )
    reader, output = (
        config["dataset_reader"]["train_reader"]["config"],
        config["trainer"]["output_path"],
    )
    report = read(folder / output / "data_report.json")["train_reader"]
    assert report["skipped"] == ("many_to_many" in name)  # One span begins at -1.
    assert summary["steps"] == reader["epoch"] * -(-report["used"] // reader["batch_size"])
    assert {"acc", "f1"} & summary["test"].keys()

    if (first := run("run_infer.py", f"{name}_infer", check=False)).returncode:
        assert first.returncode == 2 and "inference_step_" in first.stderr  # A stale path.
        run("run_infer.py", f"{name}_infer", f"inference.inference_model_path={output}")
    text = (folder / "output/predict_result.txt").read_text(encoding="utf-8")
    assert len(json.loads(text) if "many_to_many" in name else text.split("\n")[:-1]) == rows


def test_ernie_gen_is_refused_with_the_way_to_a_decoder(here):
    folder = set_up(here, "text_generation")
    for script, name in (("run_trainer.py", ""), ("run_infer.py", "_infer")):
        config = f"examples/cls_ernie_gen_infilling_ch{name}.json"
        done = forked("python", script, "--param_path", config, cwd=folder, check=False)
        assert done.returncode == 2 and "wenxin init text_generation" in done.stderr
    assert Path("scripts/examples/questions.json").is_file()


def test_no_config_is_left_out():
    found = {
        path.stem.removesuffix("_infer") for path in shared("compat/upstream").glob("*/examples/*")
    }
    assert found == {name for _, name, _ in CONFIGS} | {
        "cls_ernie_fc_ch",
        "cls_ernie_gen_infilling_ch",
    }
