"""Where a question's answers are in its passage."""

import re
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

from wenxin_appzoo.data.spans.offsets import cuts_word, without_spaces
from wenxin_appzoo.data.spans.sequences import Span
from wenxin_appzoo.data.tables import is_empty, structured

_MOST_OCCURRENCES = 1000


def find_answers(context: str, cell: Any, starts: Any, doubts: set[str]) -> list[Span]:
    """Empty for a question without an answer. Raises ValueError for one that is not there."""
    if isinstance(cell, str) and cell not in context:  # A passage may have a `[1]` of its own.
        cell = structured(cell)
    spans: list[Span] = []
    for text, start in _stated(cell, structured(starts)):
        if isinstance(text, bool | list | dict):
            raise ValueError(f"an answer is {text!r:.40}; give the words of the passage")
        if not is_empty(text):
            # Only the first is learned. The others' places do not matter to a score.
            spans.append(_locate(context, str(text), start, set() if spans else doubts))
    return spans


def is_chinese(question: str) -> bool:
    """That decides how it is scored. An English one may quote a name in Chinese characters."""
    return len(re.findall("[\u4e00-\u9fff]", question)) > len(re.findall("[A-Za-z]+", question))


def _stated(cell: Any, starts: Any) -> Iterator[tuple[Any, Any]]:
    """Each answer's text and offset, from objects, lists of either, or objects of lists."""
    if isinstance(cell, dict):
        if "text" not in cell:
            raise ValueError(f"an answer has no 'text', but {', '.join(cell) or 'nothing':.80}")
        cell, starts = cell["text"], cell.get("answer_start", cell.get("start"))
    texts, places = (it if isinstance(it, list) else [it] for it in (cell, starts))
    for text, start in zip_longest(texts, places[: len(texts)]):
        yield from _stated(text, None) if isinstance(text, dict) else [(text, start)]


def _locate(context: str, text: str, start: Any, doubts: set[str]) -> Span:
    if not is_empty(start) and not re.fullmatch(r"-?[0-9]{1,9}(\.0*)?", str(start).strip()):
        raise ValueError(f"answer_start is {start!r:.40}, not a whole number")
    stated = -1 if is_empty(start) else int(float(start))
    if stated >= 0 and context.startswith(text, stated):
        return without_spaces(context, stated, stated + len(text))
    pattern = r"\s+".join(map(re.escape, text.split()))  # A line may end where it has a space.
    found = [it.span() for it in islice(re.finditer(pattern, context), _MOST_OCCURRENCES)]
    if not found:
        raise ValueError(
            f"the answer {text!r:.40} is not in its passage; give it as the passage has it, or "
            "leave it empty for a question without an answer"
        )
    if stated >= 0:
        doubts.add("have an answer that is not at its answer_start, and the nearest one is taken")
        return min(found, key=lambda span: abs(span[0] - stated))
    whole = [span for span in found if not cuts_word(context, span)] or found
    if whole[1:]:
        doubts.add(
            "have an answer that occurs several times, and the first is learned; give an "
            "answer_start to mean another"
        )
    return whole[0]
