"""DistilBERT: BERT with no segments, under other names, and with a ReLU in its classifier."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.checks import require_sizes
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.families import bert
from wenxin_appzoo.networks.naming import Naming
from wenxin_appzoo.networks.specs import EncoderBlockSpec

_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    **{key: key for key in ("vocab_size", "max_position_embeddings")},
}
_KEYS = _SIZES | {
    "activation": "hidden_act",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
    "seq_classif_dropout": "classifier_dropout",
    "initializer_range": "initializer_range",
}
_BODY = bert.body(
    embeddings=f"{bert.TABLES} embeddings.LayerNorm",
    block="transformer.layer.{}.",
    qkv="attention.q_lin attention.k_lin attention.v_lin",
    rest="attention.out_lin sa_layer_norm ffn.lin1 ffn.lin2 output_layer_norm",
    pooler="",  # Its classifier has that in the head.
)
_HEADS = {"pooler": "pre_classifier", "classifier": "classifier", **bert.QA_HEAD}
_HEADS |= bert.mlm_head("vocab_transform vocab_layer_norm vocab_projector")


@register("distilbert")
class DistilBert(EncoderNetwork):
    huggingface_class, pooler_activation = "DistilBert", "relu"
    namings = (Naming(_BODY, _HEADS, ("distilbert.", ""), transposes_linears=True),)

    @classmethod
    def values_of(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        require_sizes(stated, _SIZES, f"{path}:")
        # `sinusoidal_pos_embds` only says how the table of positions began. The file has it.
        values = {ours: stated[theirs] for theirs, ours in _KEYS.items() if theirs in stated}
        return {"type_vocab_size": 0, "classifier_dropout": 0.2, **values}

    def block(self, index: int) -> EncoderBlockSpec:
        return replace(super().block(index), attention_out_dropout=0.0)

    def to_json(self) -> dict[str, Any]:
        values = {theirs: getattr(self, ours) for theirs, ours in _KEYS.items()}
        return {"model_type": "distilbert", **values}
