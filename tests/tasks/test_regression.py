"""A number for a text or a pair."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import wenxin_appzoo as wenxin
from tests.support import ENCODER, checkpoint, encoder_weights, read, reviews, write, write_encoder
from tests.zoo import config_for, fit, rows_seen
from wenxin_appzoo.api import check
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.common.errors import UserError

pytestmark = pytest.mark.usefixtures("here")
PRICES = {"bad": 2_000_000, "good": 2_600_000}


def test_prices_are_learned_and_survive_lora_and_every_export(encoder):
    write("train.tsv", [("text", "price"), *((t, PRICES[y]) for t, y in reviews(96))])
    write("dev.tsv", [("Price", "Text"), *((PRICES[y], t) for t, y in reviews(40, seed=1))])
    summary = fit("Regression", encoder, "train.tsv", "dev.tsv", model={"lora": {}}, epoch=5)
    best = summary["best_checkpoint"]
    assert best["dev"]["mae"] < 60_000 and best["dev"]["pearson"] > 0.9
    for name in ("pearson", "spearman"):
        low, high = best["intervals"]["dev"][name]
        assert low < best["dev"][name] < high
    texts = ["天好", "天差"]
    scores = [row["score"] for row in wenxin.load("run").predict(texts)]
    assert scores == pytest.approx([PRICES["good"], PRICES["bad"]], abs=100_000)
    for format in ("onnx", "huggingface"):
        found = wenxin.load(wenxin.export("run", format, format)).predict(texts)
        assert [row["score"] for row in found] == pytest.approx(scores, rel=1e-5)

    write("stars.tsv", [(t, 1 + (y == "good")) for t, y in reviews(8)])
    fit("Regression", "huggingface", "stars.tsv", rate=0, run="stars")
    assert wenxin.load("stars").predict("天好")[0]["score"] == pytest.approx(1.5, abs=0.2)
    assert load_file(checkpoint("stars", 1) / "model.safetensors")["classifier.bias"] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", "天好,地差,4.5\n"),
        ("titled.csv", "Scores\n\nid;Sentence1;Sentence2;Similarity_Score\n7;天好;地差;4.50\n"),
        ("chinese.tsv", "相似度\t句子1\t句子2\n4.5\t天好\t地差\n"),
        ("rows.jsonl", '{"sentence1": "天好", "sentence2": "地差", "score": "45e-1"}\n'),
    ],
)
def test_the_number_is_found_in_files_as_people_save_them(encoder, name, content):
    seen = rows_seen(config_for("Regression", encoder, write(name, content)))
    assert seen == ["[CLS] 天 好 [SEP] 地 差 [SEP]  ->  4.5"]


def test_a_score_that_is_no_number_is_a_bad_row(encoder):
    cells = ["3", '"high"', "NaN", "Infinity", "null", "true", '"1,5"', "1e39"]
    write("rows.jsonl", "".join(f'{{"text": "天", "score": {cell}}}\n' for cell in cells))
    with pytest.raises(UserError, match="7 bad row") as caught:
        check(config_for("Regression", encoder, "rows.jsonl"))
    assert all(f"rows.jsonl:{line}: 'label' is" in str(caught.value) for line in range(2, 9))
    write("rows.tsv", [("东西", "销量"), ("天", 3)])
    with pytest.raises(UserError, match=r"rows\.tsv:1: .* set config\.header to true"):
        check(config_for("Regression", encoder, "rows.tsv"))
    assert rows_seen(config_for("Regression", encoder, "rows.tsv", header=True))[0].endswith("3")


@pytest.mark.parametrize("kind", ["Regression", "Embedding"])
def test_a_format_1_file_that_names_a_later_built_in_type_is_a_users(encoder, kind):
    fit("Classification", encoder, write("rows.tsv", reviews(8)))
    manifest = read(path := checkpoint("run", 1) / "wenxin.json") | {"format_version": 1}
    del manifest["user_types"]
    write(path, manifest | {"model": {"type": kind}})
    accept_changes(path.parent)
    with pytest.raises(UserError, match=f"a class of your own, '{kind}'"):
        wenxin.load("run")


def test_only_a_config_that_says_regression_is_opened_as_one(here):
    head = {"classifier.weight": np.zeros((1, 16), "f"), "classifier.bias": np.full(1, 7, "f")}
    config = ENCODER | {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "x"}}
    ours = config | {"problem_type": "regression"}
    write_encoder(here / "ours", ours, encoder_weights() | head)
    write("pairs.csv", "天,地,0.5\n")
    reader = {"predict_reader": {"config": {"data_path": "pairs.csv"}}}
    inference = {"inference_model_path": "ours", "output_path": "out.jsonl", "layout": "table"}
    wenxin.infer({"dataset_reader": reader, "inference": inference})
    assert read("out.jsonl") == [{"text_a": "天", "text_b": "地", "label": "0.5", "prediction": 7}]
    assert wenxin.load("ours").predict([["天", "地"]]) == [{"score": 7}]
    for other in (config, ours | {"sentence_transformers": {}}):
        saved = find_model(write_encoder(here / "other", other, encoder_weights() | head))
        assert saved.described.model["type"] != "Regression"


def test_a_trained_head_keeps_its_scale_whatever_the_config_says(encoder, said):
    data = write("a.tsv", [(t, PRICES[y]) for t, y in reviews(16)])
    config = config_for(
        "Regression", encoder, data, data, model={"target_mean": 2e6, "target_std": 3e5}
    )
    expected = wenxin.train(config)["dev"]["mae"]
    folder = wenxin.export("run", "folded", "huggingface")
    for _ in ("ours", "another tool's, which does not say that it is a regression"):
        scores = wenxin.evaluate(config, ["trainer.load_parameters=folded"])["dev"]
        assert scores["mae"] == pytest.approx(expected, rel=1e-4)
        for name in ("wenxin.json", "checksums.xxh128"):
            (folder / name).unlink(missing_ok=True)
        write(folder / "config.json", read(folder / "config.json") | {"problem_type": None})
    assert "a trained head keeps its scale" in said()
    wenxin.train(config, ["trainer.load_parameters=folded"])
    assert "far from that scale" in said()


def test_what_fp32_or_bf16_would_blur_is_said(encoder, said):
    fit(
        "Regression",
        encoder,
        write("a.tsv", [(t, 1.7e9 + 30 * n) for n, (t, _) in enumerate(reviews(16))]),
    )
    assert "held to the nearest 128" in said()
    wenxin.export("run", "half", "huggingface", dtype="bf16")
    assert "Export in fp32" in said()


@pytest.mark.parametrize(
    "content", ["text,rating,helpful_score", "text,价格,y", "text,target,value", "text,目标,id"]
)
def test_the_likeliest_name_holds_the_number(encoder, content):
    seen = rows_seen(config_for("Regression", encoder, write("a.csv", f"{content}\n天,4,9\n")))
    assert seen == ["[CLS] 天 [SEP]  ->  4"]
