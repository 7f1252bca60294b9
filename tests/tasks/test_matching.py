"""Pairs read together or apart, and triples that rank."""

import random

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.support import curve, read, write
from tests.zoo import config_for, fit, write_lines
from wenxin_appzoo.api import check, infer
from wenxin_appzoo.common.errors import UserError

TOPICS, FILLER = "书包车门", "的了很是我在"


def texts(count, seed):
    """Two on one topic, and one on another."""
    rng = random.Random(seed)
    for _ in range(count):
        topic, other = rng.sample(TOPICS, 2)
        yield [
            word + "".join(rng.choices(FILLER, k=rng.randint(0, 3)))
            for word in (topic, topic, other)
        ]


def pairs(count, seed):
    return [row for a, b, c in texts(count, seed) for row in ((a, b, 1), (a, c, 0))]


@pytest.mark.parametrize(
    ("kind", "rate"), [("TowerMatching", 3e-3), ("Ranking", 3e-3), ("BagOfWordsRanking", 1e-2)]
)
def test_texts_apart_learn_to_match(here, tiny, kind, rate):
    write("train.tsv", pairs(80, 0) if kind == "TowerMatching" else list(texts(160, 0)))
    dev = pairs(20, 1)
    encoder = None if kind.startswith("Bag") else tiny
    scores = fit(kind, encoder, "train.tsv", write("dev.tsv", dev), epoch=5, rate=rate)["dev"]
    assert scores["auc"] > 0.95

    threshold = {"threshold": scores["best_threshold"]} if "Ranking" in kind else {}
    predictions = wenxin.load("run/save_checkpoints/checkpoints_step_100", **threshold).predict(
        [row[:2] for row in dev]
    )
    right = np.mean([p["label"] == row[2] for p, row in zip(predictions, dev, strict=True)])
    assert right == scores.get("acc_at_best_threshold", scores["acc"])


def test_a_tower_does_not_see_the_other_text(here, tiny):
    write("train.tsv", list(texts(8, 0)))
    fit("Ranking", tiny, "train.tsv", max_seq_len=6, rate=1e-5)
    items = [
        ("书的", "书的"),
        ("书的", "门了很"),
        ("门了很", "书的"),
        ("书的了很是", "书的了很我在"),
    ]
    same, forth, back, cut = (p["probabilities"][1] for p in wenxin.load("run").predict(items))
    assert same == pytest.approx(1) and cut == pytest.approx(1)
    assert forth == pytest.approx(back) and forth < 0.9999


def test_a_ranker_scores_triples_under_their_header(here, tiny):
    top = [("A title",), ("Negative", "Query", "Positive")]
    write("train.tsv", [*top, *((c, a, b) for a, b, c in texts(8, 0))])
    write("plain.tsv", list(texts(8, 0)))
    assert "ordered" in fit("Ranking", tiny, "train.tsv", "train.tsv")["dev"]
    fit("Ranking", tiny, "plain.tsv", run="plain")
    assert curve("plain") == curve("run")


def test_the_better_text_is_known_by_its_name_and_never_guessed(here):
    def losses(keys, **reader):
        rows = [dict(zip(keys, row[::-1], strict=True)) for row in texts(8, 0)]
        data, run = write_lines("train.jsonl", rows), keys[0]
        assert "ordered" in fit("BagOfWordsRanking", None, data, data, run=run, **reader)["dev"]
        return curve(run)

    fit("BagOfWordsRanking", None, write("plain.tsv", list(texts(8, 0))))
    assert losses(["neg", "pos", "anchor"]) == curve("run")
    with pytest.raises(UserError, match="which of 'far' and 'near' is the better text"):
        losses(["far", "near", "query"])
    columns = {"text_b": "near", "text_c": "far"}
    assert losses(["far", "near", "query"], columns=columns) == curve("run")

    reader = {"config": {"data_path": str(write("new.tsv", [("query", "title"), ("书", "门")]))}}
    inference = {"inference_model_path": "run", "output_path": "out.jsonl"}
    infer({"dataset_reader": {"predict_reader": reader}, "inference": inference})
    assert len(read("out.jsonl")) == 1


def test_a_ranker_is_scored_on_its_held_out_triples(here):
    write("train.tsv", list(texts(8, 0)))
    scores = fit("BagOfWordsRanking", None, "train.tsv", fold={"count": 2, "held_out": 1})["dev"]
    assert "ordered" in scores and read("run/data_report.json")["dev_reader"]["used"] == 4


def test_a_ranker_with_stated_fields_runs_again_as_resolved(here):
    config = config_for("BagOfWordsRanking", None, write("train.tsv", list(texts(8, 0))))
    config["dataset_reader"]["train_reader"]["fields"] = [{"name": f"text_{x}"} for x in "abc"]
    wenxin.train(config)
    wenxin.train("run/config.resolved.json", ["trainer.output_path=again"])
    assert curve("again") == curve("run")


@pytest.mark.parametrize(
    "rows",
    [
        [(a, b, ("no", "yes")[match]) for a, b, match in pairs(10, 0)],
        [("书", "门", 0.2), ("书", "书的", 4.5)],
        [("query", "title", "label"), ("书", "门", "far")],
    ],
    ids=["names", "scores", "header"],
)
def test_labels_are_not_taken_for_worse_texts(here, rows):
    with pytest.raises(UserError, match="the third column holds labels"):
        check(config_for("BagOfWordsRanking", None, write("train.tsv", rows)))


def test_data_of_another_kind_is_refused(here, tiny):
    write("pairs.tsv", pairs(4, 0))
    with pytest.raises(UserError, match=r"pairs.tsv:1: the third text is a label"):
        fit("Ranking", tiny, "pairs.tsv")
    with pytest.raises(UserError, match=r"single.tsv:1: found 2 column"):
        fit("Matching", tiny, write("single.tsv", [("书", 0), ("门", 1)]))
    config = config_for("Classification", tiny, "pairs.tsv")
    with pytest.raises(UserError, match="a TowerReader does not suit"):
        wenxin.train(config, ["dataset_reader.train_reader.type=TowerReader"])
    config = config_for("TowerMatching", tiny, "pairs.tsv")
    with pytest.raises(UserError, match="no class for this TowerMatching"):
        wenxin.train(config, ["trainer.export_format=huggingface"])
    wenxin.train(config)
    with pytest.raises(UserError, match="takes a pair of texts"):
        wenxin.load("run").predict(["书"])
    with pytest.raises(UserError, match="Use ClassificationInference"):
        wenxin.load("run", type="SimilarityInference")
    again = config_for("Matching", tiny, "pairs.tsv", run="again")
    with pytest.raises(UserError, match="is a TowerMatching"):
        wenxin.train(again, ["trainer.load_parameters=run"])
