"""A Scorer gives a reply a number: a metric in an evaluation, and a reward in GRPO."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from wenxin_appzoo.common.config.options import REQUIRED, TypedOptions, option
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import SCORERS, Registrable
from wenxin_appzoo.evaluation.completion import Completion


class Unscored(ValueError):
    """Why a reply gets no score, for a warning that counts such replies."""


@dataclass(frozen=True, kw_only=True)
class ScorerOptions(TypedOptions):
    registry = SCORERS
    # For a config from a browser: why it may not have this Scorer, and the keys that name no file.
    needs_trust: ClassVar[str] = ""
    never_paths: ClassVar[tuple[str, ...]] = ()

    type: str = option(REQUIRED, "The registered class to use.")
    name: str | None = option(
        None, "The name of its score. Unset: its type, as in `exact_match`.", pattern=r"^[\w.-]+$"
    )
    weight: float = option(1.0, "Its factor in a sum of rewards.")

    @property
    def metric(self) -> str:
        return self.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", self.type).lower()


class Scorer(Registrable):
    """Subclasses give `score`, or `score_batch`. None leaves a reply unscored, which is not 0.

    The constructor refuses bad options, and leaves slow work to the first score.
    """

    registry = SCORERS
    Options: ClassVar[type] = ScorerOptions
    optional: ClassVar[bool] = False  # Its None means "does not apply", so a sum goes on without.

    def __init__(self, options: ScorerOptions) -> None:
        self.options: Any = options  # Of the subclass's `Options`.

    @property
    def greater_is_better(self) -> bool | None:
        """None for a score that is only followed."""
        return self.options.weight > 0 if self.options.weight else None

    def check(self, row: Completion) -> None:
        """Before anything is generated, with no `text`. A ValueError says what the row lacks."""

    def score(self, completion: Completion) -> float | None:
        raise NotImplementedError

    def score_batch(self, completions: Sequence[Completion]) -> Sequence[float | None]:
        outcomes: list[float | Unscored | None] = []
        for completion in completions:
            try:
                outcomes.append(self.score(completion))
            except Unscored as reason:
                outcomes.append(reason)
        return self.counted(outcomes)

    def counted(self, outcomes: Sequence[float | Unscored | None]) -> list[float | None]:
        """With None for each `Unscored`, after one warning for them all."""
        if reasons := Counter(str(it) for it in outcomes if isinstance(it, Unscored)):
            usual = "; ".join(f"{reason} ({count})" for reason, count in reasons.most_common(3))
            log.warning(
                f"The scorer '{self.options.metric}' left {reasons.total()} of {len(outcomes)} "
                f"replies unscored: {usual}."
            )
        return [None if isinstance(it, Unscored) else it for it in outcomes]


class Scorers:
    """Those of one list in a config, by the names of their scores. `key` names that list."""

    def __init__(self, listed: Sequence[ScorerOptions], key: str) -> None:
        self.by_name: dict[str, Scorer] = {}
        for options in listed:
            if (name := options.metric) in self.by_name:
                raise UserError(f"{key}: two scorers are called '{name}'. Give each a `name`.")
            try:
                self.by_name[name] = SCORERS.find(options.type)(options)
            except (UserError, ValueError) as error:
                raise UserError(f"{key}: the scorer '{name}': {_sentence(error)}") from None

    def check(self, row: Completion) -> None:
        for name, scorer in self.by_name.items():
            try:
                scorer.check(row)
            except ValueError as error:
                raise UserError(f"{row.where}: the scorer '{name}': {_sentence(error)}") from None

    def score(self, completions: Sequence[Completion]) -> np.ndarray:
        """`[completions, scorers]`, with NaN for those that are unscored."""
        columns = [_scored(name, scorer, completions) for name, scorer in self.by_name.items()]
        return np.array(columns, float).reshape(len(columns), len(completions)).T

    def total(self, scores: np.ndarray, only: Collection[str] = ()) -> np.ndarray:
        """Each row's weighted sum. NaN if it lacks a part that is not `optional`, or has none."""
        weights = np.array([scorer.options.weight for scorer in self.by_name.values()], float)
        weights *= [not only or name in only for name in self.by_name]
        needed = np.array([not scorer.optional for scorer in self.by_name.values()])
        missing = np.isnan(scores)
        unscored = missing[:, weights != 0].all(axis=1) | missing[:, needed & (weights != 0)].any(
            axis=1
        )
        return np.where(unscored, np.nan, np.nansum(scores * weights, axis=1))


def _scored(name: str, scorer: Scorer, completions: Sequence[Completion]) -> list[float]:
    try:
        scores = list(scorer.score_batch(completions)) if completions else []
    except UserError as error:
        raise UserError(f"The scorer '{name}': {_sentence(error)}") from None
    except Exception as error:
        culprit, cause = _culprit(scorer, completions, error)
        raise _fault(name, culprit, f"raised {type(cause).__name__}: {cause}") from cause
    if len(scores) != len(completions):
        gave = f"gave {len(scores)} scores for {len(completions)} replies"
        raise _fault(name, completions[0], gave)
    return [_number(name, *pair) for pair in zip(completions, scores, strict=True)]


def _culprit(
    scorer: Scorer, completions: Sequence[Completion], error: Exception
) -> tuple[Completion, Exception]:
    """The first reply that fails in the same way alone."""
    for completion in completions:
        try:
            scorer.score_batch([completion])
        except Exception as own:
            if type(own) is type(error):  # A function may need a whole group.
                return completion, own
    return completions[0], error


def _number(name: str, completion: Completion, score: Any) -> float:
    if score is None:
        return math.nan
    if isinstance(score, str) or not hasattr(score, "__float__") or np.ndim(score):
        raise _fault(name, completion, f"gave {score!r:.60}, which is not a number")
    if not math.isfinite(number := float(score)):
        raise _fault(name, completion, f"gave {number}")
    return number


def _fault(name: str, completion: Completion, what: str) -> UserError:
    return UserError(
        f"{completion.where}: the scorer '{name}' {what.rstrip('.')}. The reply was "
        f"{completion.text!r:.200}. A scorer must give a finite number, or None to leave a reply "
        "unscored."
    )


def _sentence(error: Exception) -> str:
    return f"{str(error).rstrip('.')}."
