"""BLEU and ROUGE for Chinese, English and a mix of them: each CJK character is a token."""

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

import numpy as np

from wenxin_appzoo.common.workers import in_chunks

_ROWS = 256
_CJK = re.compile(
    "["
    "\u2e80-\u9fff"  # Radicals, punctuation, kana and the common ideographs.
    "\uac00-\ud7af"  # Hangul.
    "\uf900-\ufaff\U00020000-\U0003ffff"  # Rare ideographs.
    "\uff00-\uffef"  # Full-width forms.
    "]"
)


def text_scores(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Corpus BLEU-4, and the mean F1 of ROUGE-1, -2 and -L, from 0 to 1. Needs a row or more.

    As is usual, BLEU counts case and punctuation, and ROUGE does not. Nothing is stemmed.
    """
    rouge = {"rouge1": array("d"), "rouge2": array("d"), "rougeL": array("d")}
    for a, b in zip(map(_words, outputs), map(_words, references), strict=True):
        rouge["rouge1"].append(_rouge_n(a, b, 1))
        rouge["rouge2"].append(_rouge_n(a, b, 2))
        rouge["rougeL"].append(_rouge_l(a, b))
    return {"bleu": _bleu(outputs, references)} | {name: fmean(it) for name, it in rouge.items()}


def sentence_rouge(output: str, reference: str, n: int | None) -> float:
    """The F1 of ROUGE-n, or with no `n` of ROUGE-L."""
    ours, theirs = _words(output), _words(reference)
    return _rouge_n(ours, theirs, n) if n else _rouge_l(ours, theirs)


def sentence_bleu(output: str, reference: str) -> float:
    return min(_metric().sentence_score(_spaced(output), [_spaced(reference)]).score / 100, 1.0)


def has_cjk(text: str) -> bool:
    return bool(_CJK.search(text))


def _spaced(text: str) -> str:
    return _CJK.sub(r" \g<0> ", text)


def _words(text: str) -> list[str]:
    text = _spaced(unicodedata.normalize("NFKC", text).lower())
    return re.findall(r"[^\W_]+", text) or text.split()  # Symbols count when they are all there is.


@cache
def _metric() -> Any:
    from sacrebleu.metrics.bleu import BLEU  # Slow to import.

    # Without effective_order, perfect outputs of under four tokens would score 0.
    return BLEU(effective_order=True, force=True)


def _bleu(outputs: Sequence[str], references: Sequence[str]) -> float:
    metric = _metric()
    sums = np.zeros(10, np.int64)  # A part at a time, as it holds every n-gram of what it is given.
    for ours, theirs in zip(in_chunks(outputs, _ROWS), in_chunks(references, _ROWS), strict=True):
        part = metric.corpus_score([*map(_spaced, ours)], [[*map(_spaced, theirs)]])
        sums += [*part.counts, *part.totals, part.sys_len, part.ref_len]
    *grams, length, wanted = sums.tolist()
    result = metric.compute_bleu(grams[:4], grams[4:], length, wanted, "exp", effective_order=True)
    return min(result.score / 100, 1.0)  # Rounding can pass 100.


def _rouge_n(output: list[str], reference: list[str], n: int) -> float:
    ours, theirs = (
        Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))
        for words in (output, reference)
    )
    if not (ours and theirs):  # Too short for an n-gram, but it may still be the right answer.
        return float(bool(output) and output == reference)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _rouge_l(output: list[str], reference: list[str]) -> float:
    # The longest common subsequence, with a row of the usual table in one integer: a bit is 0
    # where the row steps up. Long texts would take seconds each cell by cell.
    places: Counter[str] = Counter()
    for index, word in enumerate(reference):
        places[word] |= 1 << index
    row = ones = (1 << len(reference)) - 1
    for word in output:
        matches = row & places[word]
        row = ((row + matches) | (row - matches)) & ones
    common = len(reference) - row.bit_count()
    return 2 * common / (len(output) + len(reference)) if common else 0.0
