"""ERNIEKit's configs on SmolLM2, with only the model, the data and the sizes overridden."""

import math

import pytest
import transformers

from tests.erniekit import CONFIGS, TRAINING, chat, run
from tests.servers import ask, started
from tests.support import TASKS, curve

MODEL = "model_name_or_path=HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ("max_seq_len=192", "max_steps=2", "gradient_accumulation_steps=2", "max_evaluate_steps=1")


def train(capsys, name):
    data = TASKS / name.removesuffix("_lora") / "data"
    paths = f"train_dataset_path={data}/train.jsonl", f"eval_dataset_path={data}/dev.jsonl"
    return run(capsys, "train", name, MODEL, *paths, *SIZES)


@pytest.mark.parametrize("name", [name for name in TRAINING if name != "sft_lora"])
def test_the_training_configs_run(name, here, capsys):
    summary = train(capsys, name)
    assert summary["steps"] == 2 and math.isfinite(summary["dev"]["loss"])
    assert all(norm > 0 for norm in curve("output", "grad_norm"))
    # At first the policy is its reference, and dropout has yet to rise.
    assert "dpo" not in name or curve("output")[0] == pytest.approx(math.log(2), abs=1e-3)


def test_a_lora_run_exports_and_chats_as_transformers_does(here, capsys, monkeypatch):
    assert train(capsys, "sft_lora")["steps"] == 2
    merged, question = run(capsys, "export", "export", MODEL), "Name a moon of Saturn."
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    model = transformers.AutoModelForCausalLM.from_pretrained(merged, dtype="float32")
    inputs = tokenizer.apply_chat_template(
        ask(question), add_generation_prompt=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
    expected = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    with started("server", CONFIGS / "chat.yaml", f"model_name_or_path={merged}") as server:
        short = capsys, monkeypatch, server, question, "max_new_tokens=12"
        assert chat(*short)
        assert chat(*short, "temperature=0") == expected.strip()
