"""A tag for each word, scored by whole entities."""

from typing import Any

import numpy as np
from paddle import Tensor

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.spans.entities import Scheme
from wenxin_appzoo.evaluation.intervals import Estimates
from wenxin_appzoo.models.class_weighted import ClassWeighted
from wenxin_appzoo.models.metrics import count_matches, match_errors, match_estimates, match_metrics
from wenxin_appzoo.models.options import TaggingOptions
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import Dropout, linear
from wenxin_appzoo.networks.layers.tokens import Tokens


class Tagging(ClassWeighted):
    Options = TaggingOptions
    inference_type = "TaggingInference"
    best_metric = "f1"
    label_layers = ("classifier",)
    per_token = True

    def __init__(self, options: TaggingOptions, config: EncoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        self.scheme = Scheme(assets.labels.names)
        self.dropout = Dropout(config.classifier_dropout)
        self.classifier = linear(config.output_size, len(assets.labels), config.initializer_range)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.classifier(self.dropout(self.network(tokens)))

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        return {"cross_entropy": self._cross_entropy(outputs.astype("float32"), batch["tags"])}

    def count(self, term: str, batch: Examples) -> float:
        return self._weight_sum(batch["tags"])

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        """Entities in words that were cut off count as missed."""
        scheme, tags = self.scheme, outputs.detach().astype("float32").numpy().argmax(axis=1)
        rows = zip(batch.by_row(tags), batch.each("word_places"), strict=True)
        found = [scheme.entities(own[places]) for own, places in rows]
        stated = list(map(scheme.entities, batch.each("word_tags")))
        return count_matches(found, stated, scheme.kinds)

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        return match_metrics(observed["matches"], self.scheme.kinds)

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        return match_estimates(*observed["row_matches"].T)

    def scores_by_row(
        self, observed: dict[str, np.ndarray], rows: Examples
    ) -> dict[str, np.ndarray]:
        return match_errors(*observed["row_matches"].T)

    def huggingface_config(self) -> dict[str, Any]:
        if type(self).forward is not Tagging.forward:
            return super().huggingface_config()
        return self.labelled_config("ForTokenClassification")
