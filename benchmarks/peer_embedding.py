"""sentence-transformers at its best on a CPU. Each command prints one run's figures.

python peer_embedding.py encode, or train MODEL TRAIN [DEV]
"""

import csv
import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer import evaluation, losses
from workloads import MINILM, queries

from wenxin_appzoo.common.runtime import default_threads, peak_memory

BATCH_SIZE, RATE, GROUP = 32, 3e-5, 16


class LessPadded(st.SentenceTransformer):
    """A batch's rows are fixed, since they are each other's negatives. Running them in groups of
    like length gives the same vectors, and spares most of the padding.
    """

    def forward(self, features: dict[str, Any], **settings: Any) -> dict[str, Any]:
        lengths = features["attention_mask"].sum(1)
        order, vectors = lengths.argsort(), []
        for rows in order.split(GROUP):
            width = int(lengths[rows].max())
            group = {k: v[rows, :width] if torch.is_tensor(v) else v for k, v in features.items()}
            vectors.append(super().forward(group, **settings)["sentence_embedding"])
        return {"sentence_embedding": torch.cat(vectors)[order.argsort()]}


def encode() -> dict[str, float]:
    model, texts = st.SentenceTransformer(MINILM, device="cpu"), queries()
    model.encode(texts[:2])
    began = time.perf_counter()
    model.encode(texts, batch_size=BATCH_SIZE)  # It sorts them by length.
    return {"seconds": time.perf_counter() - began}


def scored_pairs(path: str) -> dict[str, list[Any]]:
    with Path(path).open(encoding="utf-8", newline="") as file:
        first, second, scores = zip(*csv.reader(file), strict=True)
    return {"first": list(first), "second": list(second), "score": list(map(float, scores))}


def train(name: str, path: str, dev: str | None = None) -> dict[str, float]:
    """One epoch of CoSENT, on the rows in the file's order."""
    model = LessPadded(name, device="cpu")

    def in_order(rows: Any, batch_size: int, **_: Any) -> Any:
        return st.DefaultBatchSampler(range(len(rows)), batch_size, drop_last=False)

    with tempfile.TemporaryDirectory() as folder:
        arguments = st.SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            batch_sampler=in_order,
            learning_rate=RATE,
            warmup_steps=0.1,
            weight_decay=0.01,
            optim="adamw_torch_fused",
            use_cpu=True,
            save_strategy="no",
            logging_steps=10,
            report_to=[],
        )
        rows = datasets.Dataset.from_dict(scored_pairs(path))
        trainer = st.SentenceTransformerTrainer(
            model, arguments, rows, loss=losses.CoSENTLoss(model)
        )
        figures = {"seconds": trainer.train().metrics["train_runtime"]}
    if dev:
        scores = evaluation.EmbeddingSimilarityEvaluator(*scored_pairs(dev).values())(model)
        figures["spearman"] = scores["spearman_cosine"]
    return figures


if __name__ == "__main__":
    torch.set_num_threads(default_threads())
    with redirect_stdout(sys.stderr):
        figures = {"encode": encode, "train": train}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({**figures, **peak_memory("cpu")}))
