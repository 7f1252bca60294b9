"""Relations and attributes, scored by whole triples. `data/spans/triples.py` has the scheme."""

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.spans.sequences import texts_of
from wenxin_appzoo.data.spans.triples import (
    LINK_WIDTH,
    found_triples,
    link_angles,
    predicates_of,
    stated_triples,
)
from wenxin_appzoo.evaluation.intervals import Estimates
from wenxin_appzoo.kernels.rotary import Angles, turn_reference
from wenxin_appzoo.models.metrics import count_matches, match_errors, match_estimates, match_metrics
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.options import ExtractionOptions
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import Dropout, linear
from wenxin_appzoo.networks.layers.tokens import Tokens

_PRIOR = -4.0  # Marks are rare. From even odds, the first updates would only learn that.


class Extraction(Model):
    Options = ExtractionOptions
    inference_type = "ExtractionInference"
    best_metric = "f1"
    label_layers = ("classifier",)
    per_token = True

    def __init__(self, options: ExtractionOptions, config: EncoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        self.marks, self.dropout = len(assets.labels), Dropout(config.classifier_dropout)
        self.classifier = linear(config.output_size, self.marks, config.initializer_range)
        self.linker = linear(config.output_size, 2 * LINK_WIDTH, config.initializer_range)

    def forward(self, tokens: Tokens) -> Tensor:
        hidden = self.dropout(self.network(tokens))
        vectors = self.linker(hidden) * LINK_WIDTH**-0.25
        return paddle.concat([self.classifier(hidden) + _PRIOR, vectors], axis=1)

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        widths = [self.marks, LINK_WIDTH, LINK_WIDTH]
        logits, as_subject, as_object = outputs.astype("float32").split(widths, axis=1)
        marked = np.zeros(logits.shape, np.float32)
        marked[tuple(_in_batch(batch, "marks", [1, 0]).T)] = 1
        # One link of weight 0 keeps the layer in the graph when a batch has no triple.
        links = np.concatenate([[[0, 0, 0]], _in_batch(batch, "links", [1, 1, 0])])
        subjects, objects, linked = map(paddle.to_tensor, np.ascontiguousarray(links.T))
        angles = paddle.to_tensor(link_angles(links[:, 1:2] - links[:, :1]), "float32")
        of_objects = as_object.gather(objects)[:, None]
        turned = turn_reference(of_objects, Angles(angles.cos(), angles.sin()))
        scores = (as_subject.gather(subjects) * turned[:, 0]).sum(axis=1)
        real = paddle.to_tensor(np.arange(len(links)) > 0, "float32")
        return {
            "marks_loss": _binary_loss(logits, paddle.to_tensor(marked)).sum(),
            "links_loss": (_binary_loss(scores, linked.astype("float32")) * real).sum(),
        }

    def count(self, term: str, batch: Examples) -> float:
        return int(batch.lengths.sum())

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        found = found_triples(outputs.detach().astype("float32").numpy(), batch, self.marks)
        texts, predicates = texts_of(batch), range(self.marks // 2 - 1)
        said = (
            [
                [triple.as_said(text) for triple in row]
                for row, text in zip(rows, texts, strict=True)
            ]
            for rows in (found, stated_triples(batch))
        )
        return count_matches(next(said), next(said), predicates)

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        return match_metrics(observed["matches"], predicates_of(self.assets.labels))

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        return match_estimates(*observed["row_matches"].T)

    def scores_by_row(
        self, observed: dict[str, np.ndarray], rows: Examples
    ) -> dict[str, np.ndarray]:
        return match_errors(*observed["row_matches"].T)


def _in_batch(batch: Examples, name: str, is_token: list[int]) -> np.ndarray:
    """A column's entries, with their tokens counted from the start of the batch."""
    starts = np.cumsum(batch.lengths) - batch.lengths
    rows = zip(batch.each(name), starts, strict=True)
    return np.concatenate(
        [row.reshape(-1, len(is_token)) + at * np.array(is_token) for row, at in rows]
    )


def _binary_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
