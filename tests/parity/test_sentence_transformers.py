"""Vectors, scores, losses, gradients, metrics and exports against sentence-transformers."""

import csv
from itertools import islice

import numpy as np
import peft
import pytest
import sentence_transformers as st
import torch
from sentence_transformers.cross_encoder import evaluation as reranking
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import wenxin_appzoo as wenxin
from tests.language import write_decoder
from tests.retrieval import (
    assert_same_gradient,
    gradient_of,
    groups,
    retrieval_config,
    scored_pairs,
    texts,
    write_embedder,
)
from tests.support import ENCODER, curve, shared, write, write_encoder
from tests.zoo import write_lines
from wenxin_appzoo.checkpoints.weights import renamed
from wenxin_appzoo.networks.families.bert import HUGGING_FACE

pytestmark = pytest.mark.usefixtures("here", "one_thread")

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
TEXTS = [*texts(5), "A, b", "天" * 60, ""]
PROMPTS = {"query": "好 ", "document": "差差 ", "other": "a"}


def real_texts():
    found = [" spaces  around ", "", "Ünïcode ½ 😀"]
    for language in ("en", "zh"):
        with shared(f"data/stsb/{language}_dev.csv").open(encoding="utf-8", newline="") as file:
            found += [row[0] for row in islice(csv.reader(file), 0, 1500, 300)]
    return [*found, " ".join(found * 6)]  # Longer than any of the models takes.


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL, "intfloat/e5-small-v2"])
def test_vectors_of_published_models(name):
    given = real_texts()
    ours = wenxin.load(name).encode(given)
    theirs = st.SentenceTransformer(name).encode(given, batch_size=1)
    print(f"{name}: within {np.abs(ours - theirs).max():.1e}")
    assert_close(ours, theirs)


def test_scores_of_a_published_reranker_and_of_its_export():
    name, given = "cross-encoder/ms-marco-MiniLM-L6-v2", real_texts()
    pairs = [(given[3], text) for text in given] + [(given[-1], given[-1])]
    ours = [row["score"] for row in wenxin.load(name).predict(pairs)]
    theirs = st.CrossEncoder(name).predict(pairs, batch_size=1)
    print(f"{name}: within {np.abs(ours - theirs).max():.1e}")
    assert_close(ours, theirs)
    wenxin.export(name, "export", "sentence-transformers")
    assert_close(st.CrossEncoder("export").predict(pairs[:6]), ours[:6])


def test_it_opens_a_tuned_model_and_gives_our_vectors():
    given = real_texts()[:-1]
    write_lines(
        "train.jsonl", [{"query": a, "pos": b} for a, b in zip(given[3:8], given[8:], strict=True)]
    )
    wenxin.train(
        retrieval_config("Embedding", MINILM, "train.jsonl", rate=1e-3), ["trainer.max_steps=2"]
    )
    wenxin.export("run", "export", "sentence-transformers")
    ours, theirs = wenxin.load("run").encode(given), st.SentenceTransformer("export")
    assert theirs.max_seq_length == 256
    assert_close(theirs.encode(given), ours)
    assert np.abs(ours - wenxin.load(MINILM).encode(given)).max() > 1e-2


def tiny(here, mode="mean", *, decoder=False, dense=(), normalize=False, pooled=True, **settings):
    """As the library itself saves one."""
    torch.manual_seed(0)
    if decoder:
        base, width = write_decoder(here / "base"), 32
    else:
        off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        base, width = write_encoder(here / "base", ENCODER | off), 16
    layers = [modules.Transformer(str(base), max_seq_length=24, **settings.pop("text", {}))]
    layers.append(modules.Pooling(width, mode, include_prompt=pooled))
    for size, bias, activation in dense:
        inputs = layers[-1].get_embedding_dimension()
        layers.append(modules.Dense(inputs, size, bias, activation()))
    layers += [modules.Normalize()] * normalize
    model = st.SentenceTransformer(modules=layers, **settings)
    if decoder:  # Or it would put each text into the chat template.
        model[0].modality_config.pop("message", None)
    model.save("model", create_model_card=False)
    return st.SentenceTransformer("model")


DENSE = [(12, True, torch.nn.Tanh), (9, False, torch.nn.Identity), (8, True, torch.nn.GELU)]
EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
FOLDERS = {
    "first token": {"mode": "cls", "normalize": True, "truncate_dim": 10},
    "every mode": {"mode": EVERY_MODE, "default_prompt_name": "other"},
    "prompt left out": {"mode": EVERY_MODE[::-1], "pooled": False},
    "dense": {"dense": DENSE, "normalize": True},
    "decoder": {"mode": "lasttoken", "decoder": True, "text": {"do_lower_case": True}},
    "decoder, mean": {"mode": "weightedmean", "decoder": True, "dense": DENSE[:1]},
}


@pytest.mark.parametrize("case", FOLDERS)
def test_each_setting_of_a_folder_is_honored_and_exported(here, case):
    theirs, ours = tiny(here, prompts=PROMPTS, **FOLDERS[case]), wenxin.load("model")
    wenxin.export("model", "export", "sentence-transformers")
    wenxin.export("model", "graph", "onnx" if case != "dense" else "paddle")
    given = TEXTS[:-1] if "decoder" in case else TEXTS  # A decoder has no token for an empty text.
    others = st.SentenceTransformer("export"), wenxin.load("export")
    for name in (None, "query", "document"):
        expected = theirs.encode(given, prompt_name=name)
        for model in (ours, *others, wenxin.load("graph", runtime="graph")):
            assert_close(model.encode(given, prompt_name=name), expected)


@pytest.mark.parametrize(
    "prompts", [{"query": "好", "document": ""}, {"query": "好", "passage": "差"}]
)
def test_an_export_gives_each_role_our_prompt(here, prompts):
    write_embedder(here / "model", prompts=prompts, default_prompt_name="query")
    wenxin.export("model", "export", "sentence-transformers")
    ours = wenxin.load("model")
    expected = ours.encode(TEXTS, prompt=[*prompts.values()][1])
    assert_close(ours.encode(TEXTS, prompt_name="document"), expected)
    assert_close(st.SentenceTransformer("export").encode_document(TEXTS), expected)


def their_gradient(model, loss, prefix):
    loss.backward()
    named = ((name.removeprefix(prefix), it.grad) for name, it in model.named_parameters())
    return {name: gradient.numpy() for name, gradient in named if gradient is not None}


def assert_same_step(config, loss, gradient, prefix=""):
    ours = renamed(gradient_of(config), HUGGING_FACE, prefix)
    assert curve("run") == [pytest.approx(loss.item(), rel=1e-5)]
    assert_same_gradient(ours, gradient)


@pytest.mark.parametrize("dims", [None, [16, 8, 3]])
@pytest.mark.parametrize("shape", ["pairs", "negatives", "scored", "dot"])
def test_losses_and_gradients(here, shape, dims):
    theirs = tiny(here, similarity_fn_name="dot" if shape == "dot" else "cosine")
    rows = scored_pairs(12) if shape == "scored" else groups(12, 2 * (shape == "negatives"))
    if shape == "scored":
        *columns, scores = zip(*(row.values() for row in rows), strict=True)
        loss, labels = losses.CoSENTLoss(theirs), torch.tensor(scores)
    else:
        columns = zip(*([row["query"], *row["pos"], *row["neg"]] for row in rows), strict=True)
        dot = {"scale": 1, "similarity_fct": st.util.dot_score} if shape == "dot" else {}
        loss, labels = losses.MultipleNegativesRankingLoss(theirs, **dot), None
    loss = losses.MatryoshkaLoss(theirs, loss, dims) if dims else loss
    value = loss([theirs.preprocess(list(column)) for column in columns], labels)
    settings = {"batch_size": 5, "model": {"matryoshka_dims": dims}}
    config = retrieval_config("Embedding", "model", write_lines("train.jsonl", rows), **settings)
    config["trainer"]["gradient_accumulation_steps"] = 3
    assert_same_step(config, value, their_gradient(theirs, value, "0.model."))


def tiny_reranker(here):
    torch.manual_seed(0)
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    base = write_encoder(here / "base", ENCODER | off | {"initializer_range": 0.5})
    st.CrossEncoder(str(base), num_labels=1, max_length=18).save("model", create_model_card=False)
    return st.CrossEncoder("model")


@pytest.mark.parametrize("scored", [False, True])
def test_a_rerankers_loss_and_gradient(here, scored):
    theirs, rows = tiny_reranker(here), scored_pairs(8) if scored else groups(8, 2)
    if scored:
        pairs = [list(row.values()) for row in rows]
    else:
        pairs = [[r["query"], it, k == "pos"] for r in rows for k in ("pos", "neg") for it in r[k]]
    *columns, labels = map(list, zip(*pairs, strict=True))
    value = BinaryCrossEntropyLoss(theirs, pos_weight=torch.tensor(3))(
        columns, torch.tensor(labels)
    )
    config = retrieval_config("Reranker", "model", write_lines("train.jsonl", rows))
    config["model"]["pos_weight"] = 3
    assert_same_step(config, value, their_gradient(theirs, value, "0.model."), "bert.")
    wenxin.export("run", "export", "sentence-transformers")
    given = [pair[:2] for pair in pairs]
    ours = [row["score"] for row in wenxin.load("run").predict(given)]
    assert_close(st.CrossEncoder("export").predict(given), ours)


def test_an_adapter_of_pefts_on_a_reranker(here):
    theirs, pairs = tiny_reranker(here), [("天地", text) for text in TEXTS]
    before = theirs.predict(pairs)
    lora = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    peft.get_peft_model(theirs.model, lora).save_pretrained("adapter")
    ours = [row["score"] for row in wenxin.load("model+adapter").predict(pairs)]
    assert_close(ours, theirs.predict(pairs))
    assert np.abs(ours - before).max() > 1e-3


def scores_of(kind, rows, **reader):
    config = {"data_path": str(write_lines("dev.jsonl", rows)), **reader}
    return wenxin.evaluate(
        {
            "dataset_reader": {"dev_reader": {"config": config}},
            "model": {"type": kind},
            "trainer": {"load_parameters": "model", "is_do_train": False, "event_files": []},
        }
    )["dev"]


def test_metrics_against_a_corpus(here):
    theirs, rows, corpus = tiny(here, prompts=PROMPTS), groups(40, 1), texts(150, seed=5)
    for row, other in zip(rows[::3], rows[1::3], strict=False):
        row["pos"] = row["pos"] + other["pos"]
    corpus = [text + "," for text in corpus] + rows[0]["pos"]
    write("corpus.txt", "\n".join(corpus))
    ours = scores_of("Embedding", rows, corpus_path="corpus.txt")
    documents = {text for row in rows for text in row["pos"] + row["neg"]} | set(corpus)
    expected = evaluation.InformationRetrievalEvaluator(
        {row["query"]: row["query"] for row in rows},
        {text: text for text in documents},
        {row["query"]: set(row["pos"]) for row in rows},
        precision_recall_at_k=[1, 5, 10, 100],
        write_csv=False,
    )(theirs)
    assert 0.05 < ours["ndcg_at_10"] < 0.95
    for name in ours.keys() - {"loss"}:
        assert ours[name] == pytest.approx(expected["cosine_" + name.replace("_at_", "@")]), name


def test_correlations_of_scored_pairs(here):
    theirs, rows = tiny(here), scored_pairs(50)
    columns = map(list, zip(*(row.values() for row in rows), strict=True))
    expected, ours = (
        evaluation.EmbeddingSimilarityEvaluator(*columns)(theirs),
        scores_of("Embedding", rows),
    )
    for name in ("spearman", "pearson"):
        assert ours[name] == pytest.approx(expected[f"{name}_cosine"], abs=1e-5)


def test_a_rerankers_metrics(here):
    theirs, rows = tiny_reranker(here), groups(12, 14)
    samples = [{"query": it["query"], "positive": it["pos"], "negative": it["neg"]} for it in rows]
    expected = reranking.CrossEncoderRerankingEvaluator(samples, write_csv=False)(theirs)
    ours = scores_of("Reranker", rows)
    assert [ours["mrr_at_10"], ours["ndcg_at_10"]] == pytest.approx(
        [expected["mrr@10"], expected["ndcg@10"]]
    )


def test_ranking_takes_the_pooling_of_its_pretrained_model(here):
    theirs, rows = tiny(here, "max", dense=DENSE[:1]), groups(6, 1)
    triples = [{"query": it["query"], "pos": it["pos"][0], "neg": it["neg"][0]} for it in rows]
    wenxin.train(retrieval_config("Ranking", "model", write_lines("train.jsonl", triples), rate=0))
    pairs = [(row["query"], row["pos"]) for row in triples]
    cosines = theirs.similarity_pairwise(
        *(theirs.encode(list(it)) for it in zip(*pairs, strict=True))
    )
    assert_close(
        [2 * row["probabilities"][1] - 1 for row in wenxin.load("run").predict(pairs)], cosines
    )
