"""llama.cpp, timed by its own llama-bench on as many prompt and reply tokens as ours handles.

That leaves out loading and a warm-up, as ours does, and also tokenizing and choosing tokens.
python peer_llama.py tune FILE[,FILE...] [CASE] finds the fastest file and settings, and
python peer_llama.py run FILE[,FILE...] [CASE] uses them. CASE is generate, prefill or decode.
"""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from workloads import DECODED, LONG_CONTEXT, LONG_PROMPT, NEW_TOKENS, PROMPTS, prompt_tokens

from wenxin_appzoo.common.runtime import default_threads


def tokens(case: str, part: int = 1) -> str:
    """The case, or 1 / `part` of its reply and context. A reply's first token is the prompt's."""
    return {
        "generate": f"-p 0 -n 0 -pg {prompt_tokens(PROMPTS[0])},{NEW_TOKENS // part - 1}",
        "prefill": f"-p {LONG_PROMPT} -n 0",
        "decode": f"-p 0 -n {DECODED // part} -d {LONG_CONTEXT // part}",
    }[case]


def choices(files: str, case: str) -> list[list[str]]:
    """Groups of alternatives, each with its usual best first."""
    most = default_threads()
    usage = subprocess.run(["llama-bench", "--help"], capture_output=True, text=True).stdout
    # Without FlashAttention, values cannot be quantized. llama-bench has no F32 cache.
    caches = ["1 f16 f16", "0 f16 f16", "1 bf16 bf16", "0 bf16 bf16", "1 q8_0 q8_0", "0 q8_0 f16"]
    # In pieces of under 32 tokens, a prompt goes to llama.cpp's own product instead of BLAS.
    pieces = {"generate": [512, 24], "prefill": [512, 1024, 128], "decode": [512]}[case]
    return [
        [f"-m {file}" for file in files.split(",")],
        ["-fa {} -ctk {} -ctv {}".format(*each.split()) for each in caches],
        [f"-t {count}" for count in (most, most // 2, most // 4) if count > 1 or count == most],
        [f"-ub {size}" for size in pieces],
        ["-lm none", "-lm mmap"] if "--load-mode" in usage else ["-mmp 0", "-mmp 1"],
    ]


def bench(*settings: str) -> dict[str, Any]:
    words = " ".join(["llama-bench -ngl 0 -o json", *settings]).split()
    [result] = json.loads(subprocess.check_output(words))
    return result


def tune(files: str, case: str = "generate") -> str:
    """One group at a time, on a part of the work. The quickest of a few runs counts."""
    groups, work = choices(files, case), tokens(case, part=4)
    repeats = f"--no-warmup -r {2 if case == 'prefill' else 4}"
    best = [group[0] for group in groups]
    result = bench(work, repeats, *best)
    for index, group in enumerate(groups):
        for choice in group[1:]:
            tried = bench(work, repeats, *best[:index], choice, *best[index + 1 :])
            if min(tried["samples_ns"]) < min(result["samples_ns"]):
                best[index], result = choice, tried
    _kept(files, case).write_text(settings := " ".join(best))
    return f"{settings}; {result['build_commit']}, built for {features(result['model_filename'])}"


def features(model: str) -> str:
    """A packaged build may use fewer of the processor's instructions than one's own would."""
    command = ["llama-completion", "-m", model, "-c", "256", "-n", "1", "-p", "Hi", "-no-cnv"]
    log = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr
    return " ".join(re.findall(r"(\w+) = 1 \|", log.partition("CPU :")[2])) or "an unknown CPU"


def run(files: str, case: str = "generate") -> dict[str, float]:
    result = bench(tokens(case), "-r 1", _kept(files, case).read_text())
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return {
        "seconds": result["avg_ns"] / 1e9,
        "peak_memory_mb": peak >> (20 if sys.platform == "darwin" else 10),
    }


def _kept(files: str, case: str) -> Path:
    return Path(files.split(",")[0]).with_name(f"llama_{case}.txt")


if __name__ == "__main__":
    print(json.dumps({"tune": tune, "run": run}[sys.argv[1]](*sys.argv[2:])))
