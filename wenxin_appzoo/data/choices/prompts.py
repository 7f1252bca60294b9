"""A question's prompt, as lm-evaluation-harness writes it for `mmlu`, `ceval-valid` and `cmmlu`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from wenxin_appzoo.data.choices import subjects
from wenxin_appzoo.data.choices.files import LETTERS, Question

_HAN = re.compile("[\u4e00-\u9fff]")


@dataclass(frozen=True)
class Style:
    description: str
    cue: str
    subjects: Mapping[str, str] = field(default_factory=dict)

    def prompt(self, question: Question, shots: Sequence[Question]) -> str:
        subject = self.subjects.get(question.subject, question.subject.replace("_", " "))
        opening = [self.description.format(subject)] if subject else []
        solved = (self._asked(shot) + continuations(shot)[shot.answer] for shot in shots)
        return "\n\n".join([*opening, *solved, self._asked(question)])

    def _asked(self, question: Question) -> str:
        return "\n".join([question.text, *lettered(question), self.cue])


MMLU = Style("The following are multiple choice questions (with answers) about {}.", "Answer:")
CEVAL = Style("以下是中国关于{}的单项选择题，请选出其中的正确答案。", "答案：", subjects.CEVAL)
CMMLU = Style("以下是关于{}的单项选择题，请直接给出正确答案的选项。", "答案：", subjects.CMMLU)


def style_of(questions: Sequence[Question]) -> Style:
    """By their language. Of the Chinese ones, only C-Eval's have a column `id`."""
    if 2 * sum(bool(_HAN.search(it.text)) for it in questions) < len(questions):
        return MMLU
    return CEVAL if questions[0].has_id else CMMLU


def lettered(question: Question) -> list[str]:
    return [f"{letter}. {it}" for letter, it in zip(LETTERS, question.choices, strict=False)]


def continuations(question: Question) -> list[str]:
    """What is scored for each choice."""
    return [f" {letter}" for letter in LETTERS[: len(question.choices)]]
