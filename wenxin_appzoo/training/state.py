"""How far a run has come. With the weights and the optimizer, it is all that resuming needs."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.manifest import MANIFEST_FILE
from wenxin_appzoo.checkpoints.relocation import has_moved
from wenxin_appzoo.checkpoints.run_layout import STATE_FILE, checked_json
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log


@dataclass
class State:
    """There is no random state: each update seeds itself from the run's seed and its step."""

    course: dict[str, Any]  # See `signature.py`.
    step: int = 0
    examples: int = 0
    tokens: int = 0
    train_seconds: float = 0.0
    best_step: int | None = None
    best_score: float | None = None
    best_loss: float | None = None  # On dev, at that step. Format 1 has none, so loses a tie.
    evaluations_since_best: int = 0
    evaluation_due: bool = False  # A signal cut this step's evaluation short.
    # Checkpoints saved only as the best, by the clock or on a signal. They go once superseded.
    provisional: list[int] = field(default_factory=list)
    precision: str = "fp32"
    loss_scale: dict[str, Any] | None = None
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)  # The last, by phase.
    start_scores: dict[str, dict[str, Any]] = field(default_factory=dict)  # Before the first step.
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)  # Their states, by type.

    @classmethod
    def read(cls, path: Path) -> "State":
        values = read_json(path)
        if "callbacks" not in values:  # Format 1
            values["callbacks"] = {"Reference": {"seconds": values.pop("reference_seconds", 0.0)}}
            values["precision"] = "fp16" if values.get("loss_scale") else "fp32"
            if lora := values["course"].get("lora"):
                lora |= {"type": "Lora", "dora": False}
        return cls(**values)

    @classmethod
    def of(cls, folder: Path | None) -> "State | None":
        """If a checkpoint of ours has it undamaged. `transformers` has a file of the same name."""
        if folder and (folder / MANIFEST_FILE).is_file() and checked_json(folder / STATE_FILE):
            return cls.read(folder / STATE_FILE)
        return None

    def advance(self, lengths: np.ndarray, seconds: float) -> None:
        """Count a step over rows of these lengths."""
        self.step += 1
        self.examples += len(lengths)
        self.tokens += int(lengths.sum())
        self.train_seconds += seconds

    def note_save(self, lasting: bool) -> None:
        self.provisional = [step for step in self.provisional if step != self.step]
        self.provisional += [] if lasting else [self.step]

    def consider(self, metric: str, greater_is_better: bool) -> None:
        """Note the last dev scores. Exactly those that are the new best renew patience."""
        score, loss = self.scores["dev"][metric], _finite(self.scores["dev"].get("loss"))
        now = _merit(score, loss, greater_is_better)
        if now > _merit(self.best_score, self.best_loss, greater_is_better):
            self.best_step, self.best_score, self.evaluations_since_best = self.step, score, 0
            self.best_loss = loss
        else:
            self.evaluations_since_best += 1

    def continued(self, course: dict[str, Any], checkpoint: Path, allow_changes: bool) -> "State":
        """A step number means little on other data or another schedule."""
        changed = [key for key, now in course.items() if self._differs(key, now)]
        changes = ", ".join(f"{key} ({self.course[key]} -> {course[key]})" for key in changed)
        if changed and not allow_changes:
            raise UserError(
                f"Cannot resume from {checkpoint}, because these have changed: {changes}. Restore "
                "them, set trainer.allow_changes=true, start a new run from its weights with "
                "trainer.load_parameters, or start afresh in another output folder."
            )
        if changed:
            log.warning(f"Resuming although these have changed: {changes}.")
        # The old best is no yardstick then.
        if {"dev data", "best_metric", "greater_is_better"} & set(changed):
            return replace(
                self,
                course=course,
                best_step=None,
                best_score=None,
                best_loss=None,
                evaluations_since_best=0,
                provisional=[step for step in self.provisional if step != self.best_step],
                scores={},
                start_scores={},
            )
        return replace(self, course=course)

    def _differs(self, key: str, now: Any) -> bool:
        before = self.course.get(key, now)
        names_model = key in ("model.pretrained", "trainer.load_parameters") and before and now
        return bool(before != now and not (names_model and has_moved(before, now)))


def _merit(score: float | None, loss: float | None, maximize: bool) -> tuple[float, ...]:
    """Higher is better: the score decides, and of equal scores the lower loss. NaN is the worst."""
    if score is None or math.isnan(score):
        return ()
    return score if maximize else -score, -(math.inf if loss is None else loss)


def _finite(loss: float | None) -> float | None:
    return loss if loss is not None and math.isfinite(loss) else None
