"""`precision: bf16` on a CPU. The switch emulates the instructions where they are missing."""

import shutil

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.experts import write_experts
from tests.language import FACTS
from tests.support import assert_same_weights, checkpoint, curve, last_weights, read, reviews
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels import cpu_bf16, dense, native
from wenxin_appzoo.networks.layers import moe

pytestmark = pytest.mark.skipif(native.library is None, reason="needs the compiled kernels")
BF16, SAVES = "trainer.precision=bf16", "trainer.save_steps=2"
LORA, EPOCHS = "model.lora.rank=4", "dataset_reader.train_reader.config.epoch=3"


@pytest.fixture(autouse=True)
def instructions(monkeypatch):
    monkeypatch.setenv("WENXIN_CPU_BF16", "1")


def train(config, name, *overrides, **options):
    return wenxin.train(config, [f"trainer.output_path={name}", *overrides], **options)


def cut_short(run, name):
    """As if it had been killed after step 2."""
    shutil.copytree(checkpoint(run, 2), checkpoint(name, 2))


@pytest.mark.usefixtures("task", "language_tasks")
@pytest.mark.parametrize(
    "run", [["task.json"], ["sft.json"], ["sft.json", LORA], ["dpo.json", LORA]]
)
def test_it_follows_fp32_and_neither_resuming_nor_checkpointing_changes_a_bit(run, said):
    config, *settings = *run, EPOCHS, SAVES
    train(config, "fp32", *settings)
    train(config, "bf16", *settings, BF16)
    assert "Running on cpu in bf16" in said()
    assert curve("bf16") != curve("fp32")
    np.testing.assert_allclose(curve("bf16"), curve("fp32"), rtol=0.02)
    train(config, "lean", *settings, BF16, "trainer.gradient_checkpointing=true")
    cut_short("bf16", "resumed")
    train(config, "resumed", *settings, resume=True)  # `auto` goes on as the run was saved.
    assert "after step 2" in said()
    for other in ("lean", "resumed"):
        assert_same_weights(last_weights(other), last_weights("bf16"))


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_other_precisions_stay_fp32_and_hear_of_bf16_unless_it_was_chosen(task, said, precision):
    train(task, "run", f"trainer.precision={precision}", "trainer.max_steps=1")
    assert read(checkpoint("run", 1) / "trainer_state.json")["precision"] == "fp32"
    assert ("Set trainer.precision to bf16" in said()) == (precision != "fp32")


def test_without_the_instructions_it_is_fp32_and_stays_so_where_it_resumes(task, said, monkeypatch):
    train(task, "fp32", "trainer.precision=fp32")
    with monkeypatch.context() as patch:
        patch.delenv("WENXIN_CPU_BF16")
        patch.setattr(native.library, "has_bf16", 0)
        train(task, "run", BF16, SAVES)
    assert "has no bf16 instructions" in said() and "Set trainer.precision" not in said()
    cut_short("run", "resumed")
    train(task, "resumed", BF16, SAVES, resume=True)
    assert "saved in fp32, and stays so" in said()
    for other in ("run", "resumed"):
        assert_same_weights(last_weights(other), last_weights("fp32"))


def test_instructions_that_multiply_wrongly_are_not_used(task, said, monkeypatch):
    monkeypatch.setattr(cpu_bf16, "fault", cpu_bf16.fault.__wrapped__)
    monkeypatch.setattr(dense, "matmul", lambda a, b: a @ b)
    train(task, "run", BF16, "trainer.max_steps=1")
    assert "came out wrong" in said() and "Running on cpu in fp32" in said()


def test_a_wrong_switch_is_named(task, monkeypatch):
    monkeypatch.setenv("WENXIN_CPU_BF16", "yes")
    with pytest.raises(wenxin.UserError, match="WENXIN_CPU_BF16 is 'yes'"):
        train(task, "run", BF16)


def test_routers_stay_fp32(language_tasks, here, monkeypatch):
    seen, softmax = [], moe.F.softmax
    monkeypatch.setattr(moe.F, "softmax", lambda x: seen.append(native.IN_BF16.get()) or softmax(x))
    train("sft.json", "run", BF16, f"model.pretrained={write_experts(here / 'moe')}")
    assert seen and not any(seen)


def test_prediction_and_generation(task, language_tasks, decoder, said, monkeypatch):
    def outputs(dtype):
        classifier, texts = wenxin.load("run", dtype=dtype), [text for text, _ in reviews(9)]
        rows = Examples.of([{"input_ids": list(prompt.encode())} for prompt in FACTS])
        logits = wenxin.load(decoder, dtype=dtype).runtime(rows)
        return np.array([row["probabilities"] for row in classifier.predict(texts)]), logits

    train(task, "run")
    wide = outputs("auto")
    assert "Set inference.dtype to bf16" in said()
    narrow = outputs("bf16")
    assert "Running on cpu in bf16" in said()
    monkeypatch.setenv("WENXIN_CPU_BF16", "0")
    for ours, exact, only_weights in zip(narrow, wide, outputs("bf16"), strict=True):
        np.testing.assert_allclose(ours, exact, atol=0.03 * np.abs(exact).max())
        assert np.abs(ours - only_weights).max() > 1e-6
