"""A number for a text or a pair."""

from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import set_source, source_of
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.evaluation.bootstrap import bootstrap
from wenxin_appzoo.evaluation.correlation import pearson, spearman
from wenxin_appzoo.evaluation.intervals import Estimates, mean
from wenxin_appzoo.models.classification import pooled_states
from wenxin_appzoo.models.encoder_options import RegressionOptions
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import Dropout, linear
from wenxin_appzoo.networks.layers.tokens import Tokens


class Regression(Model):
    """The head learns standard scores, so that a price needs no other settings than a rating."""

    Options = RegressionOptions
    inference_type = Options.inference_type
    best_metric = "mse"
    greater_is_better = {"mse": False, "mae": False, "pearson": True, "spearman": True}  # noqa: RUF012
    report_sections = ()
    label_layers = ("classifier",)

    def __init__(self, options: RegressionOptions, config: EncoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        width = config.output_size
        self.pooler = linear(width, width, config.initializer_range)
        self.dropout = Dropout(config.classifier_dropout)
        self.classifier = linear(width, 1, config.initializer_range)

    @property
    def scale(self) -> tuple[float, float]:
        return self.options.target_mean or 0.0, self.options.target_std or 1.0

    def forward(self, tokens: Tokens) -> Tensor:
        (shift, factor), pooled = self.scale, pooled_states(self, tokens)
        return self.classifier(self.dropout(pooled)).astype("float32") * factor + shift

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        errors = (outputs[:, 0] - paddle.to_tensor(batch["label"], "float32")) / self.scale[1]
        return {"squared_error": errors.square().sum()}

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        return {"score": outputs.detach().numpy()[:, 0], "label": batch["label"]}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        errors = _errors(observed)
        sizes = {"mse": float(np.square(errors).mean()), "mae": float(errors.mean())}
        return sizes | _correlations(observed)

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        errors, order = _errors(observed), np.argsort(observed["row"])
        sums = {"mae": errors, "mse": errors**2, "loss": (errors / self.scale[1]) ** 2}
        resampled = bootstrap(_correlations, {key: it[order] for key, it in observed.items()})
        return {name: mean(it, positive=True) for name, it in sums.items()} | resampled

    def fresh_layers(self, labels: Labels) -> tuple[str, ...]:
        """Another run's numbers may be on any scale."""
        return self.label_layers

    def fold_head(self) -> dict[str, Any]:
        (shift, factor), head = self.scale, self.classifier
        weight, bias = source_of(head.weight), source_of(head.bias)
        set_source(head.weight, lambda: weight() * factor)
        set_source(head.bias, lambda: bias() * factor + shift)
        changes = {"target_mean": 0.0, "target_std": 1.0}
        self.options = replace(self.options, **changes)
        return changes

    def huggingface_config(self) -> dict[str, Any]:
        if type(self).forward is not Regression.forward:
            return super().huggingface_config()
        config = self.labelled_config("ForSequenceClassification", ["score"])
        return config | {"problem_type": "regression"}


def _errors(observed: dict[str, np.ndarray]) -> np.ndarray:
    return np.abs(observed["score"].astype(float) - observed["label"])


def _correlations(observed: dict[str, np.ndarray]) -> dict[str, float]:
    sides = observed["score"], observed["label"]
    return {"pearson": pearson(*sides), "spearman": spearman(*sides)}
