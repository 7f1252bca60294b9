"""A question with its passage as a row: a sequence for each window. And the way back to a span."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.spans.offsets import without_spaces
from wenxin_appzoo.data.spans.sequences import Span, texts_of
from wenxin_appzoo.data.tokenizers import Tokenizer


class Answer(NamedTuple):
    answer: str
    start: int
    end: int
    score: float


def lay_out_windows(
    question: list[int], passage: list[int], windows: list[range], tokenizer: Tokenizer
) -> dict[str, Any]:
    """`windows` are the passage's tokens in each. The column of that name has, for each, where in
    the sequence they begin, and their own start and stop.
    """
    row: dict[str, Any] = {"input_ids": [], "token_type_ids": [], "sequence_lengths": []}
    opening = tokenizer.wrap(question, [-1])[0].index(-1)
    for window in windows:
        ids, types = tokenizer.wrap(question, passage[window.start : window.stop])
        row["input_ids"] += ids
        row["token_type_ids"] += types
        row["sequence_lengths"].append(len(ids))
    return row | {"windows": [n for it in windows for n in (opening, it.start, it.stop)]}


def answer_places(windows: list[int], spans: np.ndarray, answer: Span | None) -> list[int]:
    """For each window, the answer's first and last token; or 0 twice, if it is not all there."""
    first = last = -1
    if answer and len(spans):
        first = max(int(np.searchsorted(spans[:, 0], answer[0], "right")) - 1, 0)
        first += int(spans[first, 1] <= answer[0])  # It begins with what the tokenizer drops.
        last = max(first, min(int(np.searchsorted(spans[:, 1], answer[1])), len(spans) - 1))
    places = []
    for opening, start, stop in np.reshape(windows, (-1, 3)).tolist():
        is_there = start <= first and last < stop
        places += [is_there * (opening + token - start) for token in (first, last)]
    return places


def find_spans(
    logits: np.ndarray, batch: Examples, longest: int, threshold: float | None
) -> Iterator[Answer]:
    """For each row, the span of at most `longest` tokens whose two logits have the highest sum.

    With a `threshold`, it is empty if every window's first token beats that by more.
    """
    columns = map(batch.each, ("sequence_lengths", "windows", "token_spans"))
    for own, text, lengths, windows, spans in zip(
        batch.by_row(logits), texts_of(batch), *columns, strict=True
    ):
        best, nothing, spans = (-np.inf, 0.0, 0, 0), [], spans.reshape(-1, 2)
        sequences = np.split(own, np.cumsum(lengths)[:-1])
        for sequence, (opening, start, stop) in zip(sequences, windows.reshape(-1, 3), strict=True):
            choices = sequence[np.r_[0, opening : opening + stop - start]]
            probs = np.exp(choices - choices.max(axis=0))
            probs /= probs.sum(axis=0)
            nothing.append((choices[0].sum(), probs[0].prod()))
            if stop > start:
                total, first, last = _best_pair(choices[1:], longest)
                score = probs[1 + first, 0] * probs[1 + last, 1]
                if total > best[0]:
                    best = total, score, spans[start + first, 0], spans[start + last, 1]
        total, score, begins, ends = best
        if total == -np.inf or (threshold is not None and min(nothing)[0] - total > threshold):
            score, begins, ends = min(nothing)[1], 0, 0
        begins, ends = without_spaces(text, int(begins), int(ends))
        yield Answer(text[begins:ends], begins, ends, round(float(score), 6))


def _best_pair(logits: np.ndarray, longest: int) -> tuple[float, int, int]:
    longest = min(longest, len(logits))
    ends = np.pad(logits[:, 1], (0, longest - 1), constant_values=-np.inf)
    sums = logits[:, :1] + sliding_window_view(ends, longest)
    first, further = divmod(int(sums.argmax()), longest)
    return sums[first, further], first, first + further
