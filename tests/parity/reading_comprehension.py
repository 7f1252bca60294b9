"""Extractive question answering as `transformers` and CMRC 2018's script do it, written plainly."""

import re
from difflib import SequenceMatcher
from functools import cache, partial

import torch
from nltk import word_tokenize

_DROPPED = set("-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
_words = cache(partial(word_tokenize, preserve_line=True))


def windows_of(tokenizer, question, context, length, overlap):
    """Each window's model inputs, and the characters of its tokens: None outside the passage."""
    whole = tokenizer(question, context, return_offsets_mapping=True)
    offsets, parts = whole.pop("offset_mapping"), whole.sequence_ids()
    inside = [place for place, part in enumerate(parts) if part == 1]
    room = length - (len(parts) - len(inside))
    for first in range(0, max(len(inside) - overlap, 1), room - overlap):
        own = set(inside[first : first + room])
        kept = [place for place, part in enumerate(parts) if part != 1 or place in own]
        inputs = {name: torch.tensor([[it[place] for place in kept]]) for name, it in whole.items()}
        yield inputs, [offsets[place] if place in own else None for place in kept]


def positions_of(offsets, start, end):
    """The answer's first and last token, or the window's first if it is not all there."""
    inside = [(place, *span) for place, span in enumerate(offsets) if span]
    if start is None or inside[0][1] > start or inside[-1][2] < end:
        return 0, 0
    first = max(place for place, begins, _ in inside if begins <= start)
    return first, max(first, min(place for place, _, ends in inside if ends >= end))


@torch.no_grad()
def best_span(model, windows, longest):
    """The start and end of the span with the highest sum of logits, and no answer's lead on it."""
    spans, nothing = [], []
    for inputs, offsets in windows:
        outputs = model(**inputs)
        starts, ends = outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()
        inside = [place for place, span in enumerate(offsets) if span]
        nothing.append(starts[0] + ends[0])
        spans += [
            (starts[first] + ends[last], offsets[first][0], offsets[last][1])
            for first in inside
            for last in range(first, min(first + longest, inside[-1] + 1))
        ]
    score, start, end = max(spans, key=lambda span: span[0])
    return start, end, min(nothing) - score


def cmrc_scores(found, answers):
    """Exact match and F1. The script also splits sentences, with data that NLTK must download."""

    def bare(text):
        return "".join(c for c in text.lower().strip() if c not in _DROPPED)

    def units(text):
        stretches = re.findall("[\u4e00-\u9fa5]|[^\u4e00-\u9fa5]+", bare(text))
        return [word for it in stretches for word in _words(it)]

    def f1(ours, theirs):
        shared = SequenceMatcher(None, ours, theirs, autojunk=False).find_longest_match().size
        return shared and 2 / (len(ours) / shared + len(theirs) / shared)

    exact = any(bare(found) == bare(answer) for answer in answers)
    return float(exact), max(f1(units(found), units(answer)) for answer in answers)
