"""Scorers that compare a reply's answer with the right one."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, ClassVar, Literal

from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.data.conversations.keys import listed
from wenxin_appzoo.data.conversations.reasoning import final_answer
from wenxin_appzoo.data.tables import is_empty, structured
from wenxin_appzoo.evaluation.answers import answer_scores
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.numerals import final_number
from wenxin_appzoo.evaluation.overlap import has_cjk, sentence_bleu, sentence_rouge
from wenxin_appzoo.evaluation.patterns import Pattern
from wenxin_appzoo.evaluation.scorer import Scorer, ScorerOptions

_MARKS = str.maketrans("。、“”‘’「」『』《》", '.,""\'\'""""""')


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions(ScorerOptions):
    never_paths = ("column", "extract")

    column: str | None = option(
        None, "The column with the right answer, or a list of them. Unset: the row's last reply."
    )
    extract: str | None = option(
        None,
        "A regular expression whose group picks the answer out of a reply. The last match counts, "
        "and a reply with none scores 0.",
    )


class ReferenceScorer(Scorer):
    """Subclasses give `compare`. Of several right answers, the nearest counts."""

    Options: ClassVar[type] = ReferenceOptions

    def __init__(self, options: ReferenceOptions) -> None:
        super().__init__(options)
        self._extract = Pattern(options.extract, "extract") if options.extract else None

    def compare(self, answer: str, reference: str) -> float:
        raise NotImplementedError

    def check(self, row: Completion) -> None:
        self.references(row)

    def score(self, completion: Completion) -> float:
        references = self.references(completion)
        answer = self._extract.pick(completion.answer) if self._extract else completion.answer
        if not answer or answer.isspace():
            return 0.0
        return max(self.compare(answer, reference) for reference in references)

    def references(self, row: Completion) -> list[str]:
        if (name := self.options.column) is not None:
            return _texts_in(row.column(name), name)
        if not (reply := final_answer(row.reference or "")).strip():
            raise row.lacks("a reply to compare with", "Name the right answer's in `column`")
        # A reply to learn from is written as the model should write its own.
        return [(self._extract and self._extract.pick(reply)) or reply]


@register
class ExactMatch(ReferenceScorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ReferenceOptions):
        normalize: Literal["basic", "squad", "none"] = option(
            "basic",
            "What is ignored. `basic`: case, width, spacing, and quotes and stops at the ends. "
            "`squad`: case, punctuation and articles, or for Chinese what CMRC 2018 ignores. "
            "`none`: only white space at the ends.",
        )

    def compare(self, answer: str, reference: str) -> float:
        if self.options.normalize == "squad":
            texts = _half_width(answer), [_half_width(reference)]
            return answer_scores(*texts, chinese=has_cjk(reference))[0]
        tidy = _basic if self.options.normalize == "basic" else str.strip
        return float(tidy(answer) == tidy(reference))


@register
class TokenF1(ReferenceScorer):
    def compare(self, answer: str, reference: str) -> float:
        answer, reference = (unicodedata.normalize("NFKC", it) for it in (answer, reference))
        # SQuAD's rules leave nothing of the choice "A", and do not split Chinese.
        if has_cjk(answer + reference) or answer_scores("", [reference], chinese=False)[0]:
            return sentence_rouge(answer, reference, 1)
        return answer_scores(answer, [reference], chinese=False)[1]


@register
class Number(ReferenceScorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ReferenceOptions):
        abs_tol: float = option(0.0, "A number this near the right one is right.", minimum=0)
        rel_tol: float = option(0.0, "The same, as a share of the right one.", minimum=0)

    def references(self, row: Completion) -> list[str]:
        references = super().references(row)
        if not (numbers := [it for it in references if final_number(it, is_key=True)]):
            raise ValueError(
                f"the right answer {references[0][-80:]!r} is no plain number. Name another "
                "`column`, or compare it with ExactMatch"
            )
        return numbers

    def compare(self, answer: str, reference: str) -> float:
        ours, theirs = final_number(answer), final_number(reference, is_key=True)
        if not (ours and theirs):
            return 0.0
        values = [ours.value]
        if ours.is_percent != theirs.is_percent:  # "What percent?" may be answered 50, or 0.5.
            values.append(ours.value / 100 if ours.is_percent else ours.value * 100)
        absolute, relative = (
            Fraction(str(it)) for it in (self.options.abs_tol, self.options.rel_tol)
        )
        allowed = max(absolute, relative * abs(theirs.value))
        return float(any(abs(value - theirs.value) <= allowed for value in values))


@register
class Rouge(ReferenceScorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ReferenceOptions):
        variant: Literal["rouge1", "rouge2", "rougeL"] = option(
            "rougeL", "Which F1 it gives. This is also the score's default name."
        )

        @property
        def metric(self) -> str:
            return self.name or self.variant

    def compare(self, answer: str, reference: str) -> float:
        n = {"rouge1": 1, "rouge2": 2}.get(self.options.variant)
        return sentence_rouge(answer, reference, n)


@register
class Bleu(ReferenceScorer):
    def compare(self, answer: str, reference: str) -> float:
        return sentence_bleu(_half_width(answer), _half_width(reference))


def _texts_in(cell: Any, name: str) -> list[str]:
    values = listed(cell)
    spelled = structured(cell)  # A table's cell holds a list as text. "[1, 2]" is an answer.
    if isinstance(cell, str) and isinstance(spelled, list):
        values += [it for it in spelled if isinstance(it, str)]
    if not (values := [it for it in values if not is_empty(it)]):
        raise ValueError(f"the column '{name}' is empty. Fill it in, or remove the row")
    if not all(isinstance(it, str | int | float) for it in values):
        raise ValueError(
            f"the column '{name}' holds {cell!r:.60}. Write a text, a number or a list of them"
        )
    return [f"{it:.15g}" if isinstance(it, float) else str(it) for it in values]


def _basic(text: str) -> str:
    """Marks inside stay, and so does a sign: 3.5 is not 35, nor C++ C."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_MARKS).split())
    text = re.sub(r" (?=[,;:!?\u2e80-\u9fff])|(?<=[,;:!?\u2e80-\u9fff]) ", "", text)
    return text.lstrip("\"'`* ").rstrip("\"'`* .,;:!?") or text


def _half_width(text: str) -> str:
    """Of letters and digits alone, since Chinese punctuation has its own rules."""
    return re.sub("[０-９Ａ-Ｚａ-ｚ]+", lambda found: unicodedata.normalize("NFKC", found[0]), text)
