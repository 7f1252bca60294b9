"""A bounded load test of `wenxin serve` on loopback: 600 requests, 32 at a time.

They go to SmolLM2 and two adapters, some under a schema. A tenth each are malformed, are far too
large, and leave early. Each of the others must get the reply that it gets alone. Linux only: the
server reports its memory from /proc.
"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from servers import ROUTE, WENXIN, Outcome, body, reply, serving
from structured import SCHEMAS, formatted
from workloads import PROMPTS, SMOLLM

REQUESTS, AT_ONCE, NEW_TOKENS = 600, 32, 32
CACHE_MB = 256  # It is full within the first 100 requests, and then evicts.
ADAPTERS = {"a": 8, "b": 16}  # With their ranks.
MALFORMED = [b'{"messages": [', b"[]", b'{"messages": "hi"}', b'{"messages": [], "top_p": 2}']
OVERSIZE = [
    json.dumps(it, ensure_ascii=False).encode()
    for it in (
        body("word " * 380_000),
        body("很长的文章。" * 100_000),
        body("Hi", response_format=formatted({"enum": list(range(200_000))})),
    )
]
VALID = [
    {"prompt": prompt, "model": model, "response_format": schema and formatted(schema)}
    for model, (prompt, schema) in product(
        ["default", *ADAPTERS], [*dict.fromkeys(PROMPTS[:4]).items(), *list(SCHEMAS.items())[:4]]
    )
]


def train_adapters(folder: Path) -> list[str]:
    """A few updates of the shipped example, which change its replies."""
    subprocess.run([*WENXIN, "init", "sft", folder], check=True, capture_output=True)
    for name, rank in ADAPTERS.items():
        settings = f"trainer.output_path={name}", f"model.lora.rank={rank}", "trainer.max_steps=6"
        command = [*WENXIN, "train", "examples/sft.json", *settings]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return [f"{name}={folder / name}" for name in ADAPTERS]


async def leaving(client: httpx.AsyncClient, prompt: str, midway: bool) -> None:
    """After its first token, or after a second of waiting for a whole reply."""
    if not midway:
        with suppress(httpx.TimeoutException):
            await client.post(ROUTE, json=body(prompt, model="a"), timeout=1)
        return
    async with client.stream("POST", ROUTE, json=body(prompt, stream=True)) as response:
        await anext(response.aiter_raw())


async def gauges(client: httpx.AsyncClient) -> dict[str, float]:
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return {sample.name: sample.value for family in families for sample in family.samples}


def row(name: str, outcomes: list[Outcome], seconds: float) -> str:
    waits = [outcome.first_token_seconds for outcome in outcomes]
    waits = statistics.quantiles(waits, n=20, method="inclusive")
    rate = sum(outcome.usage["completion_tokens"] for outcome in outcomes) / seconds
    return f"| {name} | {rate:.1f} | {waits[9]:.2f} s | {waits[18]:.2f} s |"


def said(outcome: Outcome) -> tuple[Any, ...]:
    return outcome.text, outcome.finish_reason, outcome.usage["completion_tokens"]


async def measure(client: httpx.AsyncClient) -> None:
    print("| Load | Tokens/s | First token, median | 95th percentile |\n|---|---|---|---|")
    began = time.perf_counter()
    alone = [
        await reply(client, **it, max_tokens=NEW_TOKENS, cache_salt=f"alone {i}")
        for i, it in enumerate(VALID)
    ]
    print(row("One at a time", alone, time.perf_counter() - began), flush=True)
    assert len({it.text for it in alone}) > 2 * len(VALID) // 3  # The adapters matter.
    kinds = ["malformed", "oversize", "leaving", *["valid"] * 7] * (REQUESTS // 10)
    (rng := random.Random(0)).shuffle(kinds)
    plan, outcomes, memory = enumerate(kinds), [], []

    async def work() -> None:
        for number, kind in plan:
            if kind == "valid":
                index, salt = rng.randrange(len(VALID)), str(rng.randrange(8))
                found = await reply(client, **VALID[index], max_tokens=NEW_TOKENS, cache_salt=salt)
                assert said(found) == said(alone[index])
                outcomes.append(found)
            elif kind == "leaving":
                await leaving(client, rng.choice(PROMPTS), midway=number % 2 == 0)
            else:
                content = rng.choice(MALFORMED if kind == "malformed" else OVERSIZE)
                response = await client.post(ROUTE, content=content)
                assert response.status_code == 400 and response.json()["error"]["message"]
            if number % 100 == 99:
                memory.append((await gauges(client))["process_resident_memory_bytes"] / 2**20)

    began = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    print(row(f"{AT_ONCE} at a time", outcomes, time.perf_counter() - began))
    left = await gauges(client)
    assert left["wenxin_running"] == left["wenxin_waiting"] == 0
    print(f"\n{len(outcomes)} of {kinds.count('valid')} valid requests got their reply.")
    print("Memory after each 100 requests:", ", ".join(f"{mb:.0f} MB" for mb in memory))


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--prefix-cache-mb", CACHE_MB, "--lora", *train_adapters(Path(folder, "sft"))
        async with serving([*WENXIN, "serve", SMOLLM, *flags, *sys.argv[1:]]) as client:
            await measure(client)


if __name__ == "__main__":
    asyncio.run(main())
