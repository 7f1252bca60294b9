"""The options that carry ERNIEKit's meanings, in our own configs."""

import math

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.language import FACTS, write_rows
from tests.support import assert_same_weights, checkpoint, curve, last_weights, steps_in
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.config import load_config
from wenxin_appzoo.kernels.causal import SharedPrefix

pytestmark = pytest.mark.usefixtures("language_tasks")

DATA, OPTIMIZATION = "dataset_reader.train_reader.config", "model.optimization"
NO_DEV = "dataset_reader.dev_reader=null"


def train(name, *overrides):
    return wenxin.train("sft.json", [f"trainer.output_path={name}", *overrides])


def rows(task, *overrides):
    inputs = find_inputs(load_config(f"{task}.json", overrides, "train"), resume=False)
    return inputs.readers["train"].load(inputs.assets), inputs.assets.tokenizer


def test_linear_layer_decay():
    """Adam's first step moves each weight by the rate itself."""
    one_step = NO_DEV, "trainer.max_steps=1", f"{OPTIMIZATION}.weight_decay=0"
    train("start", *one_step, f"{OPTIMIZATION}.learning_rate=0")
    train("run", *one_step, f"{OPTIMIZATION}.layer_decay_floor=0.2")
    start, end = last_weights("start"), last_weights("run")
    depths = {"embeddings.word": 0, "blocks.0.down": 0, "blocks.1.down": 1, "norm": 4}
    for layer, depth in depths.items():
        name = f"network.{layer}.weight"
        moved = np.abs(end[name] - start[name]).max()
        assert moved == pytest.approx(1e-2 * (0.2 + 0.8 * depth / 4), rel=1e-2)


def test_graded_dropout_rises_with_depth_and_step_and_spares_evaluation(monkeypatch, said):
    rates, attend = [], SharedPrefix.attend

    def noting(self, qkv, heads, dropout, layer):
        rates.append(dropout)
        return attend(self, qkv, heads, dropout, layer)

    monkeypatch.setattr(SharedPrefix, "attend", noting)
    graded = f"{OPTIMIZATION}.graded_dropout=0.4", f"{OPTIMIZATION}.dropout_warmup_steps=2"
    train("run", *graded, "trainer.max_steps=4", "trainer.eval_step=4")
    check, *steps, evaluation = np.reshape(rates, (-1, 2)).tolist()
    assert (check, steps, evaluation) == ([0, 0], [[0, 0], [0, 0.1], [0, 0.2], [0, 0.2]], [0, 0])
    rates.clear()
    train("plain", *graded, "trainer.max_steps=4", "model.dropout=0")
    assert not any(rates) and "graded_dropout: model.dropout overrides" in said()


def test_the_rate_stays_at_its_floor_after_decay_steps():
    cosine = '{"lr_scheduler": "cosine", "learning_rate": 3e-3, "min_lr": 1e-3, "decay_steps": 2}'
    train("run", NO_DEV, "trainer.max_steps=4", f"{OPTIMIZATION}={cosine}")
    assert curve("run", "learning_rate") == pytest.approx([3e-3, 2e-3, 1e-3, 1e-3])


def test_filled_updates_are_all_whole_and_resume_exactly():
    filled = (
        *(NO_DEV, f"{DATA}.batch_size=1", f"{DATA}.epoch=2", "trainer.save_each_epoch=true"),
        *("trainer.gradient_accumulation_steps=3", "trainer.fill_updates=true"),
    )
    summary = train("run", *filled)
    assert (summary["steps"], summary["examples"]) == (math.ceil(2 * len(FACTS) / 3), 15)
    assert steps_in("run") == [3, 5]
    train("resumed", *filled, f"trainer.load_checkpoint={checkpoint('run', 3)}")
    assert_same_weights(last_weights("resumed"), last_weights("run"))


def test_a_capped_evaluation_scores_the_first_rows(said):
    sizes = "trainer.max_steps=1", "dataset_reader.dev_reader.config.batch_size=1"
    whole = train("first", *sizes, "trainer.max_eval_batches=3")
    assert "rows are scored" not in said()
    longer = "dataset_reader.dev_reader.config.data_path=sft.jsonl"
    assert train("run", *sizes, longer, "trainer.max_eval_batches=3")["dev"] == whole["dev"]
    assert "Only 3 of the 7 dev rows" in said()
    blend = '[{"path": "sft.jsonl", "weight": 0}, {"path": "sft_dev.jsonl", "weight": 1}]'
    blended = f"dataset_reader.dev_reader.config.data_path={blend}"
    dev = train("run", *sizes, blended, "trainer.max_eval_batches=3")["dev"]
    assert dev.pop("loss/sft") == pytest.approx(dev["loss"]) and dev == whole["dev"]


def test_without_keep_best_the_runs_model_is_its_newest():
    worsening = f"{OPTIMIZATION}.learning_rate=0.3", "trainer.max_steps=2", "trainer.eval_step=1"
    newest = *worsening, "trainer.keep_best=false"
    summary = train("run", *newest)
    assert min(curve("run", phase="dev")) < summary["dev"]["loss"]
    assert "best" not in summary and steps_in("run") == [2]
    with pytest.raises(UserError, match="early_stopping_patience: this needs keep_best"):
        train("run", *newest, "trainer.early_stopping_patience=1")


@pytest.mark.parametrize(("newline", "asked"), [("true", "Say:\nhi"), ("false", "Say:hi")])
def test_how_alpacas_input_joins_its_instruction(newline, asked):
    write_rows("sft.jsonl", [{"instruction": "Say:", "input": "hi", "output": "hi"}])
    examples, tokenizer = rows("sft", f"{DATA}.newline_before_input={newline}")
    assert tokenizer.decode(examples["input_ids"].tolist()) == f"<s>u:{asked}</s>\n<s>a:hi"


@pytest.mark.parametrize(("masked", "scored"), [("false", "yes</s>no</s>"), ("true", "yesno")])
def test_whether_end_tokens_count_in_a_preference(masked, scored):
    write_rows("dpo.jsonl", [{"prompt": "?", "chosen": "yes", "rejected": "no"}])
    examples, tokenizer = rows("dpo", f"{DATA}.mask_out_eos_token={masked}")
    assert (
        tokenizer.decode([token for token in examples["targets"].tolist() if token >= 0]) == scored
    )
