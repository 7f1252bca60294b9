"""Question answering, masked language modeling and regression against `transformers` and SciPy."""

import json
import random
import shutil
from typing import ClassVar

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import wenxin_appzoo as wenxin
from tests.parity.reading_comprehension import best_span, cmrc_scores, positions_of, windows_of
from tests.support import FILLERS, VOCAB, curve, read, reviews, shared, write
from tests.zoo import config_for, write_lines
from wenxin_appzoo.evaluation.answers import answer_scores

pytestmark = pytest.mark.usefixtures("here", "one_thread")
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
SIZES = {"vocab_size": len(VOCAB), "max_position_embeddings": 40, "initializer_range": 0.3}
SIZES |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
FAMILIES = ["bert", "roberta", "distilbert"]
STORY = (
    "The Lindqvist bridge 🌉 crosses the river Ume near the mill. It was designed by Åsa "
    "Ferreira-Holm, and opened in 1931 after six years of work.\r\nDuring the flood of 1966 its "
    "eastern pier sank by 40 centimetres, and traffic went by ferry for two winters. The town then "
    "paid for new foundations with a tax on timber. Today about 9,000 cars cross it each day, and "
    "a colony of swallows nests under the middle arch."
)
QUESTIONS = {
    "Who designed the bridge?": "Åsa Ferreira-Holm",
    "How far did the pier sink?": "40 centimetres",
    "What nests under the arch?": "a colony of swallows",
}


def tiny(kind, family, **changes):
    """In the folder `start`, with no bias or norm left at its starting value."""
    torch.manual_seed(0)
    inner = {"hidden_dim" if family == "distilbert" else "intermediate_size": 32}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **SIZES | inner | changes))
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("start")
    write("start/vocab.txt", "\n".join(VOCAB) + "\n")
    return model.eval()


def exported(kind):
    wenxin.export("run", "export", "huggingface")
    model, found = kind.from_pretrained("export", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return model, transformers.AutoTokenizer.from_pretrained("export")


def test_a_squad_model_gives_the_spans_of_transformers_logits():
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(SQUAD)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SQUAD)
    asked = [*((it, STORY) for it in QUESTIONS), ("Which king was buried there?", STORY[:150])]
    write_lines("asked.jsonl", [{"question": it, "context": context} for it, context in asked])
    reader = {"config": {"data_path": "asked.jsonl", "max_seq_len": 56}}
    inference = {"inference_model_path": SQUAD, "output_path": "found.jsonl"}
    wenxin.infer({"dataset_reader": {"predict_reader": reader}, "inference": inference})
    for (question, context), ours in zip(asked, read("found.jsonl"), strict=True):
        windows = list(windows_of(tokenizer, question, context, 56, 14))
        assert len(windows) >= 3 if question in QUESTIONS else len(windows) == 1
        assert (ours["start"], ours["end"]) == best_span(model, windows, 64)[:2]
        assert ours["answer"] == context[ours["start"] : ours["end"]]
        assert ours["answer"] in QUESTIONS.get(question, ours["answer"])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_over_windows_and_the_exports_answers_are_transformers(family):
    kind, rng, rows = transformers.AutoModelForQuestionAnswering, random.Random(0), []
    tiny(kind, family)
    for size in range(6, 60, 5):
        context, start = "".join(rng.choices(FILLERS, k=size)), rng.randrange(size - 3)
        answers = [{"text": context[start : start + 3], "answer_start": start}] * (size % 4 > 0)
        rows.append({"question": FILLERS[: 1 + size % 3], "context": context, "answers": answers})
    data = write_lines("rows.jsonl", rows)
    summary = wenxin.train(config_for("QuestionAnswering", "start", data, data, max_seq_len=24))
    (model, tokenizer), losses, leads, spans = exported(kind), [], [], []
    for row in rows:
        windows = list(windows_of(tokenizer, row["question"], row["context"], 24, 6))
        start = next((answer["answer_start"] for answer in row["answers"]), None)
        for inputs, offsets in windows:
            first, last = torch.tensor(positions_of(offsets, start, (start or 0) + 3))[:, None]
            losses.append(model(**inputs, start_positions=first, end_positions=last).loss.item())
        *span, lead = best_span(model, windows, 64)
        spans.append(span)
        leads.append(lead)
    assert summary["dev"]["loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    threshold = float(np.sort(leads)[5:7].mean())
    found = wenxin.load("export", no_answer_threshold=threshold).predict(rows)
    expected = [[0, 0] if lead > threshold else it for it, lead in zip(spans, leads, strict=True)]
    assert [[row["start"], row["end"]] for row in found] == expected


def test_chinese_answers_are_scored_as_cmrc_does():
    """Each answer against itself with its ends moved. NLTK has a few rules more than we do."""
    rng, differences = random.Random(0), []
    for article in json.loads(shared("data/cmrc2018/trial.json").read_bytes())["data"]:
        (passage,) = article["paragraphs"]
        for answer in (question["answers"][0] for question in passage["qas"]):
            start = max(answer["answer_start"] + rng.randint(-4, 2), 0)
            found = passage["context"][start:][: len(answer["text"]) + rng.randint(0, 5)]
            ours = answer_scores(found, [answer["text"]], chinese=True)
            differences.append(np.subtract(ours, cmrc_scores(found, [answer["text"]])))
    exact, f1 = np.abs(differences).T
    assert len(f1) > 1000 and not exact.any() and f1.max() < 1e-9


def record_batches():
    @wenxin.register
    class Recording(wenxin.Callback):
        batches: ClassVar[list] = []

        def on_batch_begin(self, batch, weight):
            self.batches.append(batch)

    return Recording.batches


def masked_loss(model, batch):
    inputs = {
        name: torch.tensor(it) for name, it in batch.padded(model.config.pad_token_id).items()
    }
    labels = torch.full_like(inputs["input_ids"], -100)
    hidden = torch.tensor(batch["masked_ids"]).long()
    labels[inputs["attention_mask"] > 0] = torch.where(hidden < 0, -100, hidden)
    return model(inputs["input_ids"], inputs["attention_mask"], labels=labels).loss


@pytest.mark.parametrize("family", FAMILIES)
def test_the_masked_loss_and_its_gradient_are_transformers(own_classes, family):
    kind, batches = transformers.AutoModelForMaskedLM, record_batches()
    model = tiny(kind, family)
    write("text.txt", "\n".join(text * 5 for text, _ in reviews(8)))
    config = config_for("MaskedLM", "start", "text.txt", batch_size=32)
    config["trainer"]["callbacks"] = [{"type": "Recording"}]
    wenxin.train(config)
    (loss := masked_loss(model, *batches)).backward()
    norm = torch.nn.utils.get_total_norm([it.grad for it in model.parameters()])
    assert curve("run") == pytest.approx([loss.item()], rel=1e-5)
    assert curve("run", "grad_norm") == pytest.approx([norm.item()], rel=1e-4)

    tuned, tokenizer = exported(kind)
    (ours,) = wenxin.load("run").predict("天[MASK]人[MASK]")
    logits = tuned(tokenizer("天[MASK]人[MASK]", return_tensors="pt")["input_ids"]).logits
    for mask, best in zip(ours["masks"], logits[0, [2, 4]].softmax(1), strict=True):
        scores, ids = best.topk(5)
        assert [it["token"] for it in mask["candidates"]] == [VOCAB[index] for index in ids]
        assert [it["score"] for it in mask["candidates"]] == pytest.approx(
            scores.tolist(), abs=1e-5
        )


def test_the_masked_loss_of_real_weights_is_transformers(own_classes):
    name, batches = "FacebookAI/roberta-base", []

    @wenxin.register
    class Recording(wenxin.Callback):
        def on_eval_batch_begin(self, batch):
            batches.append(batch)

    reader = {"config": {"data_path": str(write("text.txt", STORY))}}
    trainer = {"load_parameters": name, "callbacks": [{"type": "Recording"}]}
    config = {"dataset_reader": {"dev_reader": reader}, "model": {"type": "MaskedLM"}}
    ours = wenxin.evaluate(config | {"trainer": trainer})["dev"]["loss"]
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    assert ours == pytest.approx(masked_loss(model, *batches).item(), rel=1e-4)
    (filled,) = wenxin.load(name).predict("The capital of France is [MASK], as we all <mask>.")
    assert filled["text"] == "The capital of France is Paris, as we all know."


@pytest.mark.parametrize("family", FAMILIES)
def test_prices_and_their_scores_are_those_of_transformers_and_scipy(family):
    kind = transformers.AutoModelForSequenceClassification
    tiny(transformers.AutoModel, family)
    rows = [(text, 250_000 + 9000 * len(text)) for text, _ in reviews(24)]
    data = write("rows.tsv", rows)
    summary = wenxin.train(config_for("Regression", "start", data, data))
    ours, (low, high) = summary["dev"], summary["intervals"]["dev"]["mae"]
    assert low < ours["mae"] < high
    (model, tokenizer), (texts, prices) = exported(kind), map(list, zip(*rows, strict=True))
    found = [model(tokenizer(it, return_tensors="pt")["input_ids"]).logits.item() for it in texts]
    errors = np.subtract(found, prices)
    assert [ours[name] for name in ("mse", "mae", "pearson", "spearman")] == pytest.approx(
        [
            *(np.mean(errors**2), np.mean(abs(errors))),
            *(it(found, prices).statistic for it in (stats.pearsonr, stats.spearmanr)),
        ],
        rel=1e-4,
    )
    for part in (model, tokenizer):  # As another tool's model.
        part.save_pretrained("theirs")
    shutil.rmtree("export")
    assert [it["score"] for it in wenxin.load("theirs").predict(texts)] == pytest.approx(found)
