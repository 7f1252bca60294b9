"""What the engines that classify have in common: rows sorted by length, tokenizing included.

Loading and a warm-up are not timed. Import an engine only after this module.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from workloads import BATCH_SIZE, MAX_TOKENS, reviews

from wenxin_appzoo.common.runtime import peak_memory

# Both would report to their makers as they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

Engine = Callable[[list[dict[str, np.ndarray]]], list[np.ndarray]]  # From batches to their logits.


def logits(engine: Engine, tokenizer: Tokenizer, texts: list[str], size: int) -> np.ndarray:
    rows = [row.ids for row in tokenizer.encode_batch_fast(texts)]
    lengths = np.array([len(row) for row in rows])
    order, batches = np.argsort(-lengths), []
    for batch in np.split(order, range(size, len(order), size)):
        real = np.arange(lengths[batch].max()) < lengths[batch, None]
        ids, types = np.zeros((2, *real.shape), np.int64)
        ids[real] = np.concatenate([rows[row] for row in batch])
        batches.append({"input_ids": ids, "attention_mask": real, "token_type_ids": types})
    return np.concatenate(engine(batches))[np.argsort(order)]


def seconds(engine: Engine, texts: list[str], size: int = BATCH_SIZE) -> float:
    tokenizer = Tokenizer.from_file("tokenizer.json")
    tokenizer.enable_truncation(MAX_TOKENS)
    logits(engine, tokenizer, texts[:2], size)
    began = time.perf_counter()
    logits(engine, tokenizer, texts, size)
    return time.perf_counter() - began


def main(variants: Callable[[str], list[str]], start: Callable[[str, str], Engine]) -> None:
    """`tune PRECISION` keeps the fastest of that precision's variants; `run PRECISION` times it."""
    job, precision = sys.argv[1:]
    kept = Path(f"{Path(sys.argv[0]).stem}_{precision}.txt")
    if job == "run":
        variant, size = json.loads(kept.read_text())
        spent = seconds(start(variant, precision), reviews(), size)
        print(json.dumps({"seconds": spent, **peak_memory("cpu")}))
        return
    # Each is tried twice, in turn, on two of the run's own batches: a short one and a long one.
    ranked = sorted(reviews(), key=len)
    texts = [text for part in (1, 3) for text in ranked[part * len(ranked) // 4 :][:BATCH_SIZE]]
    tried = variants(precision)
    best = min(tried * 2, key=lambda variant: seconds(start(variant, precision), texts))
    engine = start(best, precision)
    size = min([BATCH_SIZE, 4, 1] * 2, key=lambda size: seconds(engine, texts, size))
    kept.write_text(json.dumps([best, size]))
    print(json.dumps(f"{best}, the fastest of {', '.join(tried)}; {size} row(s) at a time"))
