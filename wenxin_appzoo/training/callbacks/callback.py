"""A Callback is told what the trainer does, on every rank."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import CALLBACKS, Registrable
from wenxin_appzoo.data.batching import BatchPlan
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.bootstrap import Columns
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.options import CallbackOptions, TrainerOptions


class Callback(Registrable):
    """`step` is always the number of updates made so far.

    `state` is JSON. The first rank's is saved with each checkpoint, and restored before `prepare`.
    """

    registry = CALLBACKS
    Options: ClassVar[type] = CallbackOptions

    def __init__(self, options: CallbackOptions, job: Job) -> None:
        self.options: Any = options  # Of the subclass's `Options`.
        self.job, self.model, self.ranks = job, job.model, job.parallel.ranks
        self.state: dict[str, Any] = {}

    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        """Whether a built-in one runs. Others run where `trainer.callbacks` lists them."""
        return False

    def prepare(self, checkpoint: Path | None, plan: BatchPlan | None, steps: int) -> None:
        """Before any file is touched. A run that only evaluates has no `plan`."""

    def on_train_begin(self, folder: Path, step: int) -> None:
        """One dev row has been evaluated before this, to check `best_metric`."""

    def batches_for_update(self, batches: list[Examples], step: int) -> list[Examples]:
        """In place of all ranks' micro-batches, alike on each rank. An empty one is skipped."""
        return batches

    def on_step_begin(self, step: int) -> None:
        pass

    def on_batch_begin(self, batch: Examples, weight: float) -> None:
        """`weight` is the factor of a mean over its tokens, in the update's loss. A batch with 0
        only keeps its rank in step with the others.
        """

    def on_eval_batch_begin(self, batch: Examples) -> None:
        pass

    def on_step_end(self, step: int) -> None:
        pass

    def extra_scores(self, phase: str, rows: int) -> tuple[dict[str, Any], Columns]:
        """Further scores of so many first rows of `dev` or `test`, and any values by row."""
        return {}, {}

    def metrics(self, training: bool) -> dict[str, Any]:
        """To log with the Model's, for the training or evaluation batches since the last call."""
        return {}

    def on_log(self, phase: str, step: int, values: dict[str, float]) -> None:
        """On the first rank alone."""

    def on_save(self, folder: Path) -> None:
        """On the first rank alone. It may add files to the checkpoint."""

    def on_train_end(self, error: BaseException | None) -> None:
        """`error` is what cut the training short: after a signal, a KeyboardInterrupt."""

    def summary(self) -> dict[str, Any]:
        """For `summary.json`."""
        return {}

    def saved_state(self) -> Any:
        try:
            return json.loads(json.dumps(self.state))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The state of the Callback {self.options.type} must be JSON: {error}."
            ) from None


def start_callbacks(job: Job, trainer: TrainerOptions) -> dict[str, Callback]:
    """By type."""
    chosen = [
        CALLBACKS.options_of(name)(type=name)
        for name in CALLBACKS.built_ins
        if CALLBACKS.find(name).applies(job, trainer)
    ]
    chosen += trainer.callbacks
    return {options.type: CALLBACKS.find(options.type)(options, job) for options in chosen}


@contextmanager
def announced(callbacks: Iterable[Callback], folder: Path, step: int) -> Iterator[None]:
    """Around the training. Each Callback that hears it begin hears it end, however it ends."""

    def end(callback: Callback, _: object, error: BaseException | None, __: object) -> None:
        callback.on_train_end(error)

    with ExitStack() as ends:
        for callback in callbacks:
            ends.push(partial(end, callback))
            callback.on_train_begin(folder, step)
        yield
