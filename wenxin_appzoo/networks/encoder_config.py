"""The sizes of BERT, ERNIE or XLM-R, from Hugging Face's, PaddleNLP's or Wenxin's JSON."""

import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.networks.encoder_names import ENCODER_NAMINGS, ROBERTA_NAMINGS, two_stack_namings
from wenxin_appzoo.networks.naming import Naming

_TWO_STACK_FAMILY = "ernie3"
_TWO_STACK_KEYS = frozenset({"num_sharing_layers", "branch_hidden_size"})
_XLM_R, _ERNIE_M = "xlm-roberta", "ernie_m"
FAMILIES = (
    "bert",
    "ernie",
    "ernie_gram",
    "ernie-gram",
    "skep",
    _TWO_STACK_FAMILY,
    _XLM_R,
    _ERNIE_M,
)
_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")
_PER_STACK = ("hidden_size", "num_attention_heads", "intermediate_size", "hidden_act", *_DROPOUTS)
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_ONLY_VALUE = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "normalize_before": False,
}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The names are those of Hugging Face's `config.json`. A table of 0 rows is left out."""

    kind: ClassVar[str] = "encoder"

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    intermediate_size: int
    max_position_embeddings: int
    type_vocab_size: int = 2
    task_type_vocab_size: int = 0
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float = 0.1
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    position_offset: int = 0  # XLM-R and ERNIE-M count positions from 2.

    @property
    def namings(self) -> tuple[Naming, ...]:
        """Hugging Face's comes first."""
        return ROBERTA_NAMINGS if self.position_offset else ENCODER_NAMINGS

    @property
    def huggingface_class(self) -> str | None:
        """The start of its classes' names in `transformers`, all of which embed segments."""
        if not self.type_vocab_size or (self.position_offset and self.task_type_vocab_size):
            return None
        return "XLMRoberta" if self.position_offset else self.to_json()["model_type"].title()

    @property
    def output_size(self) -> int:
        """The width of the states that a head receives."""
        return self.hidden_size

    @property
    def activation(self) -> str:
        return _ACTIVATIONS[self.hidden_act]

    def of_block(self, index: int) -> "EncoderConfig":
        """A config with the sizes of that block."""
        return self

    def with_dropout(self, rate: float | None) -> "EncoderConfig":
        if rate is None:
            return self
        return replace(
            self,
            hidden_dropout_prob=rate,
            attention_probs_dropout_prob=rate,
            classifier_dropout=rate,
        )

    def to_json(self) -> dict[str, Any]:
        has_tasks = self.task_type_vocab_size > 0
        family = "ernie" if has_tasks else "bert"
        values = {"model_type": family, "use_task_id": has_tasks, **asdict(self)}
        if self.position_offset:  # `transformers` starts after the padding's id.
            values |= {"model_type": _XLM_R, "pad_token_id": self.position_offset - 1}
        return values


@dataclass(frozen=True, kw_only=True)
class TwoStackConfig(EncoderConfig):
    """The large ERNIE 3.0. The inherited sizes are the shared stack's, and `branch_` the task's.

    `num_hidden_layers` counts both. The keys are those of a public port of the 10B model.
    """

    num_sharing_layers: int
    branch_hidden_size: int
    branch_num_attention_heads: int
    branch_intermediate_size: int
    branch_hidden_act: str
    branch_hidden_dropout_prob: float
    branch_attention_probs_dropout_prob: float

    @property
    def namings(self) -> tuple[Naming, ...]:
        return two_stack_namings(self.num_sharing_layers)

    @property
    def output_size(self) -> int:
        return self.branch_hidden_size

    @property
    def huggingface_class(self) -> None:
        return None

    def of_block(self, index: int) -> EncoderConfig:
        if index < self.num_sharing_layers:
            return self
        return replace(self, **{key: getattr(self, f"branch_{key}") for key in _PER_STACK})

    def with_dropout(self, rate: float | None) -> EncoderConfig:
        if rate is None:
            return self
        branch: dict[str, Any] = {f"branch_{key}": rate for key in _DROPOUTS}
        return replace(super().with_dropout(rate), **branch)

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "model_type": _TWO_STACK_FAMILY}


def read_encoder_config(path: Path) -> EncoderConfig:
    stated = read_json(path)
    stated = {**next(iter(stated.get("init_args") or [{}])), **stated}  # PaddleNLP before 2.5
    stated = {key: value for key, value in stated.items() if value is not None}
    _refuse_other_settings(stated, path)
    values = _with_defaults(stated)
    if stated.get("model_type") == _TWO_STACK_FAMILY or _TWO_STACK_KEYS & stated.keys():
        return _two_stacks(values, path)
    return _checked(EncoderConfig, values, path)


def _with_defaults(stated: dict[str, Any]) -> dict[str, Any]:
    family = stated.get("model_type") or stated.get("init_class")
    values = {
        "intermediate_size": 4 * stated.get("hidden_size", 0),
        # Wenxin's files name no family. Its norms, and PaddleNLP's for ERNIE-Gram, use 1e-5.
        "layer_norm_eps": 1e-5 if not family or "gram" in str(family).lower() else 1e-12,
        "classifier_dropout": stated.get("hidden_dropout_prob", 0.1) if family else 0.1,
        **_usual_for(str(family), stated),
        **stated,
    }
    if "sent_type_vocab_size" in stated:
        values["type_vocab_size"] = stated["sent_type_vocab_size"]
    if not stated.get("use_sent_id", True) or family == _ERNIE_M:  # Whose config lists a size.
        values["type_vocab_size"] = 0
    tasks = stated.get("task_type_vocab_size", 3)
    values["task_type_vocab_size"] = tasks if stated.get("use_task_id") else 0
    return values


def _usual_for(family: str, stated: dict[str, Any]) -> dict[str, Any]:
    if family == _XLM_R:
        return {"position_offset": stated.get("pad_token_id", 1) + 1}
    if family == _ERNIE_M or re.match("ErnieM[A-Z]", family):
        return {"position_offset": 2, "type_vocab_size": 0, "layer_norm_eps": 1e-5}
    return {}


def _two_stacks(values: dict[str, Any], path: Path) -> EncoderConfig:
    if values.get("mem_len"):
        raise UserError(f"{path}: recurrence memory is not supported; set mem_len to 0.")
    alike = ("hidden_act", *_DROPOUTS)
    values = {
        "type_vocab_size": 0,
        "branch_intermediate_size": 4 * values.get("branch_hidden_size", 0),
        **{f"branch_{key}": values.get(key, getattr(EncoderConfig, key)) for key in alike},
        **values,
    }
    config = _checked(TwoStackConfig, values, path)
    _check_stack(config.of_block(values["num_sharing_layers"]), "branch_", path)
    if not 0 < values["num_sharing_layers"] < config.num_hidden_layers:
        raise UserError(
            f"{path}: num_sharing_layers must be at least 1 and below num_hidden_layers, which "
            "counts the blocks of both stacks."
        )
    return config


def _checked(shape: type[EncoderConfig], values: dict[str, Any], path: Path) -> EncoderConfig:
    known = {field.name: field.type for field in fields(shape)}
    for key, kind in known.items():
        value: Any = values.get(key, getattr(shape, key, None))
        if type(value) not in (kind, int) or (kind is not str and value < 0):
            found = "is missing" if value is None else f"cannot be {value!r}"
            raise UserError(f"{path}: '{key}' {found}. Is this the config of an encoder?")
    config = shape(**{key: values[key] for key in known if key in values})
    _check_stack(config, "", path)
    return config


def _check_stack(config: EncoderConfig, prefix: str, path: Path) -> None:
    if config.hidden_act not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise UserError(f"{path}: {prefix}hidden_act '{config.hidden_act}' is not one of {known}.")
    if not config.num_attention_heads or config.hidden_size % config.num_attention_heads:
        raise UserError(f"{path}: {prefix}num_attention_heads must divide {prefix}hidden_size.")


def _refuse_other_settings(stated: dict[str, Any], path: Path) -> None:
    only = {**_ONLY_VALUE, "emb_size": stated.get("hidden_size"), "task_id": 0}
    for key, value in only.items():
        if stated.get(key, value) != value:
            raise UserError(f"{path}: {key} = {stated[key]!r} is not supported, only {value!r}.")
