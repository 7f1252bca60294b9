"""One label, or several, for a text or a pair."""

from typing import Any, ClassVar

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.intervals import Estimates, mean
from wenxin_appzoo.models import probabilities
from wenxin_appzoo.models.class_weighted import ClassWeighted
from wenxin_appzoo.models.metrics import (
    classification_estimates,
    classification_metrics,
    multi_label_estimates,
    multi_label_metrics,
)
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.options import ClassificationOptions, ClassifierOptions, MultiLabelOptions
from wenxin_appzoo.models.probabilities import CALIBRATION_SCORES, sigmoid, softmax
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import Dropout, linear
from wenxin_appzoo.networks.layers.encoder import ACTIVATIONS
from wenxin_appzoo.networks.layers.tokens import Tokens

_MIN_PROB = 1e-8  # A teacher's probabilities are rounded to this.


class Classifier(ClassWeighted):
    """The loss and metrics of any network whose `forward` gives a logit for each class.

    Under a teacher, `batch["teacher"]` has its probabilities, and a row's label may be -1.
    """

    Options: ClassVar[type] = ClassifierOptions
    best_metric = "acc"
    greater_is_better = Model.greater_is_better | dict.fromkeys(CALIBRATION_SCORES, False)
    report_sections = ("coverage", "confusion")
    label_layers = ("classifier",)

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        logits = outputs.astype("float32")
        hard = self.label_loss(logits, batch)
        if "teacher" not in batch.names:
            return {"cross_entropy": hard}
        teacher = self.options.teacher
        probs = paddle.to_tensor(batch["teacher"]).reshape(logits.shape)
        soft = self.teacher_loss(logits, probs, teacher.temperature)
        # The square keeps the gradient's size as the temperature flattens both sides.
        return {
            "cross_entropy": hard * (1 - teacher.weight),
            "teacher_loss": soft * (teacher.weight * teacher.temperature**2),
        }

    def label_loss(self, logits: Tensor, batch: Examples) -> Tensor:
        return self._cross_entropy(logits, batch["label"])

    def teacher_loss(self, logits: Tensor, probs: Tensor, temperature: float) -> Tensor:
        """The Kullback-Leibler divergence from the teacher."""
        taught = F.log_softmax(probs.clip(_MIN_PROB).log() / temperature)
        return (taught.exp() * (taught - F.log_softmax(logits / temperature))).sum()

    def count(self, term: str, batch: Examples) -> float:
        if term != "cross_entropy":
            return len(batch)
        if self.weights_by_class is None or self.options.several_labels:
            return int(_labeled(batch).sum())
        return self._weight_sum(batch["label"])

    def fit_to_dev(self, outputs: np.ndarray, rows: Examples) -> dict[str, Any]:
        fitted: dict[str, Any] = {}
        if self.options.temperature_scaling:
            logits, true = self._choices(outputs, rows)
            if why := probabilities.why_no_temperature(logits, true, len(rows)):
                log.warning(f"The probabilities stay uncalibrated: {why}.")
            else:
                fitted["temperature"] = probabilities.fit_temperature(logits, true)
        if self.options.tune_thresholds:
            fitted |= self._fit_thresholds(outputs, rows["label"], fitted.get("temperature", 1))
        return fitted

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        logits, rows = outputs.detach().astype("float32").numpy(), np.arange(len(batch))
        probs = softmax(logits, self.dev_fit.get("temperature", 1))
        predicted = probabilities.choose(probs, self.dev_fit.get("threshold"))
        seen = {
            "predicted": predicted,
            "confidence": probs[rows, predicted],
            "true": batch["label"],
        }
        if log_losses := self._observe_log_losses(logits, batch):
            seen |= log_losses | {"unscaled_confidence": softmax(logits)[rows, predicted]}
        return seen

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        predicted, true = (observed[key][observed["true"] >= 0] for key in ("predicted", "true"))
        scores = classification_metrics(predicted, true, self.assets.labels.names)
        return scores | probabilities.calibration_scores(observed)

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        estimates = classification_estimates(observed["predicted"], observed["true"])
        return estimates | _log_loss_estimate(observed)

    def _choices(self, logits: np.ndarray, rows: Examples) -> tuple[np.ndarray, np.ndarray]:
        """For each choice between classes, its logits and the right one."""
        each = np.asarray(self.options.choices.logits(logits, rows))
        return each.reshape(-1, each.shape[-1]), rows["label"]

    def _fit_thresholds(
        self, logits: np.ndarray, labels: np.ndarray, temperature: float
    ) -> dict[str, Any]:
        if not probabilities.can_fit_threshold(labels > 0):
            return {}
        second = softmax(logits, temperature)[:, 1]
        return {"threshold": probabilities.fit_threshold(second, labels > 0, macro=True)}

    def _observe_log_losses(self, logits: np.ndarray, batch: Examples) -> dict[str, np.ndarray]:
        """Only where a temperature is asked for or saved. Without one, they are the loss."""
        asked = "temperature_scaling" in self.options.fitted_on_dev
        if self.training or not (asked or "temperature" in self.dev_fit):
            return {}
        choices = self._choices(logits, batch)
        losses = probabilities.log_losses(*choices, self.dev_fit.get("temperature", 1))
        return {"scaled_loss": losses.reshape(len(batch), -1).mean(axis=1)}


class Classification(Classifier):
    Options: ClassVar[type] = ClassificationOptions

    def __init__(
        self, options: ClassificationOptions, config: EncoderNetwork, assets: Assets
    ) -> None:
        super().__init__(options, config, assets)
        width = config.output_size
        self.pooler = linear(width, width, config.initializer_range)
        self.dropout = Dropout(config.classifier_dropout)
        self.classifier = linear(width, len(assets.labels), config.initializer_range)

    def forward(self, tokens: Tokens) -> Tensor:
        pooled = pooled_states(self, tokens)
        return self.classifier(self.dropout(pooled))

    def huggingface_config(self) -> dict[str, Any]:
        if type(self).forward is not Classification.forward:
            return super().huggingface_config()
        return self.labelled_config("ForSequenceClassification")


class MultiLabel(Classification):
    """Each class is a question of its own, and holds where its probability is above a threshold."""

    Options = MultiLabelOptions
    inference_type = "MultiLabelInference"
    best_metric = "micro_f1"

    def label_loss(self, logits: Tensor, batch: Examples) -> Tensor:
        marks = paddle.to_tensor(batch["label"], "float32").reshape(logits.shape)
        losses = F.binary_cross_entropy_with_logits(logits, marks.clip(0), reduction="none")
        weights = self.weights_of(batch["label"])
        factors = (marks >= 0).astype("float32") if weights is None else paddle.to_tensor(weights)
        return (losses * factors).mean(axis=1).sum()

    def teacher_loss(self, logits: Tensor, probs: Tensor, temperature: float) -> Tensor:
        def both(yes: Tensor, no: Tensor) -> Tensor:
            return paddle.stack([yes, no], axis=-1)

        pairs = both(logits, paddle.zeros_like(logits)), both(probs, 1 - probs)
        return super().teacher_loss(*pairs, temperature) / logits.shape[1]

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        logits, labeled = outputs.detach().astype("float32").numpy(), _labeled(batch)
        thresholds = probabilities.thresholds_in(self.dev_fit, self.assets.labels.names)
        probs = sigmoid(logits, self.dev_fit.get("temperature", 1))[labeled]
        chosen, marked = probs > thresholds, batch["label"].reshape(logits.shape)[labeled] > 0
        least_sure = np.where(chosen, probs, 1 - probs).min(axis=1)
        seen = {"chosen": chosen, "marked": marked, "confidence": least_sure}
        return seen | self._observe_log_losses(logits, batch)

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        flags = observed["chosen"], observed["marked"]
        scores = multi_label_metrics(*flags, self.assets.labels.names)
        return scores | probabilities.calibration_scores(observed)

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        estimates = multi_label_estimates(observed["chosen"], observed["marked"])
        return estimates | _log_loss_estimate(observed)

    def scores_by_row(
        self, observed: dict[str, np.ndarray], rows: Examples
    ) -> dict[str, np.ndarray]:
        return {"errors": (observed["chosen"] != observed["marked"]).sum(axis=1)}

    def huggingface_config(self) -> dict[str, Any]:
        return super().huggingface_config() | {"problem_type": "multi_label_classification"}

    def _fit_thresholds(
        self, logits: np.ndarray, labels: np.ndarray, temperature: float
    ) -> dict[str, Any]:
        marked = labels.reshape(logits.shape) > 0
        found = probabilities.fit_thresholds(sigmoid(logits, temperature), marked).tolist()
        return {"thresholds": dict(zip(self.assets.labels.names, found, strict=True))}


def pooled_states(model: Model, tokens: Tokens) -> Tensor:
    """Each row's state, through the model's `pooler`."""
    return ACTIVATIONS[model.config.pooler_activation](model.pooler(model.network.pool(tokens)))


def _log_loss_estimate(observed: dict[str, np.ndarray]) -> Estimates:
    losses = observed.get("scaled_loss")
    return {} if losses is None else {"scaled_loss": mean(losses, positive=True)}


def _labeled(batch: Examples) -> np.ndarray:
    return batch["label"].reshape(len(batch), -1)[:, 0] >= 0
