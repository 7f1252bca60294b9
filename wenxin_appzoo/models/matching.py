"""Whether two texts match: read together, or each by the same encoder on its own."""

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.intervals import Estimates, proportion, roc_auc
from wenxin_appzoo.models.classification import Classification, Classifier, pooled_states
from wenxin_appzoo.models.metrics import auc, best_threshold
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.options import MatchingOptions, RankingOptions, TowerMatchingOptions
from wenxin_appzoo.models.pooling import Pooling
from wenxin_appzoo.models.pooling_options import pools
from wenxin_appzoo.models.probabilities import USUAL_THRESHOLD, can_fit_threshold
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import Dropout, linear
from wenxin_appzoo.networks.layers.tokens import Tokens


class Matcher(Classifier):
    """With two classes, also how well the second one's probability ranks the pairs."""

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        logits = outputs.detach().astype("float32").numpy()
        return super().observe(outputs, batch) | {"margin": logits[:, 1] - logits[:, 0]}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        scores, true = super().metrics(observed), observed["true"]
        if len(self.assets.labels) > 2 or not scores:
            return scores
        return {"auc": auc(observed["margin"][true >= 0], true[true >= 0] > 0), **scores}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        estimate = roc_auc(observed["margin"], observed["true"] > 0, observed["row"])
        return {"auc": estimate, **super().estimate_scores(observed)}


class Matching(Matcher, Classification):
    Options = MatchingOptions


class TowerMatching(Matcher):
    """The head also gets the two vectors' difference and product, which it is slow to find."""

    Options = TowerMatchingOptions
    sequences = 2

    def __init__(
        self, options: TowerMatchingOptions, config: EncoderNetwork, assets: Assets
    ) -> None:
        super().__init__(options, config, assets)
        width, std = config.output_size, config.initializer_range
        width = options.pooled_size(width) if pools(options) else width
        _add_pooling(self)
        self.dropout = Dropout(config.classifier_dropout)
        self.comparer = linear(4 * width, options.hid_dim, std)
        self.classifier = linear(options.hid_dim, len(assets.labels), std)

    def forward(self, tokens: Tokens) -> Tensor:
        pooled = _vectors(self, tokens)
        a, b = pooled.reshape([-1, 2 * pooled.shape[-1]]).chunk(2, axis=1)
        features = self.dropout(paddle.concat([a, b, (a - b).abs(), a * b], axis=1))
        return self.classifier(paddle.tanh(self.comparer(features)))


class Ranker(Model):
    """Subclasses give `vectors`. A pair's score is its cosine, scaled to lie between 0 and 1."""

    inference_type = "SimilarityInference"
    best_metric = "auc"
    report_sections = ("coverage", "confusion")
    sequences = 2

    def vectors(self, tokens: Tokens) -> Tensor:
        """One for each text."""
        raise NotImplementedError

    def forward(self, tokens: Tokens, texts: int = 2) -> Tensor:
        """The score of each later text of a row against the first."""
        vectors = self.vectors(tokens).astype("float32")
        vectors = vectors * paddle.rsqrt((vectors * vectors).sum(axis=1, keepdim=True) + 1e-12)
        vectors = vectors.reshape([-1, texts, vectors.shape[-1]])
        return ((vectors[:, :1] * vectors[:, 1:]).sum(axis=2) + 1) / 2

    def run(self, batch: Examples) -> Tensor:
        return self(self.network.arrange(batch), int(batch.sequence_counts[0]))

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        """Labeled pairs are only scored, so theirs is the distance from the label."""
        if "label" in batch.names:
            labels = paddle.to_tensor(batch["label"], "float32")
            return {"squared_error": ((outputs[:, 0] - labels) ** 2).sum()}
        lead = 2 * (outputs[:, 0] - outputs[:, 1])  # In cosines.
        return {"hinge": F.relu(self.options.margin - lead).sum()}

    def fit_to_dev(self, outputs: np.ndarray, rows: Examples) -> dict[str, Any]:
        pairs = _pairs(outputs, rows)
        if not can_fit_threshold(pairs["match"]):
            return {}
        return {"threshold": best_threshold(pairs["score"], pairs["match"])[0]}

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        seen = _pairs(outputs.detach().numpy(), batch)
        if "threshold" in self.dev_fit:
            seen["above"] = seen["score"].astype(float) > self.dev_fit["threshold"]
        if "label" in batch.names:  # Pairs, as in prediction.
            above, score = _above(seen), seen["score"].clip(0, 1)
            confidence = np.where(above, score, 1 - score)
            seen |= {"predicted": 1 * above, "true": batch["label"], "confidence": confidence}
        return seen

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        scores, matches = observed["score"], observed["match"]
        threshold, accuracy = best_threshold(scores, matches)
        return {
            "auc": auc(scores, matches),
            "acc": float(_right(observed).mean()),
            "best_threshold": threshold,
            "acc_at_best_threshold": accuracy,
            **({"ordered": float(observed["ordered"].mean())} if "ordered" in observed else {}),
        }

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        scores, matches, rows = observed["score"], observed["match"], observed["row"]
        right = _right(observed).reshape(len(rows), -1)  # A triple is two pairs.
        return {
            "auc": roc_auc(scores, matches, rows.repeat(right.shape[1])),
            "acc": proportion(right.sum(axis=1), right.shape[1]),
            # Fitted to these very rows.
            **dict.fromkeys(["best_threshold", "acc_at_best_threshold"]),
            "ordered": proportion(observed["ordered"]) if "ordered" in observed else None,
        }


class Ranking(Ranker):
    Options = RankingOptions

    def __init__(self, options: RankingOptions, config: EncoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        _add_pooling(self)

    def vectors(self, tokens: Tokens) -> Tensor:
        return _vectors(self, tokens)


def _add_pooling(model: Model) -> None:
    config: Any = model.config
    if pools(model.options):
        model.pooling = Pooling(model.options, config)
    else:
        model.pooler = linear(config.output_size, config.output_size, config.initializer_range)


def _vectors(model: Model, tokens: Tokens) -> Tensor:
    if pools(model.options):
        return model.pooling(model.network, tokens)
    return pooled_states(model, tokens)


def _pairs(scores: np.ndarray, rows: Examples) -> dict[str, np.ndarray]:
    """Each pair's score, and whether it is a match. A triple is two pairs."""
    if "label" in rows.names:
        return {"score": scores[:, 0], "match": rows["label"] > 0}
    matches, ordered = np.tile([True, False], len(rows)), scores[:, 0] > scores[:, 1]
    return {"score": scores.ravel(), "match": matches, "ordered": ordered}


def _above(observed: dict[str, np.ndarray]) -> np.ndarray:
    return observed.get("above", observed["score"] > USUAL_THRESHOLD)


def _right(observed: dict[str, np.ndarray]) -> np.ndarray:
    return _above(observed) == observed["match"]
