"""XLM-RoBERTa and ERNIE-M, which count positions from 2."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.families import bert
from wenxin_appzoo.networks.naming import Naming

_HEADS = {**bert.HUGGING_FACE.heads, **bert.mlm_head("lm_head.dense lm_head.layer_norm lm_head")}
_FOR_TOKENS = replace(bert.HUGGING_FACE, heads=_HEADS, prefixes=("roberta.", ""))
_FOR_TEXTS = replace(  # That classifier has the pooler in its head.
    _FOR_TOKENS,
    body={ours: theirs for ours, theirs in _FOR_TOKENS.body.items() if ours != "pooler"},
    heads=_HEADS | {"pooler": "classifier.dense", "classifier": "classifier.out_proj"},
)


@register("xlm-roberta", "ernie_m")
class XlmRoberta(bert.Bert):
    model_type, architecture = "xlm-roberta", "XLMRoberta"

    @classmethod
    def claims(cls, stated: dict[str, Any]) -> bool:
        is_bert = (stated.get("model_type") or "bert") in bert.MODEL_TYPES
        return is_bert and bool(stated.get("position_offset") or _is_ernie_m(stated))

    @classmethod
    def values_of(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        usual: dict[str, Any] = {"position_offset": stated.get("pad_token_id", 1) + 1}
        if _is_ernie_m(stated):
            usual = {"position_offset": 2, "type_vocab_size": 0, "layer_norm_eps": 1e-5}
        if stated.get("model_type") == "ernie_m":  # Its config lists a size all the same.
            usual["use_sent_id"] = False
        return super().values_of(usual | stated, path)

    @property
    def namings(self) -> tuple[Naming, ...]:
        paddle_nlp = replace(bert.PADDLE_NLP, prefixes=("ernie_m.", ""))
        return _FOR_TEXTS, _FOR_TOKENS, paddle_nlp, bert.WENXIN_CHECKPOINT, bert.WENXIN

    @property
    def huggingface_class(self) -> str | None:
        return self.architecture if self.type_vocab_size and not self.task_type_vocab_size else None

    def export_naming(self, format: str, per_token: bool) -> tuple[Naming, str]:
        return _FOR_TOKENS if per_token else _FOR_TEXTS, "roberta."

    def to_json(self) -> dict[str, Any]:
        # `transformers` starts after the padding's id.
        return super().to_json() | {"pad_token_id": self.position_offset - 1}


def _is_ernie_m(stated: dict[str, Any]) -> bool:
    family = stated.get("model_type") or stated.get("init_class")
    return bool(re.match("ernie_m$|ErnieM[A-Z]", str(family)))
