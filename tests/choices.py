"""Made-up multiple-choice questions, in the layouts that benchmarks are published in."""

import csv
import random
from pathlib import Path

from tests.language import write_rows

WORDS = {
    "en": ["red", "a, b", 'the "sea"', "None", "42", "two\nlines"],
    "zh": [*"心肝脾肺肾", "胃，肠"],
}


def questions(count, language="en", seed=0):
    """Each is its text, four choices, and the right one's place."""
    rng, asked = random.Random(seed), {"en": "Which is {}?", "zh": "第{}个是"}[language]
    return [
        (asked.format(100 * seed + n), rng.sample(WORDS[language], 4), rng.randrange(4))
        for n in range(count)
    ]


def write_questions(path, rows, layout):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if layout == "hub":
        subject = {"subject": path.stem.removesuffix("_test").removesuffix("_dev")}
        return write_rows(
            path, [{"question": q, "choices": c, "answer": a} | subject for q, c, a in rows]
        )
    table = [[text, *choices, "ABCD"[answer]] for text, choices, answer in rows]
    if layout == "ceval":
        table = [[n, *row, "略"] for n, row in enumerate(table)]
        table.insert(0, ["id", "question", *"ABCD", "answer", "explanation"])
    if layout == "cmmlu":
        table = [["", "Question", *"ABCD", "Answer"], *([n, *it] for n, it in enumerate(table))]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(table)
    return path
