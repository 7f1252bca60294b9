"""The slices of public data that the benchmarks and recorded runs use.

python benchmarks/slices.py DATA FOLDER writes them all.
"""

import csv
import json
import random
import sys
from pathlib import Path
from typing import Any


def write_slices(data: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (split, rows) in {
        "classify": ("train", 96),
        "predict": ("dev", 256),
        "reviews_train": ("train", 1600),
        "reviews_dev": ("dev", 1200),
    }.items():
        lines = (data / f"chnsenticorp/{split}.tsv").read_text(encoding="utf-8").split("\n")
        (folder / f"{name}.tsv").write_text("\n".join(lines[: rows + 1]) + "\n", encoding="utf-8")

    instructions = json.loads((data / "instructions/alpaca_en.json").read_text(encoding="utf-8"))
    pairs = json.loads((data / "preferences/dpo_en.json").read_text(encoding="utf-8"))
    text = "\n\n".join(row["output"] for row in instructions[:100])
    for name, content in {
        "sft": instructions[:48],
        "dpo": [pair for pair in pairs if _characters(pair) <= 1600][:16],
        "grpo": [
            {"prompt": row["instruction"]}
            for row in instructions
            if not row["input"] and len(row["instruction"]) < 80
        ][:12],
        "instructions_train": instructions[:200],
        "instructions_dev": instructions[200:250],
        "short_pairs": sorted(pairs, key=_characters)[:32],
        "long_sample": [{"instruction": "Write at length.", "output": text}],
        "full_rows": [
            {"instruction": "Write.", "output": text[n * 2000 :][:2000]} for n in range(8)
        ],
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))

    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        header, *queries = csv.reader(file)
    write_csv(folder / "embed.csv", [header, *queries[::2]])
    write_csv(folder / "pairs.csv", shuffled_pairs(data / "stsb/en_train.csv")[:960])

    documents = (data / "corpus/c4.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    for name, own in {"web_train": documents[:200], "web_test": documents[-40:]}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(own) + "\n", encoding="utf-8")


def shuffled_pairs(path: Path) -> list[list[str]]:
    """The STS Benchmark's files are sorted by genre."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file))
    random.Random(0).shuffle(rows)
    return rows


def write_csv(path: Path, rows: list[list[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def _characters(pair: dict[str, Any]) -> int:
    """In the prompt and the longer answer."""
    prompt = sum(len(turn["value"]) for turn in pair["conversations"])
    return prompt + max(len(pair[side]["value"]) for side in ("chosen", "rejected"))


if __name__ == "__main__":
    write_slices(Path(sys.argv[1]), Path(sys.argv[2]))
