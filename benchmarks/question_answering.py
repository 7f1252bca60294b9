"""CMRC 2018 against `transformers`: python -m benchmarks.question_answering DATA FOLDER [SIDE]

DATA is CMRC's trial.json, of which every fifth passage is held out. Both sides start from the same
saved weights, head included, and train on the questions in one order, without
dropout. SIDE is `ours` or `transformers`, to run only one.
"""

import json
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import wenxin_appzoo as wenxin
from tests.parity.reading_comprehension import best_span, cmrc_scores, positions_of, windows_of

ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RATE, BATCH, EPOCHS, LENGTH, OVERLAP, LONGEST = 2e-4, 8, 3, 128, 48, 64
# So that three epochs fit into minutes on one core. Test passages are whole.
LAYERS, CHARACTERS = 6, 180
Rows = list[dict[str, Any]]


def splits(path: Path) -> tuple[Rows, Rows]:
    articles = json.loads(path.read_text(encoding="utf-8"))["data"]
    train, test = [], []
    for number, passage in enumerate(it for article in articles for it in article["paragraphs"]):
        rows = [
            {"context": passage["context"], **it} for it in passage["qas"] if it["question"].strip()
        ]
        (test if number % 5 == 4 else train).extend(rows)
    rng = random.Random(0)
    return [
        shortened(row, rng) for _ in range(EPOCHS) for row in rng.sample(train, len(train))
    ], test


def shortened(row: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """With a random stretch of its passage that holds the answer."""
    (start, end), context = answer_in(row), row["context"]
    spare = max(CHARACTERS - (end - start), 0)
    first = max(min(start - rng.randint(0, spare), len(context) - CHARACTERS), 0)
    answer = {"text": context[start:end], "answer_start": start - first}
    return row | {"context": context[first : max(first + CHARACTERS, end)], "answers": [answer]}


def scores(found: list[str], test: Rows) -> dict[str, float]:
    stated = ([answer["text"] for answer in row["answers"]] for row in test)
    em, f1 = np.mean(list(map(cmrc_scores, found, stated)), axis=0).tolist()
    return {"em": round(em, 4), "f1": round(f1, 4)}


def ours(folder: Path, train: Rows, test: Rows) -> None:
    for name, rows in (("train", train), ("test", test)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    reader = {"batch_size": BATCH, "shuffle": False, "max_seq_len": LENGTH, "doc_stride": OVERLAP}
    config = {
        "dataset_reader": {
            "train_reader": {"config": {"data_path": str(folder / "train.jsonl"), **reader}},
            "test_reader": {"config": {"data_path": str(folder / "test.jsonl")}},
        },
        "model": {"type": "QuestionAnswering", "optimization": {"learning_rate": RATE}},
        "trainer": {
            "load_parameters": str(folder / "start"),
            "output_path": str(folder / "run"),
            "save_inference_model": False,
        },
    }
    summary = wenxin.train(config)
    print("ours", summary["test"], summary["intervals"], f"{summary['train_seconds']:.0f} s")
    untrained = [
        f"trainer.load_parameters={folder / 'start'}",
        f"trainer.output_path={folder / 'untrained'}",
    ]
    print("untrained", wenxin.evaluate(config, untrained)["test"], flush=True)
    found = [row["answer"] for row in wenxin.load(folder / "run").predict(test)]
    print("ours, scored as the peer is", scores(found, test), flush=True)


def theirs(model: Any, tokenizer: Any, train: Rows, test: Rows) -> None:
    def windows(row: dict[str, Any]) -> list[Any]:
        return list(windows_of(tokenizer, row["question"], row["context"], LENGTH, OVERLAP))

    def loss(rows: Rows) -> torch.Tensor:
        """A window at a time, which saves the padding, after one look-up in the large table."""
        each = [(*window, answer_in(row)) for row in rows for window in windows(row)]
        ids = [inputs.pop("input_ids") for inputs, *_ in each]
        vectors = model.get_input_embeddings()(torch.cat(ids, 1)).split([i.numel() for i in ids], 1)
        total = torch.zeros(())
        for own, (inputs, offsets, answer) in zip(vectors, each, strict=True):
            first, last = torch.tensor(positions_of(offsets, *answer))[:, None]
            total += model(inputs_embeds=own, start_positions=first, end_positions=last, **inputs)[
                0
            ]
        return total / len(each)

    batches = [train[first : first + BATCH] for first in range(0, len(train), BATCH)]
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
        for decays, decay in ((True, 0.01), (False, 0.0))
    ]
    optimizer, steps = torch.optim.AdamW(groups, RATE, fused=True), len(batches)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    began = time.perf_counter()
    for step, batch in enumerate(batches, start=1):
        (value := loss(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step} loss {value.item():.4f}", file=sys.stderr)
    seconds = time.perf_counter() - began
    found = [row["context"][slice(*best_span(model, windows(row), LONGEST)[:2])] for row in test]
    print("transformers", scores(found, test), f"{seconds:.0f} s", flush=True)


def answer_in(row: dict[str, Any]) -> tuple[int, int]:
    """Five of the file's offsets are one too high."""
    text, stated = row["answers"][0]["text"], row["answers"][0]["answer_start"]
    start = stated if row["context"].startswith(text, stated) else stated - 1
    return start + len(text) - len(text.lstrip()), start + len(text.rstrip())


def main(data: str, place: str, side: str | None = None) -> None:
    folder, (train, test) = Path(place), splits(Path(data))
    print(f"{len(train) // EPOCHS} training and {len(test)} test questions", flush=True)
    torch.manual_seed(0)
    off = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(
        ENCODER, num_hidden_layers=LAYERS, **off
    )
    # Its config says BERT, and its tokenizer is XLM-RoBERTa's.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(ENCODER)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "start")
    if side != "transformers":
        ours(folder, train, test)
    if side != "ours":
        theirs(model, tokenizer, train, test)


if __name__ == "__main__":
    main(*sys.argv[1:])
