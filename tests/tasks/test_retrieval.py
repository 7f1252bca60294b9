"""Embedding models and rerankers: training, prediction, mining and quantization."""

import json
from pathlib import Path

import numpy as np
import paddle
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

import wenxin_appzoo as wenxin
from tests.resuming import assert_resumes
from tests.retrieval import (
    assert_same_gradient,
    gradient_of,
    groups,
    retrieval_config,
    scored_pairs,
    texts,
    write_embedder,
)
from tests.support import curve, last_weights, read, reviews, write
from tests.zoo import write_lines
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.models.retrieval.embedding import Embedding

pytestmark = pytest.mark.usefixtures("here")
TEXTS = texts(7)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("embedder"))


def in_micro_batches(rows, count):
    size = f"dataset_reader.train_reader.config.batch_size={rows}"
    return size, f"trainer.gradient_accumulation_steps={count}"


@pytest.mark.parametrize("case", ["negatives", "scored", "decoder"])
def test_a_batch_of_64_has_one_gradient_however_it_is_cut(embedder, decoder, case):
    rows = scored_pairs(64) if case == "scored" else groups(64, 1)
    start, model = (decoder, {"lora": {}}) if case == "decoder" else (embedder, {})
    config = retrieval_config("Embedding", start, write_lines("a.jsonl", rows), model=model)
    whole, loss = gradient_of(config, *in_micro_batches(64, 1)), curve("run")
    for cut in (in_micro_batches(8, 8), (*in_micro_batches(30, 3), "trainer.is_recompute=true")):
        assert_same_gradient(gradient_of(config, *cut), whole)
        assert curve("run") == pytest.approx(loss, rel=1e-5)


def test_both_passes_have_the_same_dropout(encoder, monkeypatch):
    seen, run = {True: [], False: []}, Embedding.run

    def watched(model, batch):
        seen[paddle.is_grad_enabled()].append((outputs := run(model, batch)).numpy())
        return outputs

    monkeypatch.setattr(Embedding, "run", watched)
    rows = groups(4) * 3
    config = retrieval_config("Embedding", encoder, write_lines("a.jsonl", rows))
    gradient_of(config, *in_micro_batches(4, 3), "model.dropout=0.3")
    np.testing.assert_array_equal(seen[False], seen[True][1:])
    assert np.abs(seen[True][1] - seen[True][2]).max() > 0.01


def test_duplicates_are_not_each_others_negatives(encoder):
    rows = [
        {"query": "天a", "pos": ["地"]},
        {"query": " 天A", "pos": ["人"], "neg": ["火"]},  # The same query, with another answer.
        {"query": "山", "pos": ["地"]},  # The same answer to another query.
        {"query": "水", "pos": ["山"]},  # Another row's query.
    ]
    rivals = [["火", "山"], ["火", "山"], ["人", "火"], ["地", "人", "火", "地"]]
    wenxin.train(retrieval_config("Embedding", encoder, write_lines("a.jsonl", rows), rate=0))
    model, expected = wenxin.load("run"), []
    for row, others in zip(rows, rivals, strict=True):
        logits = 20 * model.encode(row["pos"] + others) @ model.encode(row["query"])
        expected.append(np.logaddexp.reduce(logits) - logits[0])
    assert curve("run") == [pytest.approx(np.mean(expected), rel=1e-4)]


@pytest.mark.parametrize(
    ("kind", "rows", "metric"),
    [
        (
            "Embedding",
            [{"query": it["query"], "pos": it["neg"]} for it in groups(32, 1)],
            "ndcg_at_10",
        ),
        ("Embedding", scored_pairs(32), "spearman"),
        ("Reranker", groups(32, 3), "ndcg_at_10"),
        ("Reranker", scored_pairs(32), "spearman"),
    ],
)
def test_it_is_scored_before_and_after_and_quantizes(encoder, said, capsys, kind, rows, metric):
    data = write_lines("a.jsonl", rows)
    config = retrieval_config(kind, encoder, data, data, epoch=12, batch_size=16)
    summary = wenxin.train(config, ["trainer.eval_step=100"])
    before, after = summary["start"]["dev"][metric], summary["best"][metric]
    assert curve("run", metric, "dev") == [before, after] and after > before + 0.15
    assert summary["intervals"]["dev"][metric][0] < after
    assert f"was {before:.4g} before training, and is {after:.4g}" in said()
    assert "Before training" in Path("run/report.html").read_text(encoding="utf-8")

    flags = ["--method", "int8", "--to", "small", "--data", "a.jsonl", "--max-loss", "5"]
    assert main(["quantize", "run", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["metric"], result["before"]) == (metric, pytest.approx(after, abs=1e-6))
    items = TEXTS if kind == "Embedding" else [(TEXTS[0], text) for text in TEXTS]
    small, whole = (
        [[*it.values()] for it in wenxin.load(at).predict(items)] for at in ("small", "run")
    )
    assert 0 < np.abs(np.subtract(small, whole)).max() < 0.1


def test_a_run_that_did_not_help_says_so(encoder, said):
    data = write_lines("a.jsonl", groups(8))
    wenxin.train(retrieval_config("Embedding", encoder, data, data, rate=0))
    assert "training did not improve it" in said()


def test_a_run_keeps_what_its_pretrained_model_brings(embedder):
    data, prompts = write_lines("a.jsonl", groups(8)), {"extra": "a"}
    wenxin.train(retrieval_config("Embedding", embedder, data, rate=0, prompts=prompts))
    wenxin.train(retrieval_config("Embedding", "run", data, rate=0, run="next", model={"lora": {}}))
    base, tuned = wenxin.load(embedder), wenxin.load("next")
    for name, prompt in {"query": "好", "document": "差差", "extra": "a"}.items():
        expected = base.encode([prompt + text for text in [*TEXTS, "天" * 30]])
        assert expected.shape == (8, 6)
        np.testing.assert_allclose(
            tuned.encode([*TEXTS, "天" * 30], prompt_name=name), expected, atol=1e-6
        )


def test_encode_takes_what_predict_takes(embedder, said):
    model = wenxin.load(embedder)
    vectors = model.encode(TEXTS)
    assert vectors.dtype == np.float32 and model.encode([]).shape == (0, 6)
    np.testing.assert_allclose(model.encode(TEXTS[0]), vectors[0], atol=1e-6)
    for given in (
        pd.Series(TEXTS),
        pd.DataFrame({"id": range(7), "passage": TEXTS}),
        [{"text": t} for t in TEXTS],
    ):
        np.testing.assert_array_equal(model.encode(given), vectors)
    np.testing.assert_array_equal([row["embedding"] for row in model.predict(TEXTS)], vectors)
    short = vectors[:, :4] / np.linalg.norm(vectors[:, :4], axis=1, keepdims=True)
    np.testing.assert_allclose(model.encode(TEXTS, dimensions=4), short, atol=1e-6)
    model.encode(["天" * 18, "天" * 19])
    assert "1 of 2 item(s) were cut to the model's 20 tokens" in said()
    with pytest.raises(UserError, match="from 1 to 6"):
        model.encode(TEXTS, dimensions=7)


@pytest.mark.parametrize("name", ["out.npy", "out.parquet"])
def test_vectors_are_written_in_order(embedder, name):
    write("new.tsv", [("id", "text"), *enumerate(TEXTS)])
    reader = {"config": {"data_path": "new.tsv", "prompt_name": "document"}}
    inference = {"inference_model_path": str(embedder), "output_path": name, "dimensions": 5}
    assert_resumes({"dataset_reader": {"predict_reader": reader}, "inference": inference})
    if name == "out.npy":
        written = np.load(name)
    else:
        table = pq.read_table(name)
        assert table["text"].to_pylist() == TEXTS
        assert table.schema.field("embedding").type.value_type == pa.float32()
        written = np.stack(table["embedding"].to_numpy())
    expected = wenxin.load(embedder).encode(TEXTS, prompt_name="document", dimensions=5)
    assert written.dtype == np.float32
    np.testing.assert_allclose(written, expected, atol=1e-6)


def test_rerank_orders_documents_by_their_scores(encoder):
    wenxin.train(retrieval_config("Reranker", encoder, write_lines("a.jsonl", groups(8, 1))))
    model = wenxin.load("run")
    scores = [row["score"] for row in model.predict([("天", text) for text in TEXTS])]
    best = np.argsort(scores)[::-1][:3].tolist()
    assert model.rerank("天", TEXTS, top_n=3) == [
        {"index": index, "score": scores[index], "document": TEXTS[index]} for index in best
    ]
    assert model.rerank("天", []) == []


@pytest.mark.parametrize(
    ("kinds", "named"),
    [
        (("Pooling", "Dense", "LayerNorm"), "LayerNorm"),
        (("Pooling", "Normalize", "Dense"), "Normalize"),
        (("custom_st.Pooling",), "custom_st.Pooling"),
    ],
)
def test_an_unknown_module_is_refused_by_name(here, kinds, named):
    folder, data = write_embedder(here / "model", kinds), write_lines("a.jsonl", groups(8, 1))
    triples = write("triples.tsv", [(it["query"], *it["pos"], *it["neg"]) for it in groups(8, 1)])
    for attempt in (
        lambda: wenxin.load(folder),
        lambda: wenxin.train(
            retrieval_config("Embedding", folder, data, model={"pooling": "mean"})
        ),
        lambda: wenxin.train(retrieval_config("Ranking", folder, triples)),
    ):
        with pytest.raises(UserError, match=f"modules.json: the module {named} is not supported"):
            attempt()
    classifier = retrieval_config("Classification", folder, write("reviews.tsv", reviews(8)))
    assert wenxin.train(classifier)["steps"] == 1


@pytest.mark.parametrize("kind", ["Ranking", "TowerMatching"])
def test_a_bi_encoder_takes_the_pretrained_pooling_unless_it_was_saved_without(
    embedder, encoder, kind
):
    third = (lambda n, it: it["neg"][0]) if kind == "Ranking" else (lambda n, it: n % 2)
    rows = [(it["query"], *it["pos"], third(n, it)) for n, it in enumerate(groups(8, 1))]
    wenxin.train(retrieval_config(kind, embedder, write("a.tsv", rows), run="new"))
    assert {name for name in last_weights("new") if "pool" in name} == {
        "pooling.dense.0.weight",
        "pooling.dense.0.bias",
    }
    wenxin.train(retrieval_config(kind, encoder, "a.tsv"))
    saved = Path("run/save_checkpoints/checkpoints_step_1")
    manifest = read(saved / "wenxin.json")
    del manifest["model"]["pooling"], manifest["model"]["dense"]  # As the first release wrote it.
    write(saved / "wenxin.json", manifest)
    accept_changes(saved)
    wenxin.train(retrieval_config(kind, "run", "a.tsv", run="later"))
    assert "pooler.weight" in last_weights("later")


def test_mining_takes_the_nearest_texts_that_are_not_too_near(embedder, capsys):
    rows, corpus = groups(12, 1), [text + "," for text in texts(80, seed=3)]
    rows.append({"query": rows[0]["query"], "pos": [corpus[0]], "neg": []})
    write("corpus.txt", "\n".join([*corpus, rows[1]["query"]]))
    write_lines("a.jsonl", rows)
    command = [
        "mine",
        str(embedder),
        "--data",
        "a.jsonl",
        "--corpus",
        "corpus.txt",
        "--to",
        "b.jsonl",
    ]
    assert main([*command, "--negatives", "3", "--skip", "1", "--margin", "0.001"]) == 0
    result, model, passed_over = json.loads(capsys.readouterr().out), wenxin.load(embedder), {}
    documents = [*corpus, rows[1]["query"], *(t for it in rows[:-1] for t in it["pos"] + it["neg"])]
    for row, mined in zip(rows, read("b.jsonl"), strict=True):
        vectors = model.encode(documents, prompt_name="document")
        scores = dict(
            zip(documents, vectors @ model.encode(row["query"], prompt_name="query"), strict=True)
        )
        positives = [text for it in rows if it["query"] == row["query"] for text in it["pos"]]
        others = sorted(scores.keys() - {*positives, row["query"]}, key=scores.get, reverse=True)
        far = [text for text in others if scores[text] < 0.999 * min(map(scores.get, positives))]
        new = [text for text in far[1:] if text not in row["neg"]][:3]
        assert mined == row | {"neg": row["neg"] + new}
        passed_over[row["query"]] = len(others) - len(far)
    assert result["passed_over"] == sum(passed_over.values()) > 0 and result["negatives"] > 20
    assert main(command) == 2 and "name a new file" in capsys.readouterr().err


def dev_scores(kind, start, dev, *overrides, **reader):
    config = retrieval_config(kind, start, write_lines("train.jsonl", groups(4, 1)), dev, rate=0)
    config["dataset_reader"]["dev_reader"]["config"] |= reader
    scores = wenxin.train(config, overrides)["dev"]
    return {name: score for name, score in scores.items() if name != "loss"}


@pytest.mark.parametrize("kind", ["Embedding", "Reranker"])
def test_triples_score_as_their_lists_do(encoder, kind):
    rows = [it | {"pos": it["neg"][:1], "neg": it["neg"][1:]} for it in groups(8, 6)]
    triples = [(it["query"], *it["pos"], text) for it in rows for text in it["neg"]]
    expected = dev_scores(kind, encoder, write_lines("a.jsonl", rows))
    assert 0 < expected["ndcg_at_10"] < 1
    assert dev_scores(kind, encoder, write("a.tsv", triples)) == pytest.approx(expected)


def test_fewer_queries_still_search_the_whole_corpus(encoder):
    rows = [{"query": it["query"], "pos": it["neg"]} for it in groups(12, 1)]
    write(
        "corpus.tsv",
        [("id", "title", "body"), *((n, "a", it) for n, it in enumerate(texts(200, 7)))],
    )
    corpus = {"corpus_path": "corpus.tsv", "columns": {"text_a": "body"}}
    expected = dev_scores("Embedding", encoder, write_lines("a.jsonl", rows[:8]), **corpus)
    assert expected["recall_at_10"] < 1
    more = write_lines("b.jsonl", rows)
    found = dev_scores("Embedding", encoder, more, "trainer.max_eval_batches=1", **corpus)
    assert found == pytest.approx(expected)


SUBCLASSES = """
from dataclasses import dataclass
from wenxin_appzoo import Model, Reader, option, register

Ranking = Model.by_name("Ranking")


@register
class Mine(Reader.by_name("EmbeddingReader")):
    pass


@register
class Embedding(Ranking):
    @dataclass(frozen=True, kw_only=True)
    class Options(Ranking.Options):
        pooling: str = option("avg", "A key of its own.")

    def vectors(self, tokens):
        return self.pooler(self.network.pool(tokens))
"""


def test_a_subclassed_reader_or_a_stated_config_loses_nothing(embedder, own_classes):
    write("mine.py", SUBCLASSES.partition("@register\nclass Embedding")[0])
    config = retrieval_config("Embedding", embedder, write_lines("a.jsonl", groups(8)), rate=0)
    changes = ["dataset_reader.train_reader.type=Mine", f"model.config_path={embedder}/config.json"]
    wenxin.train(config | {"imports": ["mine"]}, changes)
    ours, base = (
        wenxin.load(it).encode(["天" * 30], prompt_name="query") for it in ("run", embedder)
    )
    np.testing.assert_allclose(ours, base, atol=1e-6)


def test_a_users_names_do_not_clash_with_the_pooling(embedder, own_classes):
    write("mine.py", SUBCLASSES)
    data = write("a.tsv", [(it["query"], *it["pos"], *it["neg"]) for it in groups(8, 1)])
    wenxin.train(retrieval_config("Embedding", embedder, data) | {"imports": ["mine"]})
    assert "pooler.weight" in last_weights("run")
    wenxin.train(retrieval_config("Ranking", embedder, data, rate=0))
    theirs = load_file(embedder / "2_Dense/model.safetensors")["linear.bias"]
    np.testing.assert_array_equal(last_weights("run")["pooling.dense.0.bias"], theirs)
    wenxin.train(retrieval_config("Ranking", embedder, data, model={"pooling": "pooler"}))
    assert "pooler.weight" in last_weights("run")


def test_a_reranker_with_an_unknown_module_is_not_trained_without_it(encoder):
    data = write_lines("a.jsonl", groups(8, 1))
    wenxin.train(retrieval_config("Reranker", encoder, data))
    folder = wenxin.export("run", "theirs", "sentence-transformers")
    for name in ("wenxin.json", "checksums.xxh128"):
        (folder / name).unlink()
    write(folder / "modules.json", '[{"path": "", "type": "my.Scorer"}]')
    with pytest.raises(UserError, match=r"the module my\.Scorer is not supported"):
        wenxin.train(retrieval_config("Reranker", folder, data))


def test_a_value_of_the_wrong_type_stops_only_what_reads_it(here):
    folder = write_embedder(here / "model", prompts=["a"])
    with pytest.raises(UserError, match="has the wrong type"):
        wenxin.load(folder)
    assert wenxin.check(retrieval_config("Classification", folder, write("a.tsv", reviews(8))))


def test_an_older_name_of_the_settings_is_read(here):
    folder = write_embedder(here / "model")
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    assert wenxin.load(folder).reader.max_seq_len == 20
