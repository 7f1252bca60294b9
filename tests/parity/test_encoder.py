"""The encoder, its optimizer and its exports against `transformers`."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import paddle
import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

import wenxin_appzoo as wenxin
from tests.language import write_rows
from tests.support import ENCODER, FILLERS, VOCAB, curve, last_weights, reviews, shared, write
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.checkpoints.weights import renamed
from wenxin_appzoo.config import load_config
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.labels import numbered_labels
from wenxin_appzoo.models.loading import build_model, load_trained
from wenxin_appzoo.models.metrics import classification_metrics
from wenxin_appzoo.models.options import ClassificationOptions
from wenxin_appzoo.networks.families.bert import HUGGING_FACE
from wenxin_appzoo.networks.layers.tokens import packed_tokens
from wenxin_appzoo.parallel.ranks import Ranks

PAIRS = [(text, FILLERS[: 1 + i % 5], i % 3) for i, (text, _) in enumerate(reviews(40))]
FAMILIES = {
    "bert": {},
    "ernie": {"use_task_id": True, "task_type_vocab_size": 3, "hidden_act": "relu"},
}


def examples_of(encoded, **columns):
    columns |= {name: encoded[name] for name in ("input_ids", "token_type_ids")}
    return Examples.of(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-chinese", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_hidden_states_of_real_weights(name):
    lines = shared("data/chnsenticorp/dev.tsv").read_text(encoding="utf-8").split("\n")[1:-1]
    texts = [line.split("\t")[1] for line in lines]
    texts = [*texts[:11], max(texts, key=len)]
    saved = find_model(name)
    assets = saved.assets()
    assets = replace(assets, labels=numbered_labels(2))
    options = ClassificationOptions(type="Classification")
    ours, _ = build_model(options, saved, assets, Ranks(), new_head=True)
    ours.eval()
    with paddle.no_grad():
        batch = examples_of(assets.tokenizer(texts, truncation=True, max_length=512))
        hidden = ours.network(packed_tokens(batch)).numpy()

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    error = np.abs(hidden - theirs[inputs["attention_mask"].bool()].numpy()).max()
    print(f"largest difference over {len(hidden)} tokens: {error:.1e}")
    assert error < 1e-4


DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENGLISH = [
    "A gorgeous, witty and seductive movie.",
    "It's neither as romantic nor as thrilling as it should be...",
    " Café naïve — 12,345 ways to  say\n“so-so” 😐 <mask> 天气",
    "meh",
    "The plot is thin, but the cast carries it well. " * 40,
]
ENGLISH_PAIRS = list(pairwise(ENGLISH))


def test_real_distilbert_gives_their_probabilities():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    with torch.no_grad():
        expected = theirs(**tokenizer(ENGLISH, padding=True, return_tensors="pt")).logits.softmax(1)
    found = wenxin.load(DISTILBERT).predict(ENGLISH)
    labels = [theirs.config.id2label[index] for index in expected.argmax(1).tolist()]
    assert [row["label"] for row in found] == labels and len(set(labels)) == 2
    error = np.abs([row["probabilities"] for row in found] - expected.numpy()).max()
    print(f"largest difference in the probabilities: {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("rows", [[(text,) for text in ENGLISH], ENGLISH_PAIRS], ids=["one", "two"])
def test_real_roberta_gives_their_hidden_states(here, rows):
    name, keys = "FacebookAI/roberta-base", ("text_a", "text_b")
    lines = [dict(zip(keys, row, strict=False), label=i % 2) for i, row in enumerate(rows)]
    data = {"data_path": write_rows("train.jsonl", lines), "max_seq_len": 512}
    config = {"dataset_reader": {"train_reader": {"config": data}}, "model": {"pretrained": name}}
    found = find_inputs(load_config(config, (), "train"), resume=False)
    batch = found.first_reader.load(found.assets)
    ours, _ = build_model(found.model, found.saved, found.assets, Ranks(), new_head=True)
    ours.eval()
    with paddle.no_grad():
        hidden = ours.network(packed_tokens(batch)).numpy()

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(*map(list, zip(*rows, strict=True)), padding=True, return_tensors="pt")
    real = inputs["attention_mask"].bool()
    assert batch["input_ids"].tolist() == inputs["input_ids"][real].tolist()
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    error = np.abs(hidden - theirs[real].numpy()).max()
    print(f"largest difference over {len(hidden)} tokens: {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("name", ["FacebookAI/roberta-base", DISTILBERT])
def test_tagged_words_get_their_ids(here, name):
    words = ["EU", "rejects", "German", "callings", ",", "café"]
    data = {"data_path": write("tags.tsv", [(" ".join(words), "B-ORG O B-MISC O O O")])}
    model = {"type": "Tagging", "pretrained": name}
    config = {"dataset_reader": {"train_reader": {"config": data}}, "model": model}
    found = find_inputs(load_config(config, (), "train"), resume=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    expected = tokenizer(words, is_split_into_words=True)["input_ids"]
    assert found.first_reader.load(found.assets)["input_ids"].tolist() == expected


@pytest.fixture(params=FAMILIES)
def oracle(request, here):
    """A random classifier without dropout, saved in `theirs`."""
    torch.manual_seed(0)
    sizes = {key: value for key, value in ENCODER.items() if key != "model_type"}
    config = transformers.AutoConfig.for_model(
        request.param,
        **(sizes | FAMILIES[request.param]),
        num_labels=3,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    with torch.no_grad():  # The usual start has biases of 0 and norms of 1, which hide mix-ups.
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    write("theirs/vocab.txt", "\n".join(VOCAB) + "\n")
    return model


def encode(rows, folder="theirs", **options):
    first, second, _ = zip(*rows, strict=True)
    return transformers.AutoTokenizer.from_pretrained(folder)(list(first), list(second), **options)


def their_loss(oracle, rows):
    labels = torch.tensor([row[2] for row in rows])
    return oracle(**encode(rows, padding=True, return_tensors="pt"), labels=labels).loss


def test_gradients(oracle):
    saved = find_model("theirs")
    ours, rows = load_trained(saved, saved.assets()), PAIRS[:8]
    batch = examples_of(encode(rows), label=[row[2] for row in rows])
    (ours.loss(ours.run(batch), batch)["cross_entropy"] / len(rows)).backward()
    their_loss(oracle, rows).backward()

    gradients = {name: parameter.grad.numpy() for name, parameter in ours.named_parameters()}
    gradients = renamed(gradients, HUGGING_FACE, f"{oracle.config.model_type}.")
    assert gradients.keys() == dict(oracle.named_parameters()).keys()
    for name, parameter in oracle.named_parameters():
        np.testing.assert_allclose(
            gradients[name], parameter.grad, rtol=1e-4, atol=1e-6, err_msg=name
        )


@pytest.mark.parametrize("scheduler", ["linear", "cosine"])
def test_five_adamw_steps_and_the_export_back(oracle, scheduler):
    settings = {"learning_rate": 1e-2, "weight_decay": 0.1, "epsilon": 1e-6, "warmup_steps": 1}
    data = {"data_path": write("train.tsv", PAIRS), "batch_size": 8, "shuffle": False}
    optimization = settings | {"lr_scheduler": scheduler, "max_grad_norm": 0.5}
    wenxin.train(
        {
            "dataset_reader": {"train_reader": {"config": data}},
            "model": {"pretrained": "theirs", "optimization": optimization},
            "trainer": {"output_path": "run", "train_log_step": 1, "save_inference_model": False},
        }
    )

    groups = [
        {"params": [p for p in oracle.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in oracle.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2, eps=1e-6)
    schedule = transformers.get_scheduler(scheduler, optimizer, 1, 5)
    losses, norms = [], []
    for start in range(0, 40, 8):
        loss = their_loss(oracle, PAIRS[start : start + 8])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5).item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert max(norms) > 0.5  # Or clipping went untested.
    assert curve("run") == pytest.approx(losses, rel=1e-4)
    assert curve("run", "grad_norm") == pytest.approx(norms, rel=1e-4)
    weights = renamed(last_weights("run"), HUGGING_FACE, f"{oracle.config.model_type}.")
    errors = [
        np.abs(weights[name] - p.detach().numpy()).max() for name, p in oracle.named_parameters()
    ]
    print(f"largest difference in the weights: {max(errors):.1e}")
    assert max(errors) < 1e-4  # They moved by about 2e-2.

    wenxin.export("run", "exported", "huggingface")
    back, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        "exported", output_loading_info=True
    )
    assert type(back) is type(oracle) and not any(report.values())
    with torch.no_grad():
        logits = back(**encode(PAIRS, "exported", padding=True, return_tensors="pt")).logits
    predictions = wenxin.load("run").predict([row[:2] for row in PAIRS])
    np.testing.assert_allclose(
        [p["probabilities"] for p in predictions], logits.softmax(-1), atol=1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_metrics(seed):
    rng = np.random.default_rng(seed)
    true, predicted = rng.integers(0, 4, 12), rng.integers(1, 5, 12)
    ours = classification_metrics(predicted, true, "abcdef")
    macro = precision_recall_fscore_support(true, predicted, average="macro", zero_division=0)
    assert [ours[key] for key in ("precision", "recall", "f1")] == pytest.approx(macro[:3])
    assert ours["acc"] == accuracy_score(true, predicted)
    each = precision_recall_fscore_support(true, predicted, labels=range(6), zero_division=0)
    np.testing.assert_allclose(
        [list(c.values()) for c in ours["per_class"].values()], np.transpose(each)
    )
