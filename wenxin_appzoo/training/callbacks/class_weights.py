"""`model.class_weights`: they are found before training, and the loss must use them."""

from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.batching import BatchPlan
from wenxin_appzoo.models.class_weighted import ClassWeighted
from wenxin_appzoo.models.class_weights import ClassWeightOptions
from wenxin_appzoo.training.callbacks.callback import Callback
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.options import TrainerOptions


class ClassWeights(Callback):
    model: ClassWeighted
    _checked = False

    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        options = job.model.options
        return "train" in job.data and isinstance(options, ClassWeightOptions) and options.weighted

    def prepare(self, checkpoint: Path | None, plan: BatchPlan | None, steps: int) -> None:
        model, rows = self.model, self.job.data["train"]
        model.weights_by_class = model.options.weights_of_classes(rows, model.assets.labels)
        model.used_class_weights = False  # A user's Model may have only our options.

    def on_step_end(self, step: int) -> None:
        """Of a pipeline's ranks, only the last computes the loss."""
        if not (self._checked or self.ranks.any(self.model.used_class_weights)):
            raise UserError(
                f"{self.model.options.type} has a loss of its own, which ignores "
                "model.class_weights. Remove the key, or multiply each label's loss by "
                "self.weights_of(labels)."
            )
        self._checked = True
