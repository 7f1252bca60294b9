"""Synthetic rows for each built-in Reader, as a user's file would have them."""

import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def _pair(a: str, b: str, c: str, flag: bool) -> Row:
    return {"text_a": a, "text_b": b, "label": int(flag)}


def _preference(a: str, b: str, c: str, flag: bool) -> Row:
    return {"prompt": a, "chosen": b, "rejected": c}


def _query(a: str, b: str, c: str, flag: bool) -> Row:
    return {"query": a, "pos": [b], "neg": [c]}


def _document(a: str, b: str, c: str, flag: bool) -> Row:
    return {"text": a + b + c}


# From three texts, and a flag that every other row has.
ROWS: dict[str, Callable[[str, str, str, bool], Row]] = {
    "SftReader": lambda a, b, c, flag: {"prompt": a, "completion": b},
    "KtoReader": lambda a, b, c, flag: {"prompt": a, "completion": b, "label": flag},
    "DpoReader": _preference,
    "RewardReader": _preference,
    "PretrainReader": _document,
    "MaskingReader": _document,
    "EmbeddingReader": _query,
    "RerankerReader": _query,
    "PairReader": _pair,
    "TowerReader": _pair,
    "RankingReader": lambda a, b, c, flag: {"text_a": a, "text_b": b, "text_c": c},
    "ClassificationReader": lambda a, b, c, flag: {"text_a": a, "label": int(flag)},
    "MultiLabelReader": lambda a, b, c, flag: {"text_a": a, "label": ["x", "y"][flag:]},
    "RegressionReader": lambda a, b, c, flag: {"text_a": a, "label": len(a)},
    "TaggingReader": lambda a, b, c, flag: {"text": a, "label": [[0, 2, "x"]]},
    "QuestionReader": lambda a, b, c, flag: {"question": a, "context": b + c, "answer": b},
    "ExtractionReader": lambda a, b, c, flag: {
        "text": a,
        "spo_list": [{"predicate": "x", "subject": [0, 2], "object": [2, 4]}],
    },
}


def synthetic_rows(
    reader: str, count: int, alphabet: list[str], image: Path | None
) -> Iterator[Row]:
    """The same on every rank. Some prompts show the `image`."""
    rng = random.Random(0)
    for index in range(count):
        a, b, c = ("".join(rng.choices(alphabet, k=rng.randint(4, 16))) for _ in range(3))
        row = ROWS[reader](a, b, c, index % 2 == 0)
        if image and "prompt" in row and index % 3 == 0:
            row |= {"images": [str(image)]}
        yield row
