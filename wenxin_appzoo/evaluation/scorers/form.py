"""Scorers of a reply's form, which need no reference."""

import re
from dataclasses import dataclass

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorer, ScorerOptions


@register
class Regex(Scorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ScorerOptions):
        pattern: str = option(REQUIRED, "A regular expression. A reply that has it scores 1.")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._pattern = re.compile(options.pattern, re.DOTALL)

    def score(self, completion: Completion) -> float:
        return float(bool(self._pattern.search(completion.text)))


@register
class Length(Scorer):
    def score(self, completion: Completion) -> float:
        return len(completion.text)
