"""BERT, and ERNIE up to the base size of 3.0, from Hugging Face, PaddleNLP or Wenxin."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.naming import Naming, per_block

MODEL_TYPES = ("bert", "ernie", "ernie_gram", "ernie-gram", "skep")


def body(*, embeddings: str, block: str, qkv: str, rest: str, pooler: str) -> dict[str, str]:
    """Their layer names, separated by spaces, in the order of ours."""
    tables = (f"network.embeddings.{it}" for it in ("word", "position", "segment", "task", "norm"))
    layers = ("attention_out", "attention_norm", "up", "down", "output_norm")
    in_block = {"qkv": qkv, **dict(zip(layers, rest.split(), strict=True))}
    outside = dict(zip(tables, embeddings.split(), strict=True))
    return outside | per_block(in_block, block) | {"pooler": pooler}


def mlm_head(names: str) -> dict[str, str]:
    """Their dense layer, its norm, and the owner of the tied decoder's bias."""
    return dict(zip(("mlm_dense", "mlm_norm", "mlm_decoder"), names.split(), strict=True))


QA_HEAD = {"qa_outputs": "qa_outputs"}
_MLM = "cls.predictions"
TABLES = (
    "embeddings.word_embeddings embeddings.position_embeddings "
    "embeddings.token_type_embeddings embeddings.task_type_embeddings"
)
HUGGING_FACE = Naming(
    body(
        embeddings=f"{TABLES} embeddings.LayerNorm",
        block="encoder.layer.{}.",
        qkv="attention.self.query attention.self.key attention.self.value",
        rest="attention.output.dense attention.output.LayerNorm intermediate.dense output.dense "
        "output.LayerNorm",
        pooler="pooler.dense",
    ),
    heads={"classifier": "classifier", **QA_HEAD}
    | mlm_head(f"{_MLM}.transform.dense {_MLM}.transform.LayerNorm {_MLM}"),
    prefixes=("bert.", "ernie.", ""),
    transposes_linears=True,
)
PADDLE_NLP = Naming(
    body(
        embeddings=f"{TABLES} embeddings.layer_norm",
        block="encoder.layers.{}.",
        qkv="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        rest="self_attn.out_proj norm1 linear1 linear2 norm2",
        pooler="pooler.dense",
    ),
    heads={"classifier": "classifier"}
    | mlm_head(f"{_MLM}.transform {_MLM}.layer_norm {_MLM}.decoder_bias"),
    prefixes=("ernie.", "ernie_gram.", "skep.", "bert.", ""),
    exact=("mlm_decoder",),
)
WENXIN_CHECKPOINT = Naming(
    body(
        embeddings="word_emb pos_emb sent_emb task_emb ln",
        block="encoder_stack.block.{}.",
        qkv="attn.q attn.k attn.v",
        rest="attn.o ln1 ffn.i ffn.o ln2",
        pooler="pooler",
    ),
    heads={"classifier": "fc_prediction"} | mlm_head("mlm mlm_ln mlm_bias"),
    prefixes=("ernie_model.", ""),
    exact=("mlm_decoder",),
)
WENXIN = Naming(
    body(
        embeddings="word_embedding pos_embedding sent_embedding task_embedding "
        "pre_encoder_layer_norm",
        block="encoder_layer_{}_",
        qkv="multi_head_att_query_fc multi_head_att_key_fc multi_head_att_value_fc",
        rest="multi_head_att_output_fc post_att_layer_norm ffn_fc_0 ffn_fc_1 post_ffn_layer_norm",
        pooler="pooled_fc",
    ),
    heads=mlm_head("mask_lm_trans_fc mask_lm_trans_layer_norm mask_lm_out_fc"),
    suffixes={"linear": (".w_0", ".b_0"), "norm": ("_scale", "_bias"), "table": ("", "")},
)


@register(*MODEL_TYPES)
class Bert(EncoderNetwork):
    @classmethod
    def values_of(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        family = str(stated.get("model_type") or stated.get("init_class") or "")
        # Wenxin's files name no family. Its norms, and PaddleNLP's for ERNIE-Gram, use 1e-5.
        usual = {"layer_norm_eps": 1e-5} if not family or "gram" in family.lower() else {}
        usual |= {} if family else {"classifier_dropout": 0.1}
        values = super().values_of(usual | stated, path)
        if "sent_type_vocab_size" in stated:
            values["type_vocab_size"] = stated["sent_type_vocab_size"]
        return values if stated.get("use_sent_id", True) else values | {"type_vocab_size": 0}

    @property
    def model_type(self) -> str:
        return "ernie" if self.task_type_vocab_size else "bert"

    @property
    def namings(self) -> tuple[Naming, ...]:
        original = replace(HUGGING_FACE, suffixes={"norm": (".gamma", ".beta")})
        return HUGGING_FACE, original, PADDLE_NLP, WENXIN_CHECKPOINT, WENXIN

    @property
    def huggingface_class(self) -> str | None:
        return self.model_type.title() if self.type_vocab_size else None  # All embed segments.

    def export_naming(self, format: str, per_token: bool) -> tuple[Naming, str]:
        return HUGGING_FACE, f"{self.model_type}."

    def to_json(self) -> dict[str, Any]:
        return {"model_type": self.model_type, **super().to_json()}
