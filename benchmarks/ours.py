"""Our inference, through the public API. Loading and one short warm-up call are not timed.

python ours.py CASE prints its figures. The cases are predict [RUNTIME [MODEL [DTYPE]]], embed,
generate PROMPTS [MODEL], prefill, decode, and lookup rewriting|story TOKENS.
"""

import json
import sys
import time

from workloads import (
    DECODED,
    LONG_CONTEXT,
    LONG_PROMPT,
    LOOKUP_PROMPTS,
    MINILM,
    NEW_TOKENS,
    PROMPTS,
    SMOLLM,
    queries,
    reviews,
    web_prompt,
)

import wenxin_appzoo
from wenxin_appzoo.common.runtime import peak_memory

Figures = dict[str, float | str]


def predict(runtime: str = "auto", name: str = "output/predict", dtype: str = "auto") -> Figures:
    """By default with the export that configs/predict.json has made."""
    model = wenxin_appzoo.load(name, runtime=runtime, dtype=dtype)
    texts = reviews()
    model.predict(texts[:2])
    began = time.perf_counter()
    model.predict(texts)
    return {"seconds": time.perf_counter() - began}


def embed(name: str = MINILM) -> Figures:
    model, texts = wenxin_appzoo.load(name, batch_size=32), queries()
    model.encode(texts[:2])
    began = time.perf_counter()
    model.encode(texts)
    return {"seconds": time.perf_counter() - began}


def generate(streams: str, name: str = SMOLLM) -> Figures:
    model, prompts = wenxin_appzoo.load(name), PROMPTS[: int(streams)]
    model.predict(prompts, max_new_tokens=2)
    began = time.perf_counter()
    replies = model.predict(prompts, max_new_tokens=NEW_TOKENS)
    seconds = time.perf_counter() - began
    for prompt, reply in zip(prompts, replies, strict=True):
        if reply["finish_reason"] != "length":
            sys.exit(f"The reply to {prompt!r} ended before {NEW_TOKENS} tokens. Choose another.")
    return {"seconds": seconds}


def prefill() -> Figures:
    """Up to the reply's first token. llama-bench, too, warms up on the whole prompt."""
    model, prompt = wenxin_appzoo.load(SMOLLM), web_prompt(LONG_PROMPT)
    model.predict(prompt, max_new_tokens=1)
    began = time.perf_counter()
    model.predict(prompt, max_new_tokens=1)
    return {"seconds": time.perf_counter() - began}


def decode() -> Figures:
    """From the reply's first token on."""
    model, prompt = wenxin_appzoo.load(SMOLLM), web_prompt(LONG_CONTEXT)
    model.predict(PROMPTS[0], max_new_tokens=2)
    endless = {str(token): -100 for token in model.assets.end_ids}
    pieces = model.stream(prompt, max_new_tokens=DECODED + 1, logit_bias=endless)
    times = [time.perf_counter() for _ in pieces]
    if len(times) != DECODED + 1:
        sys.exit(f"The reply came in {len(times)} pieces, so they were not one for each token.")
    return {"seconds": times[-1] - times[0]}


def lookup(task: str, most: str) -> Figures:
    """The whole reply, with the prompt's pass."""
    model, prompt = wenxin_appzoo.load(SMOLLM), LOOKUP_PROMPTS[task]
    model.predict(prompt, max_new_tokens=2)
    began = time.perf_counter()
    [reply] = model.predict(prompt, max_new_tokens=256, prompt_lookup_num_tokens=int(most))
    seconds, text = time.perf_counter() - began, reply["output"]
    if text in prompt:
        sys.exit(f"The reply is only a copy: {text!r}")
    [tokens] = model.assets.tokenizer.ids([text])
    counts = "{drafted_tokens} tokens drafted and {accepted_tokens} accepted"
    note = f"{counts.format(**reply)}, in a reply of {len(tokens)}" if int(most) else ""
    return {"seconds": seconds, "count": len(tokens), "text": text, "note": note}


if __name__ == "__main__":
    wenxin_appzoo.tune_allocator()
    cases = {case.__name__: case for case in (predict, embed, generate, prefill, decode, lookup)}
    print(json.dumps(cases[sys.argv[1]](*sys.argv[2:]) | peak_memory("cpu")))
