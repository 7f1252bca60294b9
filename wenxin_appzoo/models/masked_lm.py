"""Masked language modeling, to go on with an encoder's pretraining."""

from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples, positions
from wenxin_appzoo.data.masking.masks import mask_token, masked_anew
from wenxin_appzoo.evaluation.intervals import Estimates, proportion
from wenxin_appzoo.models.encoder_options import MaskedLMOptions
from wenxin_appzoo.models.metrics import perplexity_estimates, perplexity_of
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import linear
from wenxin_appzoo.networks.layers.encoder import ACTIVATIONS
from wenxin_appzoo.networks.layers.tokens import Tokens
from wenxin_appzoo.networks.specs import NormSpec


class MaskedLM(Model):
    """Its outputs are the logits of the masked tokens alone, in order."""

    Options = MaskedLMOptions
    inference_type = Options.inference_type
    best_metric = "perplexity"
    report_sections = ()

    def __init__(self, options: MaskedLMOptions, config: EncoderNetwork, assets: Assets) -> None:
        super().__init__(options, config, assets)
        self.mask_id, self.activation = mask_token(assets.tokenizer)[1], config.activation
        self.mlm_dense = linear(config.output_size, config.hidden_size, config.initializer_range)
        self.mlm_norm = NormSpec(config.hidden_size, config.layer_norm_eps).build()
        self.mlm_decoder = nn.Layer()  # Its weight is the word embeddings.
        self.mlm_decoder.bias = self.create_parameter([config.vocab_size], is_bias=True)

    def forward(self, tokens: Tokens, places: Tensor | None = None) -> Tensor:
        """Without `places`, at each mask token."""
        if places is None:
            places = paddle.nonzero(tokens.ids == self.mask_id).reshape([-1])
        hidden = self.mlm_dense(paddle.gather(self.network(tokens), places))
        hidden = self.mlm_norm(ACTIVATIONS[self.activation](hidden))
        return self.network.embeddings.word.logits(hidden).astype("float32") + self.mlm_decoder.bias

    def rows_for_update(self, batch: Examples, seeds: list[list[int]]) -> Examples:
        return masked_anew(batch, seeds, self.assets.tokenizer)

    def run(self, batch: Examples) -> Tensor:
        places = np.flatnonzero(batch["masked_ids"] >= 0)
        return self(self.network.arrange(batch), paddle.to_tensor(places))

    def predict(self, batch: Examples) -> Tensor:
        return self(self.network.arrange(batch))

    def as_probes(self, rows: Examples) -> Examples:
        is_masked = positions(rows.lengths) % 8 == 1
        return rows.with_values(input_ids=np.where(is_masked, self.mask_id, rows["input_ids"]))

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        return {"cross_entropy": _losses(outputs, batch).sum()}

    def count(self, term: str, batch: Examples) -> float:
        return int((batch["masked_ids"] >= 0).sum())

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        logits, masked = outputs.detach(), batch["masked_ids"] >= 0
        row = np.repeat(np.arange(len(batch)), batch.lengths)[masked]
        right = logits.argmax(axis=1).numpy() == batch["masked_ids"][masked]
        each = {"losses": _losses(logits, batch).numpy(), "right": right, "count": None}
        return {name: np.bincount(row, it, len(batch)) for name, it in each.items()}

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        losses, right, count = (observed[name].sum() for name in ("losses", "right", "count"))
        return {"perplexity": perplexity_of(losses / count), "acc": float(right / count)}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        accuracy = proportion(observed["right"], observed["count"])
        return perplexity_estimates(observed["losses"], observed["count"]) | {"acc": accuracy}

    def huggingface_config(self) -> dict[str, Any]:
        if type(self).forward is not MaskedLM.forward:
            return super().huggingface_config()
        return self.labelled_config("ForMaskedLM")


def _losses(logits: Tensor, batch: Examples) -> Tensor:
    targets = paddle.to_tensor(batch["masked_ids"][batch["masked_ids"] >= 0], "int64")
    return F.cross_entropy(logits, targets, reduction="none").reshape([-1])
