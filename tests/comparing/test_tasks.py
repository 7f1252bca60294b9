"""`wenxin compare` on models that do not generate. A run's own dev scores are the oracle."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.feedback import write_feedback_tasks
from tests.retrieval import groups, scored_pairs, texts
from tests.support import TASKS, checkpoint, read, reviews, write
from tests.zoo import config_for, fit, write_lines, write_zoo_encoder
from wenxin_appzoo.cli import main


@pytest.fixture(scope="module")
def trained(tmp_path_factory, encoder):
    """Two classifiers, of which `good` has learned the task."""
    folder = tmp_path_factory.mktemp("classifiers")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write("train.csv", "body,mood\n" + "".join(f"{t},{m}\n" for t, m in reviews(64)))
        dev = [row for row in reviews(80, seed=1) if len(row[0]) > 4][:50]
        write("dev.csv", "body,mood\n" + "".join(f"{t},{m}\n" for t, m in dev))
        columns = {"text_a": "body", "label": "mood"}
        for run, rate, epoch in (("poor", 1e-6, 1), ("good", 1e-2, 5)):
            settings = {"rate": rate, "run": run, "epoch": epoch, "columns": columns}
            fit("Classification", encoder, "train.csv", "dev.csv", **settings)
    return folder


@pytest.fixture
def runs(here, trained):
    shutil.copytree(trained, here, dirs_exist_ok=True)


def best_scores(run):
    summary = read(f"{run}/summary.json")
    return summary.get("best_checkpoint", summary)["dev"]


def assert_scores(data, in_training):
    assert data["scores"]
    for name, score in data["scores"].items():
        wanted = [scores[name] for scores in in_training]
        assert score["values"] == pytest.approx(wanted, rel=1e-3, abs=1e-5), name
        assert score["differences"][0]["difference"] == pytest.approx(np.diff(score["values"])[0])


def test_the_better_classifier_is_found_with_the_rows_that_it_mended(runs, capsys):
    assert main(["compare", "poor", "good", "poor", "--data", "dev.csv", "--json"]) == 0
    (data,) = json.loads(capsys.readouterr().out)["data"]
    for name in ("acc", "f1"):
        verdicts = [it["verdict"] for it in data["scores"][name]["differences"]]
        assert verdicts == ["better", "no clear difference"]
    change = data["changes"][0]
    gain = data["scores"]["acc"]["differences"][0]["difference"]
    assert change["better"] - change["worse"] == round(50 * gain) > 10
    lines = Path("dev.csv").read_text(encoding="utf-8").splitlines()
    for row in change["better_rows"]:
        text, label = lines[int(row["place"].removeprefix("dev.csv:")) - 1].split(",")
        before, after = (it["output"]["prediction"] for it in row["models"])
        assert row["row"]["text_a"] == text and before != after == label
        assert text in Path("compare.html").read_text(encoding="utf-8")
    (data,) = wenxin.compare(["good", "poor"], "dev.csv")["data"]
    assert_scores(data, [best_scores("good"), best_scores("poor")])
    assert data["scores"]["acc"]["differences"][0]["verdict"] == "worse"
    assert "chose good's checkpoint" in "".join(data["notes"])


def test_an_export_does_not_differ_from_its_run_and_has_lost_its_history(runs):
    wenxin.export("good", "exported", "huggingface")
    result = wenxin.compare(["good", "exported"], "dev.csv", max_rows=40)
    (data,) = result["data"]
    assert data["rows"] == 40 and "at random from 50" in "".join(data["notes"])
    assert {it["differences"][0]["difference"] for it in data["scores"].values()} == {0}
    assert "exported is not in its run's folder" in "".join(result["warnings"])


def test_rows_of_the_training_data_are_warned_of_from_any_folder(runs, monkeypatch):
    seen = [(f" {text} ", label) for text, label in reviews(64)[:3]]
    write("else/mixed.tsv", [("text_a", "label"), *[("ab" * n, "good") for n in (1, 2)], *seen])
    monkeypatch.chdir("else")
    models = ["../poor", checkpoint("../good", read("../good/summary.json")["best"]["step"])]
    (data,) = wenxin.compare(models, "mixed.tsv")["data"]
    assert data["in_training_data"] == [3, 3] and "first is mixed.tsv:4" in data["warnings"][0]
    assert data["scores"]["acc"]["differences"][0]["verdict"] == "too few rows to tell"
    (data,) = wenxin.compare(models, "mixed.tsv", skip_seen=True)["data"]
    assert data["rows"] == 2 and not data["warnings"] and len(data["left_out"]) == 3


def test_held_out_rows_are_not_training_data(here, encoder):
    write("all.tsv", [("text_a", "label"), *zip(texts(20), ["bad", "good"] * 10, strict=True)])
    fit("Classification", encoder, "all.tsv", validation_split=6)
    (data,) = wenxin.compare(["run", "run"], "all.tsv", skip_seen=True)["data"]
    assert data["rows"] == 6
    assert_scores(data, [best_scores("run")] * 2)


def test_training_data_that_cannot_be_checked_is_said_and_a_runs_imports_never_run(runs):
    def warnings():
        return " ".join(wenxin.compare(["good", "good"], "dev.csv", max_rows=1)["warnings"])

    write("train.csv", Path("train.csv").read_text(encoding="utf-8").replace("天", "地"))
    assert "train.csv was written after good began" in warnings()
    write("train.csv", "body,mood\n好,good\n")
    assert "has changed, from 64 rows to 1" in warnings()
    Path("train.csv").unlink()
    assert "train.csv is not there" in warnings()
    write("mine.py", "open('ran', 'w')")
    config = read("good/config.resolved.json") | {"imports": ["mine.py"]}
    config["dataset_reader"]["train_reader"]["type"] = "mine.Reader"
    write("good/config.resolved.json", config)
    assert "'mine.Reader' is your own" in warnings() and not Path("ran").exists()


def test_a_row_that_one_model_cannot_take_is_left_out_for_both(runs, encoder, capsys):
    write("three.tsv", [("text_a", "label"), *reviews(8), ("ab", "so-so")])
    fit("Classification", encoder, "three.tsv", run="wider")
    write("test.tsv", [("text_a", "label"), ("ba", "so-so"), *reviews(12, seed=5)])
    command = ["compare", "wider", "good", "--data", "test.tsv", "--rows", "rows.jsonl"]
    assert main(command) == 2 and "test.tsv:2" in capsys.readouterr().err
    assert main([*command, "dataset_reader.dev_reader.config.skip_bad_rows=true"]) == 0
    assert "Left out for all models: test.tsv:2: for good, " in capsys.readouterr().out
    rows = read("rows.jsonl")
    for index, run in enumerate(("wider", "good")):
        alone = wenxin.load(run).predict([text for text, _ in reviews(12, seed=5)])
        paired = [row["models"][index]["output"]["prediction"] for row in rows]
        assert paired == [it["label"] for it in alone]


def two_steps_compared(config, path):
    every_step = ["trainer.max_steps=2", "trainer.eval_step=1", "trainer.save_model_step=1"]
    wenxin.train(config, every_step)
    models = [checkpoint("run", step) for step in (1, 2)]
    (data,) = wenxin.compare(models, path, html="page.html")["data"]
    assert_scores(data, [it for it in read("run/metrics.jsonl") if it["phase"] == "dev"][-2:])
    return data


def rows_of(kind):
    """A file for that Model, and keys of its reader."""
    pairs = [(it["sentence1"], it["sentence2"], int(it["score"] > 0.5)) for it in scored_pairs(40)]
    if kind in ("Embedding", "Reranker"):
        rows = groups(14, negatives=2)
        # A query with two rows, and one that a reranker cannot get wrong.
        return write_lines("d.jsonl", [*rows, rows[0] | {"pos": ["天a"]}, *groups(1, seed=9)])
    if kind == "Matching":
        return write("d.tsv", [("text_a", "text_b", "label"), *pairs])
    if kind == "Ranking":
        triples = [(it["query"], *it["pos"], *it["neg"]) for it in groups(32, 1)]
        return write("d.tsv", [("query", "positive", "negative"), *triples])
    if kind == "MultiLabel":
        return write_lines(
            "d.jsonl", [{"text": t, "labels": [m, t[0]][: len(t) % 3]} for t, m in reviews(32)]
        )
    if kind == "Regression":
        return write("d.tsv", [("text_a", "label"), *((it, len(it)) for it in texts(32))])
    if kind == "MaskedLM":
        return write("d.txt", "\n".join([*(it * 3 for it in texts(31)), "天地人山水" * 60]))
    if kind == "QuestionAnswering":
        asked = [
            {"context": it, "qas": [{"question": c, "answers": [{"text": c}]} for c in it[:2]]}
            for it in texts(8)
        ]
        return write("d.json", json.dumps({"data": [{"paragraphs": asked}]}))
    folder = {"Tagging": "sequence_labeling", "Extraction": "information_extraction"}[kind]
    return min(it for it in (TASKS / folder / "data").rglob("dev*") if it.is_file())


@pytest.mark.parametrize(
    ("kind", "main_score", "by_row"),
    [
        ("Tagging", "f1", "errors"),
        ("Extraction", "f1", "errors"),
        ("MultiLabel", "micro_f1", "errors"),
        ("Regression", "mse", "mse"),
        ("QuestionAnswering", "f1", "f1"),
        ("Matching", "acc", "acc"),
        ("Ranking", "auc", "acc"),
        ("Embedding", "ndcg_at_10", "ndcg_at_10"),
        ("Reranker", "ndcg_at_10", "ndcg_at_10"),
        ("MaskedLM", "perplexity", "perplexity"),
    ],
)
def test_every_task_gets_the_scores_of_its_own_evaluation(here, encoder, kind, main_score, by_row):
    if kind in ("Tagging", "Extraction"):
        encoder = write_zoo_encoder(here / "encoder")
    path = rows_of(kind)
    data = two_steps_compared(config_for(kind, encoder, path, path, rate=2e-2), path)
    assert next(iter(data["scores"])) == main_score and data["changes"][0]["score"] == by_row
    assert data["in_training_data"] == [data["rows"]] * 2
    verdict = data["scores"][main_score]["differences"][0]["verdict"]
    if kind == "QuestionAnswering":  # Its 16 questions are on 8 passages.
        assert (data["rows"], verdict) == (16, "too few rows to tell")
    if kind in ("Embedding", "Reranker"):
        assert data["scores"][main_score]["rows"] == 14 + (kind == "Embedding")


def test_reward_models_are_scored_on_pairs(language_tasks, here):
    write_feedback_tasks(here)
    data = two_steps_compared("reward.json", "reward.jsonl")
    assert list(data["scores"]) == ["acc", "reward_margin"] and data["in_training_data"] == [7, 7]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("good", "Name two models"),
        ("good poor --data gone.csv", "gone.csv: no such file"),
        ("good {encoder}", "has no trained head"),
        ("good {decoder}", "generates text and good does not"),
        ("good poor --scorer length", "--scorer is for language models"),
        ("good poor temperature=0", "temperature is for language models"),
        ("good poor config.delimeter=,", "Did you mean 'delimiter'"),
        ("good poor --html dev.csv", "name a file that ends in .html"),
        ("good poor --html good/report.html", "belongs to a run"),
        ("good poor --max-rows 0", "--max-rows must be a whole number from 1"),
    ],
)
def test_what_cannot_be_compared_is_refused(runs, encoder, decoder, capsys, words, message):
    words = words.format(encoder=encoder, decoder=decoder).split()
    assert main(["compare", *words, "--data", "dev.csv"]) == 2
    assert message in capsys.readouterr().err


def test_each_run_reads_a_file_by_its_own_columns(runs, encoder):
    rows = "".join(f"无,{text},{mood}\n" for text, mood in reviews(64))
    write("both.csv", "title,body,mood\n" + rows)
    for name in ("title", "body"):
        settings = {
            "rate": 1e-2,
            "run": name,
            "epoch": 5,
            "columns": {"text_a": name, "label": "mood"},
        }
        fit("Classification", encoder, "both.csv", "both.csv", **settings)
    (data,) = wenxin.compare(["title", "body"], "both.csv")["data"]
    assert data["scores"]["acc"]["values"] == [best_scores(it)["acc"] for it in ("title", "body")]
    assert any("by its own columns" in it for it in data["warnings"])
