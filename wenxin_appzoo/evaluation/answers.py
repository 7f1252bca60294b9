"""Exact match and F1 of an extracted answer: SQuAD's, and for Chinese those of CMRC 2018."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

_HAN = "\u4e00-\u9fa5"
_SQUAD_DROPS = str.maketrans("", "", string.punctuation)
_CMRC_DROPS = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
# CMRC's script leaves all between Chinese characters to NLTK, which sets these marks apart.
_LAST_PERIOD = rf"""\.(?=[)\]}}>"'\s]*(?:[{_HAN}]|$))"""
_MARK = rf'[{_HAN};@#$%&?!()\[\]{{}}<>"‘«»\u2012-\u2015]|,(?!\d)|\.{{2,}}|{_LAST_PERIOD}'
_CMRC_UNIT = re.compile(rf"{_MARK}|'s\b|(?:(?!{_MARK}|'s\b)\S)+")


def answer_scores(found: str, answers: Sequence[str], chinese: bool) -> tuple[float, float]:
    """Against the nearest of `answers`. With none, only an empty one is right."""
    if not answers:
        return float(not found), float(not found)
    exact, f1 = zip(*((_cmrc if chinese else _squad)(found, it) for it in answers), strict=True)
    return float(max(exact)), max(f1)


def _squad(*texts: str) -> tuple[bool, float]:
    """Of the words in any order, without case, punctuation or articles."""
    bare = (re.sub(r"\b(an?|the)\b", " ", text.lower().translate(_SQUAD_DROPS)) for text in texts)
    ours, theirs = (text.split() for text in bare)
    shared = (Counter(ours) & Counter(theirs)).total()
    return ours == theirs, 1.0 if ours == theirs else 2 * shared / (len(ours) + len(theirs))


def _cmrc(*texts: str) -> tuple[bool, float]:
    """Of the longest run that both have, in Chinese characters and other words."""
    bare = [text.lower().strip().translate(_CMRC_DROPS) for text in texts]
    ours, theirs = map(_CMRC_UNIT.findall, bare)
    shared = SequenceMatcher(None, ours, theirs, autojunk=False).find_longest_match().size
    return bare[0] == bare[1], 2 * shared / max(len(ours) + len(theirs), 1)
