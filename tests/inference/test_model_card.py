"""What every export says of its model: the card, and the base's sampling defaults."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

import wenxin_appzoo as wenxin
from tests.support import checkpoint, read, reviews, write
from wenxin_appzoo.checkpoints.integrity import accept_changes

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}
SHORT = ["model.pretrained=base", "trainer.max_steps=2"]


@pytest.fixture
def base(language_tasks, decoder):
    shutil.copytree(decoder, "base")
    write(
        "base/generation_config.json", SAMPLING | {"transformers_version": "4", "pad_token_id": 9}
    )


def card(export):
    return Path(export, "README.md").read_text(encoding="utf-8")


def test_sampling_defaults_outlive_the_base_and_do_not_change_ours(base):
    wenxin.train("sft.json", SHORT)
    shutil.rmtree("base")
    first = wenxin.export("run", "first")
    assert read(first / "generation_config.json") == SAMPLING | {
        "eos_token_id": [1],
        "pad_token_id": 1,
    }
    second = wenxin.export(first, "second", "paddle")
    assert SAMPLING.items() <= read(second / "generation_config.json").items()
    model = wenxin.load(first)
    assert model.generate(["sky"] * 4) == model.generate(["sky"], temperature=0) * 4


def test_an_adapter_keeps_them_and_one_that_lacks_them_takes_its_bases(base, said):
    wenxin.train("sft.json", [*SHORT, "model.lora.rank=4"])
    adapter = wenxin.export("run", "adapter", "peft")
    assert read(adapter / "generation_config.json") == SAMPLING
    assert "quantized" not in said() + card(adapter) and "only an adapter" in card(adapter)
    (checkpoint("run", 2) / "generation_config.json").unlink()
    accept_changes(checkpoint("run", 2))
    (adapter / "generation_config.json").unlink()
    (adapter / "wenxin.json").unlink()  # It is then one of PEFT's own.
    (adapter / "checksums.xxh128").unlink()
    for name in ("run", "adapter"):
        merged = wenxin.export(name, f"{name}_merged")
        assert SAMPLING.items() <= read(merged / "generation_config.json").items()


def test_an_adapter_of_qlora_says_what_changes_on_a_float_base(base, said):
    wenxin.train("sft.json", [*SHORT, "model.lora.rank=4", "model.quantization.type=nf4"])
    for text in (card(wenxin.export("run", "adapter", "peft")), said()):
        moved = re.search(r"base quantized to nf4.* logits move by up to ([\d.]+), and", text)
        assert float(moved[1]) > 0.01


def test_the_card_has_the_base_counts_settings_and_scores_but_no_rows_or_paths(here, task, encoder):
    odd = {"good": "<b>a|b</b>", "bad": "[x](y)"}
    rows = [(text, odd[label]) for text, label in reviews(30)]
    write("train.tsv", [("text_a", "label"), *rows])
    write("dev.tsv", [("text_a", "label"), *rows[:20]])
    summary = wenxin.train(task, ["trainer.max_steps=3", "trainer.save_inference_model=true"])
    export = Path("run/save_inference_model/inference_step_3")
    text = card(export)
    assert yaml.safe_load(text.split("---\n")[1]) == {"tags": ["wenxin_appzoo", "paddle"]}
    assert f"trained from **{encoder.name}** for 3 steps" in text
    assert "| train | 30 | 30 | 0 | 0 |" in text and "| dev | 20 | 20 |" in text
    settings = json.loads(re.search(r"```json(.*)```", text, re.DOTALL)[1])
    assert (settings["learning_rate"], settings["batch_size"]) == (3e-3, 8)
    score, (low, high) = summary["dev"]["acc"], summary["intervals"]["dev"]["acc"]
    assert f"| dev | acc | {score:.4g} | {low:.4g} to {high:.4g} |" in text
    assert r"\<b\>a\|b\</b\>" in text and r"\[x\](y)" in text
    assert str(here.parent) not in text and max(rows, key=lambda row: len(row[0]))[0] not in text

    write(export / "README.md", "Mine.")
    shutil.copytree(export, "moved")
    assert "reports were not beside the model" in card(
        wenxin.export("moved", "again", "huggingface")
    )


def test_a_later_stage_names_the_first_base_and_a_moved_folder_is_no_hub_id(base):
    shutil.copytree(read("sft.json")["model"]["pretrained"], "client/secret")
    wenxin.train("sft.json", [*SHORT, "model.pretrained=client/secret"])
    wenxin.train("dpo.json", [*SHORT, "model.pretrained=run", "trainer.output_path=later"])
    shutil.rmtree("client")
    for run in ("run", "later"):
        text = card(wenxin.export(run, f"{run}-export", "huggingface"))
        assert "trained from **secret**" in text and "client" not in text
