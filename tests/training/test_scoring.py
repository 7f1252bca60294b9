"""`trainer.scorers`, and the loss of each data set of a mix."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.feedback import write_feedback_tasks
from tests.language import FACTS, write_rows
from tests.support import assert_same_weights, checkpoint, curve, last_weights, steps_in
from wenxin_appzoo.common.errors import UserError

DATA, DEV = (f"dataset_reader.{name}_reader.config" for name in ("train", "dev"))
SCORERS = 'trainer.scorers=[{"type": "Same"}, {"type": "Length", "weight": -1}]'
SHORT = "trainer.generation.max_new_tokens=16"


@pytest.fixture(autouse=True)
def tasks(language_tasks, own_classes):
    @wenxin.register
    class Same(wenxin.Scorer):
        def score(self, completion):
            unscored = completion.columns.get("instruction") == "grass"
            return None if unscored else completion.answer == completion.reference


def test_the_scores_are_those_of_the_saved_model_and_pick_the_best(said):
    settings = f"{DATA}.epoch=20", "trainer.eval_step=10", "trainer.best_metric=same"
    summary = wenxin.train("sft.json", [SCORERS, SHORT, *settings])
    same = curve("run", "same", "dev")
    assert same[0] < 1 and summary["best"]["same"] == 1 and summary["greater_is_better"]
    assert "same: 1 of 3 dev rows are unscored" in said()
    replies = wenxin.load("run").generate(list(FACTS)[:3], max_new_tokens=16)
    assert summary["best_checkpoint"]["dev"]["length"] == pytest.approx(
        np.mean([*map(len, replies)])
    )
    assert summary["intervals"]["dev"]["same"] == pytest.approx([0.342, 1], abs=1e-3)
    page = Path("run/report.html").read_text()
    assert "白😀" in page and "unscored" in page

    wenxin.train("sft.json", [*settings[:2], "trainer.output_path=plain"])
    assert_same_weights(last_weights("run"), last_weights("plain"))


def test_a_negative_weight_makes_less_better_and_sampling_survives_a_resume():
    settings = [SCORERS, SHORT, "trainer.generation.temperature=1", "trainer.best_metric=length"]
    settings += f"{DATA}.epoch=4", "trainer.save_model_step=4"
    summary = wenxin.train("sft.json", settings)
    lengths = curve("run", "length", "dev")
    assert summary["best"]["length"] == min(lengths) < max(lengths)
    for step in steps_in("run"):
        if step > 4:
            shutil.rmtree(checkpoint("run", step))
    wenxin.train("sft.json", settings, resume=True)
    assert curve("run", "length", "dev") == lengths


def test_generated_text_stays_text_in_the_report():
    write_rows(Path("sft_dev.jsonl"), rows := [{"instruction": "<b>q", "output": "<i>"}])
    write_rows(Path("sft.jsonl"), rows)
    assert (
        wenxin.train("sft.json", [SCORERS, SHORT, f"{DATA}.epoch=40", "trainer.eval_step=40"])[
            "dev"
        ]["same"]
        == 1
    )
    page = Path("run/report.html").read_text()
    assert page.count("&lt;i&gt;") == 2 and "<i>" not in page and "<b>q" not in page


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_other_tasks_score_against_their_good_replies(here, task):
    @wenxin.register
    class IsGood(wenxin.Scorer):
        def score(self, completion):
            return completion.reference == FACTS[completion.prompt[0]["content"]]

    write_feedback_tasks(here)
    scorers = 'trainer.scorers=[{"type": "IsGood"}, {"type": "ExactMatch"}]'
    summary = wenxin.train(f"{task}.json", [scorers, SHORT, "trainer.max_eval_batches=1"])
    assert summary["dev"]["is_good"] == 1 and "highest score" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("others", "key", "value"),
    [
        ([], "trainer.generation_batch_size", 2),
        ([], "trainer.generation", '{"max_new_tokens": 2}'),
        ([SCORERS], "trainer.generation.top_p", 0.5),
    ],
)
def test_a_key_of_generation_that_has_no_effect_is_reported(said, others, key, value):
    wenxin.check("sft.json", others)
    assert key not in said()
    wenxin.check("sft.json", [*others, f"{key}={value}"])
    assert f"{key}: " in said()


def test_a_prompt_that_leaves_no_room_is_unscored(said):
    chat = {"history": [["old" * 40, "a"]], "instruction": "sky", "output": "blue"}
    write_rows(Path("sft_dev.jsonl"), [chat, {"instruction": "sky", "output": "blue"}])
    wenxin.train("sft.json", [SCORERS, SHORT])
    assert "length: 1 of 2 dev rows are unscored" in said()


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [
        ("pretrain", SHORT, "which a Pretrain does not give"),
        ("sft", "dataset_reader.dev_reader=null", "Add a dev_reader"),
        ("sft", "trainer.parallel.pp_size=2", "trainer.scorers generates"),
        ("sft", "trainer.best_metric=sam", "Did you mean 'same'"),
    ],
)
def test_check_refuses(task, setting, message):
    with pytest.raises(UserError, match=message):
        wenxin.check(f"{task}.json", [SCORERS, setting])


@pytest.mark.parametrize("task", ["sft", "pretrain", "dpo"])
def test_each_data_set_of_a_mix_has_the_loss_that_it_has_alone(task):
    files = [f"{task}_dev.jsonl", f"{task}.jsonl"]
    free = ["model.reference_free=true", "model.sft_loss_ratio=0.5"] * (task == "dpo")
    mix = f'{DEV}.data_path=["{files[0]}", "{files[1]}"]', f"trainer.best_metric=loss/{task}"
    summary = wenxin.train(f"{task}.json", [*free, *mix])
    assert summary["greater_is_better"] is False
    for file in files:
        alone = wenxin.evaluate(f"{task}.json", [*free, f"{DEV}.data_path={file}"])["dev"]
        assert summary["dev"][f"loss/{Path(file).stem}"] == pytest.approx(alone["loss"], rel=1e-5)
        assert not any(name.startswith("loss/") for name in alone)
