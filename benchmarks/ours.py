"""Our inference, through the public API. Loading and one short warm-up call are not timed.

python ours.py predict [RUNTIME [MODEL]], embed, or generate PROMPTS [MODEL] prints its figures.
"""

import json
import sys
import time

from workloads import MINILM, NEW_TOKENS, PROMPTS, SMOLLM, queries, reviews

import wenxin_appzoo
from wenxin_appzoo.common.runtime import peak_memory


def predict(runtime: str = "auto", name: str = "output/predict") -> float:
    """By default with the export that configs/predict.json has made."""
    model = wenxin_appzoo.load(name, runtime=runtime)
    texts = reviews()
    model.predict(texts[:2])
    began = time.perf_counter()
    model.predict(texts)
    return time.perf_counter() - began


def embed(name: str = MINILM) -> float:
    model, texts = wenxin_appzoo.load(name, batch_size=32), queries()
    model.encode(texts[:2])
    began = time.perf_counter()
    model.encode(texts)
    return time.perf_counter() - began


def generate(streams: str, name: str = SMOLLM) -> float:
    model, prompts = wenxin_appzoo.load(name), PROMPTS[: int(streams)]
    model.predict(prompts, max_new_tokens=2)
    began = time.perf_counter()
    replies = model.predict(prompts, max_new_tokens=NEW_TOKENS)
    seconds = time.perf_counter() - began
    for prompt, reply in zip(prompts, replies, strict=True):
        if reply["finish_reason"] != "length":
            sys.exit(f"The reply to {prompt!r} ended before {NEW_TOKENS} tokens. Choose another.")
    return seconds


if __name__ == "__main__":
    wenxin_appzoo.tune_allocator()
    seconds = {"predict": predict, "embed": embed, "generate": generate}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps({"seconds": seconds, **peak_memory("cpu")}))
