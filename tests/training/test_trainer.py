"""Training runs, judged by the files that they leave."""

import math
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from visualdl import LogReader

import wenxin_appzoo as wenxin
from tests.forking import forked
from tests.support import (
    assert_same_weights,
    checkpoint,
    curve,
    encoder_weights,
    last_weights,
    read,
    reviews,
    steps_in,
    write,
    write_encoder,
)
from wenxin_appzoo.api import infer
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.models import precision
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.training import trainer

DATA = "dataset_reader.train_reader.config"
OPTIMIZATION = "model.optimization"
NO_DEV = "dataset_reader.dev_reader=null"


def train(task, name, *overrides, **options):
    return wenxin.train(task, [f"trainer.output_path={name}", *overrides], **options)


def test_a_run_learns_and_reports(task):
    summary = train(task, "run", f"{DATA}.epoch=15", "model.dropout=0", "trainer.train_log_step=25")
    assert summary == read("run/summary.json")
    assert (summary["steps"], summary["examples"]) == (60, 450)
    assert summary["tokens"] == 15 * sum(len(text) + 2 for text, _ in reviews(30))
    assert summary["dev"]["acc"] == 1 and summary["dev"]["per_class"]["bad"]["support"] == 4
    assert curve("run", "step") == [25, 50, 60]
    assert curve("run", "step", "dev") == list(range(4, 61, 4))
    assert read("run/data_report.json")["dev_reader"]["used"] == 7


def test_the_resolved_config_runs_as_it_is(task, said):
    train(task, "first")
    train("first/config.resolved.json", "second")
    assert_same_weights(last_weights("second"), last_weights("first"))
    assert "no effect" not in said()
    assert read("first/config.resolved.json")["model"]["optimization"]["beta2"] == 0.999


def test_the_seed_matters(task):
    train(task, "first")
    train(task, "second", "trainer.random_seed=1")
    assert curve("first") != curve("second")


def test_accumulation_gives_the_gradient_of_one_batch_even_when_the_last_is_short(task):
    train(task, "whole", "model.dropout=0")
    train(
        task,
        "split",
        "model.dropout=0",
        f"{DATA}.batch_size=4",
        "trainer.gradient_accumulation_steps=2",
    )
    for key in ("loss", "grad_norm"):
        assert curve("split", key) == pytest.approx(curve("whole", key), rel=1e-4)


def test_recompute_changes_nothing_with_dropout_on(task, monkeypatch):
    from wenxin_appzoo.networks.layers.encoder import EncoderBlock as Block

    calls, forward = [], Block.forward
    monkeypatch.setattr(Block, "forward", lambda *a: calls.append(1) or forward(*a))
    train(task, "plain", NO_DEV)
    plain_calls = len(calls)
    train(task, "recomputed", NO_DEV, "trainer.is_recompute=true")
    assert len(calls) == 3 * plain_calls
    assert_same_weights(last_weights("recomputed"), last_weights("plain"))


@pytest.mark.parametrize(
    ("scheduler", "shares"),
    [
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0, 0.5, 1, 0.85355, 0.5, 0.14645]),
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear_from_start", [0, 0.5, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
    ],
)
def test_schedules(task, scheduler, shares):
    settings = f"{OPTIMIZATION}.lr_scheduler={scheduler}", f"{OPTIMIZATION}.warmup_proportion=0.34"
    train(task, "run", NO_DEV, "trainer.max_steps=6", *settings)
    assert curve("run", "learning_rate") == pytest.approx([3e-3 * s for s in shares], rel=1e-4)


def test_layer_decay_scales_each_depth(task):
    """Adam's first step moves each weight by the rate itself."""
    one_step = "trainer.max_steps=1", f"{OPTIMIZATION}.weight_decay=0"
    train(task, "start", *one_step, f"{OPTIMIZATION}.learning_rate=0")
    train(task, "run", *one_step, f"{OPTIMIZATION}.layer_decay_ratio=0.5")
    start, end = last_weights("start"), last_weights("run")
    for layer, share in {
        "network.embeddings.word": 1 / 16,
        "network.blocks.0.up": 1 / 8,
        "network.blocks.1.up": 1 / 4,
        "classifier": 1,
    }.items():
        moved = np.abs(end[f"{layer}.weight"] - start[f"{layer}.weight"]).max()
        assert moved == pytest.approx(3e-3 * share, rel=1e-2)


def scripted_accuracy(monkeypatch, by_step):
    score = trainer.Trainer.score
    monkeypatch.setattr(
        trainer.Trainer,
        "score",
        lambda self, *a: score(self, *a) | {"acc": by_step.get(self.state.step, 0.0)},
    )


@pytest.mark.parametrize(
    ("overrides", "kept"),
    [
        ([], [3, 10]),
        (["trainer.save_model_step=2"], [2, 3, 4, 6, 8, 10]),
        (["trainer.save_model_step=1", "trainer.save_total_limit=3"], [3, 9, 10]),
        (["trainer.save_model_step=1", "trainer.save_total_limit=1"], [3, 10]),
        (["trainer.early_stopping_patience=2"], [3, 5]),
    ],
)
def test_which_checkpoints_stay(task, monkeypatch, said, overrides, kept):
    scripted_accuracy(monkeypatch, {1: 0.5, 2: 0.6, 3: 0.9, 4: 0.8})
    summary = train(task, "run", "trainer.max_steps=10", "trainer.eval_step=1", *overrides)
    assert steps_in("run") == kept
    assert (summary["steps"], summary["best"]) == (kept[-1], {"step": 3, "acc": 0.9})
    wenxin.load("run")
    assert f"Using {checkpoint('run', 3)}" in said()


def test_the_best_loss_is_the_lowest(task):
    summary = train(
        task, "run", "trainer.max_steps=8", "trainer.eval_step=1", "trainer.best_metric=loss"
    )
    assert summary["best"]["loss"] == min(curve("run", "loss", "dev"))
    with pytest.raises(UserError, match="Did you mean 'recall'"):
        train(task, "run", "trainer.best_metric=recal")
    assert not Path("run/previous").exists()


@pytest.mark.parametrize("step", [2, 4])
def test_a_resumed_run_equals_an_unbroken_one(task, step):
    settings = f"{DATA}.epoch=2", "trainer.save_model_step=2"
    whole = train(task, "whole", *settings)
    resumed = train(
        task, "resumed", *settings, f"trainer.load_checkpoint={checkpoint('whole', step)}"
    )
    assert_same_weights(last_weights("resumed"), last_weights("whole"))
    assert curve("resumed") == curve("whole")[step:]
    assert (resumed["tokens"], resumed["dev"]) == (whole["tokens"], whole["dev"])


def test_resume_takes_up_an_interrupted_folder(task, monkeypatch):
    settings = f"{DATA}.epoch=2", "trainer.save_model_step=2"
    train(task, "whole", *settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        update = trainer.Trainer.update
        patch.setattr(
            trainer.Trainer, "update", lambda s, *a: 1 / (s.state.step - 3) and update(s, *a)
        )
        train(task, "run", *settings)
    train(task, "run", *settings, resume=True)
    assert curve("run") == curve("whole")
    assert_same_weights(last_weights("run"), last_weights("whole"))


def test_resuming_on_other_data_or_schedule_is_refused(task):
    train(task, "run")
    with pytest.raises(UserError, match=r"number of steps \(4 -> 8\)"):
        train(task, "run", f"{DATA}.epoch=2", resume=True)
    with pytest.raises(UserError, match="dropout"):
        train(task, "run", "model.dropout=0.5", resume=True)
    write("train.tsv", [("text_a", "label"), *reviews(30, seed=5)])
    with pytest.raises(UserError, match="training data"):
        train(task, "run", resume=True)


def test_load_parameters_starts_a_new_run_from_trained_weights(task):
    first = train(task, "first", "model.dropout=0")
    second = train(
        task, "second", "trainer.load_parameters=first", f"{OPTIMIZATION}.learning_rate=1e-12"
    )
    assert second["steps"] == 4
    assert second["dev"]["loss"] == pytest.approx(first["dev"]["loss"], rel=1e-5)


def test_evaluation_alone_repeats_the_score_and_replaces_nothing(task):
    summary = train(task, "run", f"{DATA}.max_seq_len=8")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    assert wenxin.evaluate(task) == {"dev": summary["dev"]}
    alone = {"dataset_reader": {"test_reader": {"config": {"data_path": "dev.tsv"}}}}
    assert wenxin.evaluate(alone, ["trainer.load_parameters=run"]) == {"test": summary["dev"]}
    assert {path: path.read_bytes() for path in before} == before
    assert read("run/evaluations/1/summary.json")["dev"] == summary["dev"]


def test_an_untrained_head_is_never_scored(task, encoder):
    with pytest.raises(UserError, match="holds no checkpoint"):
        wenxin.evaluate(task)
    with pytest.raises(UserError, match=r"classifier\.weight"):
        wenxin.evaluate(task, [f"trainer.load_parameters={encoder}"])


def test_eval_scores_what_a_config_trained_and_not_where_it_started(task):
    first = train(task, "first")
    write("second.json", {"extends": task, "trainer": {"load_parameters": "first"}})
    second = wenxin.train("second.json")
    assert wenxin.evaluate("second.json")["dev"] == second["dev"] != first["dev"]
    assert wenxin.evaluate("second.json", ["trainer.load_parameters=first"])["dev"] == first["dev"]


def test_the_best_model_is_found_after_resuming_elsewhere_and_without_checkpoints(
    task, monkeypatch, said
):
    scripted_accuracy(monkeypatch, {1: 0.9})
    settings = "trainer.eval_step=1", "trainer.save_model_step=2"
    train(task, "first", *settings)
    resumed = f"trainer.load_checkpoint={checkpoint('first', 2)}"
    train(task, "run", *settings, resumed, "trainer.save_inference_model=true")
    assert steps_in("run", "save_inference_model") == [1, 4]
    shutil.rmtree("run/save_checkpoints")
    wenxin.load("run")
    assert "Using run/save_inference_model/inference_step_1" in said()


def test_numbers_never_stand_for_names_in_an_order_that_nobody_chose(task):
    write("dev.tsv", [("好", 1), ("差", 0)])
    with pytest.raises(UserError, match=r"dev\.tsv:1: label '1' is not one of"):
        train(task, "run")


def test_a_pair_model_does_not_take_a_label_for_the_second_text(task):
    write("train.tsv", [(text, "天", label) for text, label in reviews(8)])
    train(task, "run", NO_DEV)
    write("dev.tsv", reviews(3))
    with pytest.raises(UserError, match="the second text is a label"):
        infer(task)


def test_a_warm_up_that_never_ends_is_a_warning(task, said):
    train(task, "run", f"{OPTIMIZATION}.warmup_steps=1000")
    assert "4 steps never reach the full rate" in said()


def test_a_classifier_trains_and_exports_with_lora(task):
    train(task, "run", "model.lora={}", "trainer.save_inference_model=true")
    layers = {re.sub(r"blocks.\d.\w+.(lora_.).*", r"\1", name) for name in last_weights("run")}
    assert {name.removesuffix(".weight").removesuffix(".bias") for name in layers} == {
        *("network.lora_a", "network.lora_b", "pooler", "classifier")
    }
    adapted, merged = (
        wenxin.load(name).predict("好天")[0] for name in (checkpoint("run", 4), "run")
    )
    assert merged["probabilities"] == pytest.approx(adapted["probabilities"], abs=1e-6)


def test_a_new_run_moves_the_earlier_one_aside(task):
    train(task, "run")
    first = last_weights("run")
    train(task, "run", "trainer.max_steps=2")
    assert steps_in("run") == [2] and curve("run", "step") == [1, 2]
    assert_same_weights(last_weights("run/previous/1"), first)


def test_both_viewers_read_the_curves(task):
    train(task, "run", "trainer.event_files=null")
    events = EventAccumulator("run/events")
    events.Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(curve("run"))
    (log,) = Path("run/events").glob("vdlrecords*")
    records = LogReader(file_path=str(log)).get_data("scalar", "dev/acc")
    assert [record.value for record in records] == pytest.approx(curve("run", "acc", "dev"))


def test_a_nan_is_neither_applied_nor_saved(task, here):
    weights = encoder_weights()
    weights["bert.pooler.dense.bias"][0] = math.nan
    with pytest.raises(UserError, match="step 1 is NaN"):
        train(task, "run", f"model.pretrained={write_encoder(here / 'nan', weights=weights)}")
    assert not Path("run/save_checkpoints").exists()


def test_a_cpu_says_that_it_computes_in_fp32(task, said):
    train(task, "run", "trainer.precision=fp16")
    assert "A CPU computes in fp32" in said()


class TestLossScaling:
    """The scaler's logic, in fp32 arithmetic: a CPU has no fp16 products."""

    @pytest.fixture(autouse=True)
    def as_on_a_gpu(self, monkeypatch):
        monkeypatch.setattr(precision, "_on_cpu", lambda wanted, _: wanted.replace("auto", "fp32"))
        monkeypatch.setattr(Model, "autocast", lambda _: nullcontext())

    def scale_after(self, step):
        return read(checkpoint("run", step) / "trainer_state.json")["loss_scale"]["value"]

    def test_it_is_undone_before_clipping_and_grows(self, task):
        train(task, "plain")
        train(task, "run", "trainer.precision=fp16", f"{OPTIMIZATION}.incr_every_n_steps=2")
        assert curve("run", "grad_norm") == pytest.approx(curve("plain", "grad_norm"), rel=1e-4)
        assert self.scale_after(4) == 32768 * 4

    def test_an_overflow_skips_the_step_and_lowers_the_scale(self, task):
        train(task, "start", "trainer.max_steps=1", f"{OPTIMIZATION}.learning_rate=0")
        settings = f"{OPTIMIZATION}.init_loss_scaling=1e30", f"{OPTIMIZATION}.decr_ratio=1e-27"
        train(task, "run", "trainer.precision=fp16", "trainer.save_model_step=1", *settings)
        assert curve("run", "grad_norm")[0] is None and curve("run", "grad_norm")[1] > 0
        assert self.scale_after(1) == pytest.approx(1000)
        train(task, "skipped", "trainer.precision=fp16", "trainer.max_steps=1", *settings)
        assert_same_weights(last_weights("skipped"), last_weights("start"))

    @pytest.mark.parametrize("overflows", [1, 99])
    def test_at_a_scale_of_one_only_endless_overflows_stop_the_run(
        self, task, monkeypatch, overflows
    ):
        norms = iter([math.inf] * overflows + [1.0] * 30)
        monkeypatch.setattr(trainer.Optimizer, "step", lambda *arguments: next(norms))
        settings = "trainer.precision=fp16", f"{OPTIMIZATION}.init_loss_scaling=1"
        with pytest.raises(UserError, match="step 21 is NaN") if overflows > 1 else nullcontext():
            assert train(task, "run", NO_DEV, "trainer.max_steps=30", *settings)["steps"] == 30


@pytest.mark.parametrize("config", ["task.json", "dpo.json"])
def test_paddles_own_operations_train_alike_and_the_log_says_which_run(
    task, language_tasks, config
):
    def log(kernels):
        settings = "model.dropout=0", "trainer.max_steps=4", f"trainer.output_path=run_{kernels}"
        return forked("wenxin", "train", config, *settings, WENXIN_KERNELS=kernels).stderr

    assert "CPU kernels: compiled, portable, 1 thread" in log("portable")
    assert "CPU kernels: Paddle's own" in log("paddle")
    for key in ("loss", "grad_norm"):
        assert curve("run_paddle", key) == pytest.approx(curve("run_portable", key), rel=1e-3)


def test_a_trainer_may_score_other_rows_than_it_is_given(task, monkeypatch):
    score = trainer.Trainer.score
    monkeypatch.setattr(
        trainer.Trainer,
        "score",
        lambda self, data, batching: score(self, data.shortened(1), batching),
    )
    assert "acc" in wenxin.train(task, ["trainer.max_steps=1"])["dev"]
    assert Path("run/report.html").exists()
