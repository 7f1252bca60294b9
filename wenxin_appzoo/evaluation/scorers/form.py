"""Scorers of a reply's form, which need no reference."""

from dataclasses import dataclass
from typing import Literal

from wenxin_appzoo.common.config.options import REQUIRED, option
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.patterns import Pattern
from wenxin_appzoo.evaluation.scorer import Scorer, ScorerOptions


@register
class Regex(Scorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ScorerOptions):
        never_paths = ("pattern",)

        pattern: str = option(REQUIRED, "A regular expression. A reply that has it scores 1.")
        mode: Literal["search", "fullmatch"] = option(
            "search", "Whether it may match anywhere, or must match the whole reply."
        )
        reasoning: bool = option(True, "Whether a `<think>` block is part of the reply.")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        pattern = Pattern(options.pattern, "pattern")
        self._matches = pattern.is_in if options.mode == "search" else pattern.is_all_of

    def score(self, completion: Completion) -> float:
        text = completion.text if self.options.reasoning else completion.answer
        return float(self._matches(text))


@register
class Length(Scorer):
    @dataclass(frozen=True, kw_only=True)
    class Options(ScorerOptions):
        unit: Literal["characters", "tokens"] = option(
            "characters", "What is counted. Tokens include the end token."
        )
        reasoning: bool = option(True, "Whether the characters of a `<think>` block count.")
        target: int | None = option(
            None, "The score is minus the distance from this length.", minimum=0
        )
        min_length: int | None = option(None, "A shorter reply scores 0, and others 1.", minimum=0)
        max_length: int | None = option(None, "A longer reply scores 0, and others 1.", minimum=0)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._is_limited = (options.min_length, options.max_length) != (None, None)
        if self._is_limited and options.target is not None:
            raise ValueError("give a `target` or limits. For both, list two Length scorers")
        if options.max_length is not None and (options.min_length or 0) > options.max_length:
            raise ValueError("`min_length` is above `max_length`, so no reply could score")
        if options.unit == "tokens" and not options.reasoning:
            raise ValueError("tokens are counted with the reasoning. Set `unit` to characters")

    @property
    def greater_is_better(self) -> bool | None:
        is_plain = not self._is_limited and self.options.target is None and self.options.weight == 1
        return None if is_plain else super().greater_is_better

    def score(self, completion: Completion) -> float:
        options = self.options
        text = completion.text if options.reasoning else completion.answer
        length = len(completion.ids if options.unit == "tokens" else text)
        if self._is_limited:
            most = length if options.max_length is None else options.max_length
            return float((options.min_length or 0) <= length <= most)
        return length if options.target is None else -abs(length - options.target)
