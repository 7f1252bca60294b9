"""`wenxin preprocess` against bare `tokenizers`: python benchmarks/preprocessing.py DATA"""

import json
import statistics
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

from huggingface_hub import hf_hub_download
from preparation import run_python
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = (
    *("-m", "wenxin_appzoo", "preprocess", "--input", "corpus.jsonl", "--output-prefix", "out"),
    *("--hf-tokenizer-path", MODEL, "--append-eod", "--overwrite"),
)
BATCH = 1000


def write_corpus(data: Path, megabytes: int, path: Path) -> list[str]:
    """Public documents over and over, each made distinct by its number."""
    with (data / "corpus/c4.jsonl").open(encoding="utf-8") as file:
        documents = [json.loads(line)["text"] for line in file]
    texts = []
    with path.open("wb") as file:
        for number, text in enumerate(cycle(documents)):
            texts.append(f"{number} {text}")
            file.write(json.dumps({"text": texts[-1]}, ensure_ascii=False).encode() + b"\n")
            if file.tell() >= megabytes << 20:
                break
    return texts


def bare_seconds(texts: list[str]) -> float:
    """Its fastest call, on all cores, with the texts already in memory and nothing written."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    start = time.perf_counter()
    for at in range(0, len(texts), BATCH):
        tokenizer.encode_batch_fast(texts[at : at + BATCH])
    return time.perf_counter() - start


def main() -> None:
    print("| File | Ours | Memory | Bare `tokenizers` | Ratio |\n|---|---|---|---|---|")
    for megabytes in (20, 200):
        with tempfile.TemporaryDirectory() as name:
            texts = write_corpus(Path(sys.argv[1]), megabytes, Path(name, "corpus.jsonl"))
            runs = []
            for _ in range(3):
                (ours, memory), bare = run_python(Path(name), *COMMAND), bare_seconds(texts)
                runs.append((ours, memory, bare, bare / ours))
            medians = map(statistics.median, zip(*runs, strict=True))
            row = "| {} MB | {:.1f} s | {:.0f} MB | {:.1f} s | {:.2f}\N{MULTIPLICATION SIGN} |"
            print(row.format(megabytes, *medians), flush=True)


if __name__ == "__main__":
    main()
