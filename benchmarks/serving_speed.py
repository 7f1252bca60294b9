"""python serving_speed.py DATA [latency] [throughput]: SmolLM2's server, on loopback.

`latency`: a short request behind a long prompt, a second turn, and several choices.
`throughput`: 32 clients, beside the `llama-server` on PATH. Build that for this processor.
"""

import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import httpx
from servers import WENXIN, Outcome, reply, serving
from workloads import PROMPTS, SMOLLM

import wenxin_appzoo as wenxin
from wenxin_appzoo.common.runtime import default_threads

CLIENTS, NEW_TOKENS, REPEATS = 32, 64, 3


def passage(data: Path, tokens: int) -> str:
    rows = (data / "corpus/c4.jsonl").read_text(encoding="utf-8").splitlines()
    tokenizer = wenxin.load_tokenizer(SMOLLM)
    [ids] = tokenizer.ids(["\n".join(json.loads(row)["text"] for row in rows[:100])])
    return tokenizer.decode(ids[:tokens])


async def uncached(client: httpx.AsyncClient, prompt: object, **rest: object) -> Outcome:
    return await reply(client, prompt, cache_salt=uuid.uuid4().hex, **rest)


async def fairness(client: httpx.AsyncClient, data: Path) -> None:
    """Short requests arrive for as long as the long prompt is being read."""
    text = passage(data, 7970)
    for tokens in (8, 32):
        alone = median(
            [(await uncached(client, PROMPTS[0], max_tokens=tokens)).seconds for _ in range(9)]
        )
        long, ratios = asyncio.create_task(uncached(client, text, max_tokens=1)), []
        while not (await asyncio.wait([long], timeout=1.5))[0]:
            ratios.append((await uncached(client, PROMPTS[0], max_tokens=tokens)).seconds / alone)
        print(
            f"A reply of {tokens} tokens takes {alone:.2f} s alone. Behind a prompt of "
            f"{long.result().usage['prompt_tokens']} tokens, {len(ratios)} took "
            f"{median(ratios):.1f} times that in the median, and at most {max(ratios):.1f}. "
            f"The long one took {long.result().seconds:.1f} s."
        )
    print(f"Alone, it takes {(await uncached(client, text, max_tokens=1)).seconds:.1f} s.")


async def second_turn(client: httpx.AsyncClient, data: Path) -> None:
    asked, times = [{"role": "user", "content": f"Summarize:\n{passage(data, 1900)}"}], []
    for _ in range(REPEATS):
        settings = {"max_tokens": NEW_TOKENS, "cache_salt": uuid.uuid4().hex}
        said = {"role": "assistant", "content": (await reply(client, asked, **settings)).text}
        turns = [*asked, said, {"role": "user", "content": "What is the first topic?"}]
        warm = await reply(client, turns, **settings)
        cold = await uncached(client, turns, max_tokens=NEW_TOKENS)
        assert warm.text == cold.text
        times.append((warm.first_token_seconds, cold.first_token_seconds))
    cached, uncached_seconds = map(median, zip(*times, strict=True))
    print(
        f"A second turn of {warm.usage['prompt_tokens']} tokens, "
        f"{warm.usage['prompt_tokens_details']['cached_tokens']} of them cached, "
        f"starts in {cached:.2f} s, and without the cache in {uncached_seconds:.2f} s: "
        f"{uncached_seconds / cached:.0f} times later, with the same reply."
    )
    one, four = [
        median(
            [(await uncached(client, asked, max_tokens=16, n=n)).seconds for _ in range(REPEATS)]
        )
        for n in (1, 4)
    ]
    print(f"With that prompt and 16 tokens, n=4 takes {four / one:.2f} times as long as n=1.")


async def rate(command: list[object], requests: int = 2 * CLIENTS) -> float:
    """Each prompt differs from its first word on, so only the template's opening is ever cached."""
    numbers, tokens = iter(range(requests)), []

    async def work(client: httpx.AsyncClient) -> None:
        for number in numbers:
            prompt = f"{number}. {PROMPTS[number % len(PROMPTS)]}"
            outcome = await reply(client, prompt, max_tokens=NEW_TOKENS)
            tokens.append(outcome.usage["completion_tokens"])

    async with serving(command) as client:
        began = time.perf_counter()
        await asyncio.gather(*(work(client) for _ in range(CLIENTS)))
        return sum(tokens) / (time.perf_counter() - began)


async def fastest_llama(model: Path, dtypes: list[str], folder: Path) -> list[object]:
    """One choice after another, each kept if it is faster."""
    files = []
    for dtype in dtypes:
        export = "export", model, "--format", "gguf", "--dtype", dtype, "--to", folder / dtype
        subprocess.run([*WENXIN, *map(str, export)], check=True, capture_output=True)
        files.append(["-m", folder / dtype / "model.gguf"])
    choices = [
        files,
        [["-fa", "on"], ["-fa", "off"]],
        [["-np", CLIENTS], ["-np", 16]],
        [["--no-kv-unified"], ["--kv-unified"]],
        [["-ctk", "f16", "-ctv", "f16"], ["-ctk", "f32", "-ctv", "f32"]],
    ]

    def command(chosen: list[list[object]]) -> list[object]:
        usual = ["llama-server", "-t", default_threads(), "-c", 256 * CLIENTS, "--offline"]
        return [*usual, *(word for words in chosen for word in words)]

    best = [first for first, *_ in choices]
    most = await rate(command(best), CLIENTS)
    for index, (_, *others) in enumerate(choices):
        for tried in ([*best[:index], other, *best[index + 1 :]] for other in others):
            if (found := await rate(command(tried), CLIENTS)) > most:
                best, most = tried, found
    return command(best)


async def throughput(folder: Path) -> None:
    wide = folder / "wide"
    subprocess.run([sys.executable, Path(__file__).with_name("full_floats.py"), wide], check=True)
    for model, dtypes in ((SMOLLM, ["f16", "bf16"]), (wide, ["f32"])):
        theirs = await fastest_llama(model, dtypes, folder)
        ours = [*WENXIN, "serve", model]
        sides = [ours, [*ours, "--max-num-seqs", CLIENTS], theirs]
        rates = [[await rate(side) for side in sides] for _ in range(REPEATS)]
        for side, own in zip(sides, zip(*rates, strict=True), strict=True):
            shown = (
                " ".join(map(str, side)).replace(f"{folder}/", "").rpartition("wenxin_appzoo ")[2]
            )
            print(
                f"{median(own):.0f} tokens/s ({min(own):.0f} to {max(own):.0f}): {shown}",
                flush=True,
            )


async def main(data: Path, parts: list[str]) -> None:
    if "latency" in parts:
        async with serving([*WENXIN, "serve", SMOLLM]) as client:
            await fairness(client, data)
            await second_turn(client, data)
    if "throughput" in parts:
        if not shutil.which("llama-server"):
            sys.exit("llama-server is not on PATH. Build it for this processor.")
        with tempfile.TemporaryDirectory() as folder:
            await throughput(Path(folder))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), sys.argv[2:] or ["latency", "throughput"]))
