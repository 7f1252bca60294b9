"""A cross-encoder: one score for a query and a document, which it reads together."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.sentence_transformers import ACTIVATIONS
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import USUAL_MAX_SEQ_LEN
from wenxin_appzoo.data.retrieval.rows import POSITIVE, askers, first_texts, identities, is_scored
from wenxin_appzoo.evaluation.retrieval import ranks_of
from wenxin_appzoo.models.classification import pooled_states
from wenxin_appzoo.models.probabilities import sigmoid
from wenxin_appzoo.models.retrieval.base import Retriever, groups_of
from wenxin_appzoo.models.retrieval.options import RerankerOptions
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import Dropout, linear
from wenxin_appzoo.networks.layers.tokens import Tokens


class Reranker(Retriever):
    Options = RerankerOptions
    inference_type = RerankerOptions.inference_type
    label_layers = ("classifier",)

    def __init__(self, options: RerankerOptions, config: EncoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        width, std = config.output_size, config.initializer_range
        self.pooler, self.dropout = linear(width, width, std), Dropout(config.classifier_dropout)
        self.classifier = linear(width, 1, std)

    def forward(self, tokens: Tokens) -> Tensor:
        """A logit for each sequence."""
        return self.classifier(self.dropout(pooled_states(self, tokens)))

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        wanted = batch["roles"] == POSITIVE
        wanted = batch["score"] / self.options.max_score if is_scored(batch) else wanted
        logits, targets = outputs[:, 0], paddle.to_tensor(wanted, "float32")
        yes, no = F.log_sigmoid(logits), F.log_sigmoid(-logits)
        return {
            "cross_entropy": -(self.options.pos_weight * targets * yes + (1 - targets) * no).sum()
        }

    def count(self, term: str, batch: Examples) -> float:
        return len(batch["roles"])

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        logits = outputs.detach().numpy()[:, 0]
        if is_scored(batch):
            return {"similarity": sigmoid(logits), "score": batch["score"]}
        texts = np.delete(identities(batch), first_texts(batch))
        return {"logit": logits, "text": texts, "query": askers(batch), "role": batch["roles"]}

    def ranks(self, observed: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
        for group in _candidates(observed):
            logits, relevant = observed["logit"][group], observed["role"][group] == POSITIVE
            yield ranks_of(logits[relevant], logits[~relevant])

    def ranked_queries(self, observed: dict[str, np.ndarray]) -> np.ndarray:
        return observed["query"][[group[0] for group in _candidates(observed)]]

    def huggingface_config(self) -> dict[str, Any]:
        activation = {"activation_fn": ACTIVATIONS[self.options.activation]}
        config = self.labelled_config("ForSequenceClassification", ["LABEL_0"])
        return config | {"sentence_transformers": activation}

    def write_modules(self, folder: Path, manifest: Manifest) -> Collection[str]:
        """sentence-transformers takes a cross-encoder's length from its tokenizer."""
        if manifest.reader["config"]["lower_texts"] and not self.assets.tokenizer.lowers:
            raise UserError(
                "Other tools would ignore config.lower_texts. Export as paddle or onnx."
            )
        stated = manifest.reader["config"]["max_seq_len"] or USUAL_MAX_SEQ_LEN
        path, length = folder / "tokenizer_config.json", min(stated, self.assets.max_positions)
        write_json(path, read_json(path) | {"model_max_length": length})
        return ()


def _candidates(observed: dict[str, np.ndarray]) -> Iterator[np.ndarray]:
    """Each query's own documents, each counted once. Without a negative, any order is perfect."""
    for group in groups_of(observed["query"]):
        group = group[np.argsort(observed["role"][group], kind="stable")]  # A positive wins.
        group = group[np.unique(observed["text"][group], return_index=True)[1]]
        if (observed["role"][group] != POSITIVE).any():
            yield group
