"""Matching and tagging against `transformers`: python benchmarks/tasks.py UPSTREAM FOLDER

UPSTREAM holds Wenxin's task folders. Both sides start from the same saved weights, head included,
and train for one epoch on the rows in file order, without dropout.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from run import python
from seqeval.metrics import f1_score
from sklearn.metrics import roc_auc_score

BERT, RATE = "google-bert/bert-base-chinese", 5e-5
TAGS = ["B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "O"]
Rows = list[list[str]]


def splits(train: Path, test: Path, key: Callable[[list[str]], Any]) -> tuple[Rows, Rows]:
    """The test rows that training also has are left out."""
    trained, tested = (
        [line.split("\t") for line in path.read_text(encoding="utf-8").split("\n") if line]
        for path in (train, test)
    )
    seen = set(map(key, trained))
    unseen = [row for row in tested if key(row) not in seen]
    print(f"{train}: {len(trained)} rows; {len(unseen)} of {len(tested)} test rows are unseen")
    return trained, unseen


def start(kind: Any, names: list[str], folder: Path) -> Any:
    torch.manual_seed(0)
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = kind.from_pretrained(BERT, id2label=dict(enumerate(names)), **off)
    model.save_pretrained(folder / "start")
    transformers.AutoTokenizer.from_pretrained(BERT).save_pretrained(folder / "start")
    return model


def ours(kind: str, folder: Path, train: Rows, test: Rows, batch_size: int) -> dict[str, Any]:
    for name, rows in (("train", train), ("test", test)):
        text = "".join("\t".join(row) + "\n" for row in rows)
        (folder / f"{name}.tsv").write_text(text, encoding="utf-8")
    reader = {"data_path": "train.tsv", "batch_size": batch_size, "shuffle": False}
    config = {
        "dataset_reader": {
            "train_reader": {"config": reader},
            "test_reader": {"config": {"data_path": "test.tsv"}},
        },
        "model": {"type": kind, "optimization": {"learning_rate": RATE}},
        "trainer": {"load_parameters": "start", "save_inference_model": False},
    }
    (folder / "config.json").write_text(json.dumps(config))
    scores = json.loads(python(["-m", "wenxin_appzoo", "train", "config.json"], folder))["test"]
    return {name: scores[name] for name in ("acc", "auc", "f1") if name in scores}


def theirs(model: Any, encode: Any, train: Rows, test: Rows, size: int) -> list[tuple[Any, Any]]:
    """The logits and the labels of each test batch."""
    batches = [train[first : first + size] for first in range(0, len(train), size)]
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.01), (False, 0.0))
    ]
    optimizer, steps = torch.optim.AdamW(groups, RATE, fused=True), len(batches)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    model.train()
    for batch in batches:
        model(**encode(batch)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        inputs = (encode(test[first : first + size]) for first in range(0, len(test), size))
        return [(model(**each).logits.numpy(), each["labels"].numpy()) for each in inputs]


def matching(upstream: Path, folder: Path) -> None:
    data, tokenizer = (
        upstream / "text_matching/data",
        transformers.AutoTokenizer.from_pretrained(BERT),
    )
    files = data / "train_data_pointwise/train.txt", data / "test_data/test.txt"
    train, test = splits(*files, key=lambda row: frozenset(row[:2]))

    def encode(rows: Rows) -> dict[str, Any]:
        first, second, labels = map(list, zip(*rows, strict=True))
        inputs = tokenizer(first, second, padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor(list(map(int, labels)))}

    model = start(transformers.AutoModelForSequenceClassification, ["0", "1"], folder)
    print("ours", ours("Matching", folder, train, test, 16), flush=True)
    logits, labels = map(np.concatenate, zip(*theirs(model, encode, train, test, 16), strict=True))
    accuracy, area = (logits.argmax(1) == labels).mean(), roc_auc_score(labels, np.diff(logits))
    print("transformers", {"acc": float(accuracy), "auc": float(area)}, flush=True)


def tagging(upstream: Path, folder: Path) -> None:
    data = upstream / "sequence_labeling/data/msra_ner"
    train, test = splits(data / "train/train.tsv", data / "test/test.tsv", key=lambda row: row[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)

    def encode(rows: Rows) -> dict[str, Any]:
        words = [row[1].split("\x02") for row in rows]
        inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        for index, row in enumerate(rows):
            for word, tag in enumerate(row[2].split("\x02")):
                if tokens := inputs.word_to_tokens(index, word):
                    labels[index, tokens.start] = TAGS.index(tag)
        return {**inputs, "labels": labels}

    model = start(transformers.AutoModelForTokenClassification, TAGS, folder)
    print("ours", ours("Tagging", folder, train, test, 8), flush=True)
    true, found = [], []
    for logits, labels in theirs(model, encode, train, test, 8):
        for own, stated in zip(logits.argmax(-1), labels, strict=True):
            true.append([TAGS[tag] for tag in stated[stated >= 0]])
            found.append([TAGS[tag] for tag in own[stated >= 0]])
    print("transformers", {"f1": float(f1_score(true, found))}, flush=True)


if __name__ == "__main__":
    for task in (matching, tagging):
        (place := Path(sys.argv[2], task.__name__)).mkdir(parents=True, exist_ok=True)
        task(Path(sys.argv[1]), place)
