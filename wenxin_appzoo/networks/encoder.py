"""What the encoder families share. As it stands it is BERT; each overrides how it differs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.networks.base import Network, Step
from wenxin_appzoo.networks.checks import require_only, without_nulls
from wenxin_appzoo.networks.specs import (
    LAYERS,
    EmbeddingSpec,
    EncoderBlockSpec,
    EncoderEmbeddingsSpec,
    LinearSpec,
    NormSpec,
)

E = TypeVar("E", bound="EncoderNetwork")
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_SUPPORTED = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "normalize_before": False,
    "task_id": 0,
}


@dataclass(frozen=True, kw_only=True)
class EncoderNetwork(Network):
    """The names are those of BERT's `config.json`. A table of 0 rows is left out."""

    layer, kind = f"{LAYERS}.encoder:Encoder", "encoder"
    pooled_token = "cls"

    num_attention_heads: int
    intermediate_size: int
    type_vocab_size: int = 2
    task_type_vocab_size: int = 0
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float = 0.1
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    position_offset: int = 0  # RoBERTa and its kin count positions from 2.

    @classmethod
    def read(cls, stated: dict[str, Any], path: Path) -> "EncoderNetwork":
        stated = without_nulls(stated)
        require_only(stated, _SUPPORTED | {"emb_size": stated.get("hidden_size")}, f"{path}:")
        values = cls.values_of(stated, path)
        for key, kind in cls._keys().items():
            value: Any = values.get(key, getattr(cls, key, None))
            if type(value) not in (kind, int) or (kind is not str and value < 0):
                found = "is missing" if value is None else f"cannot be {value!r}"
                raise UserError(f"{path}: '{key}' {found}. Is this the config of an encoder?")
        network = cls(**{key: values[key] for key in cls._keys() if key in values})
        network.check(path)
        return network

    @classmethod
    def values_of(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        """A config under the names of our fields, with the family's defaults."""
        inner, dropout = 4 * stated.get("hidden_size", 0), stated.get("hidden_dropout_prob", 0.1)
        values = {"intermediate_size": inner, "classifier_dropout": dropout, **stated}
        tasks = stated.get("task_type_vocab_size", 3) if stated.get("use_task_id") else 0
        return values | {"task_type_vocab_size": tasks}

    @classmethod
    def _keys(cls) -> dict[str, Any]:
        return {it.name: it.type for it in fields(cls) if it.name != "frozen"}

    def check(self, path: Path, prefix: str = "") -> None:
        if self.hidden_act not in _ACTIVATIONS:
            known = ", ".join(_ACTIVATIONS)
            raise UserError(
                f"{path}: {prefix}hidden_act '{self.hidden_act}' is not one of {known}."
            )
        if not self.num_attention_heads or self.hidden_size % self.num_attention_heads:
            raise UserError(f"{path}: {prefix}num_attention_heads must divide {prefix}hidden_size.")

    @property
    def activation(self) -> str:
        return _ACTIVATIONS[self.hidden_act]

    def block(self, index: int) -> EncoderBlockSpec:
        width, inner, std = self.hidden_size, self.intermediate_size, self.initializer_range
        return EncoderBlockSpec(
            heads=self.num_attention_heads,
            activation=self.activation,
            hidden_dropout=self.hidden_dropout_prob,
            attention_out_dropout=self.hidden_dropout_prob,
            attention_dropout=self.attention_probs_dropout_prob,
            qkv=LinearSpec(width, 3 * width, std),
            attention_out=LinearSpec(width, width, std),
            attention_norm=NormSpec(width, self.layer_norm_eps),
            up=LinearSpec(width, inner, std),
            down=LinearSpec(inner, width, std),
            output_norm=NormSpec(width, self.layer_norm_eps),
        )

    def parts(self) -> dict[str, Any]:
        def table(rows: int) -> Any:
            return EmbeddingSpec(rows, self.hidden_size, self.initializer_range) if rows else None

        embeddings = EncoderEmbeddingsSpec(
            word=table(self.vocab_size),
            position=table(self.max_position_embeddings),
            segment=table(self.type_vocab_size),
            task=table(self.task_type_vocab_size),
            norm=NormSpec(self.hidden_size, self.layer_norm_eps),
            position_offset=self.position_offset,
            dropout=self.hidden_dropout_prob,
        )
        blocks = list(map(self.block, range(self.num_hidden_layers)))
        return {"embeddings": embeddings, "blocks": blocks}

    @property
    def has_segments(self) -> bool:
        return self.type_vocab_size > 1

    def after_block(self, index: int) -> tuple[str, ...]:
        """Further `parts` that the states pass through there."""
        return ()

    @property
    def steps(self) -> list[Step]:
        depth = self.num_hidden_layers
        steps = [Step("embedding", ("network.embeddings",), self.hidden_size, depth + 2)]
        for index in range(depth):
            path, from_top = f"network.blocks.{index}", depth + 1 - index
            width = self.specs[path].qkv.inputs
            steps.append(Step("encoder_block", (path,), width, from_top))
            if after := tuple(f"network.{name}" for name in self.after_block(index)):
                steps.append(Step("norm", after, width, from_top - (index == depth - 1)))
        return steps

    def configured(self: E, options: Mapping[str, Any], lm_head: bool = True) -> E:
        keys = () if options.get("dropout") is None else self._keys()
        rates = {key: options["dropout"] for key in keys if "dropout" in key}
        return replace(super().configured(options), **rates)

    def shrunk(self, blocks: int, inner: int, vocab_size: int) -> dict[str, Any]:
        return replace(
            self,
            vocab_size=vocab_size,
            num_hidden_layers=min(self.num_hidden_layers, blocks),
            hidden_size=min(self.hidden_size, 16 * self.num_attention_heads),
            intermediate_size=min(self.intermediate_size, inner),
        ).to_json()

    def complete_assets(self, assets: Assets, folder: Path, reader: ReaderConfig | None) -> Assets:
        usable = self.max_position_embeddings - self.position_offset
        return replace(assets, max_positions=usable, takes_pairs=self.type_vocab_size != 1)

    def to_json(self) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in self._keys()}
        return {"use_task_id": self.task_type_vocab_size > 0, **values}
