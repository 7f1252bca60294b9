"""A model family: how its `config.json` reads, what it is made of, and what it can do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import NETWORKS, Registrable
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.networks.gguf import GgufLayout
from wenxin_appzoo.networks.naming import Naming
from wenxin_appzoo.networks.params import LayerSpec, ParamSpec, walk

N = TypeVar("N", bound="Network")
T = TypeVar("T")


class Step(NamedTuple):
    """Layers that run together. Pipelines, layer-wise decay and the memory planner go by steps."""

    kind: str  # Which of the planner's estimates applies.
    layers: tuple[str, ...]  # Their paths, such as `network.blocks.0`.
    width: int
    from_top: int  # Layer-wise decay lowers its learning rate so many times.
    joined: bool = False  # No pipeline cuts between it and the step before.
    tokens: int = 1  # Its inputs for each token of a row.

    def among(self, named: Mapping[str, T]) -> dict[str, T]:
        """The entries of its own layers and parameters."""
        prefixes = tuple(f"{layer}." for layer in self.layers)
        return {name: value for name, value in named.items() if name.startswith(prefixes)}


@dataclass(frozen=True, kw_only=True)
class Network(LayerSpec, Registrable):
    """Registered under its `model_type`. A Model gets one as `config`, and `build` gives the
    Paddle layer that becomes its `network`.
    """

    registry = NETWORKS
    kind: ClassVar[str]  # A Model's options ask for one by this name.
    can_generate: ClassVar[bool] = False
    intermediate_output: ClassVar[str | None] = None  # A layer whose output a prediction can save.
    bf16_params: ClassVar[tuple[str, ...]] = ()  # In a quantized export; int8 after GPTQ.
    unembedded_tokens: ClassVar[tuple[str, ...]] = ()  # Its tokenizer may list them past the end.
    in_megatron: ClassVar[bool] = False  # Whether Megatron has its block. Not inherited.
    pooler_activation: ClassVar[str] = "tanh"
    pooled_token: ClassVar[str | None] = None  # Whose state its `pool` gives: `cls` or `lasttoken`.
    usual_pooling: ClassVar[str] = "mean"  # For an embedding model that states none.
    static_scales: ClassVar[bool] = True  # Whether its activations can be quantized so.

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    max_position_embeddings: int
    frozen: tuple[str, ...] = ()  # The paths of layers that are neither trained nor adapted.

    @classmethod
    def read(cls, stated: dict[str, Any], path: Path) -> "Network":
        """From the `config.json` at `path`. Refuse all that would be computed wrongly."""
        raise NotImplementedError

    @classmethod
    def claims(cls, stated: dict[str, Any]) -> bool:
        """Whether a config is its own despite another `model_type`, or none. Not inherited."""
        return False

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def namings(self) -> tuple[Naming, ...]:
        """Other tools' names for its tensors. Hugging Face's come first, and name LoRA targets."""
        return ()

    @property
    def steps(self) -> list[Step]:
        raise NotImplementedError

    @cached_property
    def specs(self) -> dict[str, Any]:
        """Each layer and parameter, as a Model names it."""
        return dict(walk(self, "network"))

    @cached_property
    def params(self) -> dict[str, ParamSpec]:
        return {
            name: replace(spec, trainable=False, adaptable=False) if self.is_frozen(name) else spec
            for name, spec in self.specs.items()
            if isinstance(spec, ParamSpec)
        }

    @property
    def output_size(self) -> int:
        """The width of the states that a head receives."""
        return self.hidden_size

    @property
    def option_keys(self) -> tuple[str, ...]:
        """Those that it reads, of the keys of `model` that only some families do."""
        return ()

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """The layers, heads and head size of its KV cache, if it `can_generate`."""
        raise NotImplementedError

    @property
    def has_segments(self) -> bool:
        """Whether it tells the two texts of a pair apart by their token types."""
        return False

    @property
    def output_weight(self) -> str | None:
        """The matrix that gives the logits of the next token."""
        return None

    @property
    def tensor_parallel_sizes(self) -> dict[str, int]:
        """What `tp_size` must divide, by config key. With none, there is no TP and no pipeline."""
        return {}

    def suits(self, options: Any) -> bool:
        """Whether a Model with these options, or this class of them, can be built on it."""
        kinds = options.network_kind
        return self.kind in ([kinds] if isinstance(kinds, str) else kinds)

    def is_frozen(self, path: str) -> bool:
        return any(f"{path}.".startswith(f"{layer}.") for layer in self.frozen)

    def configured(self: N, options: Mapping[str, Any], lm_head: bool = True) -> N:
        """As a Model with these options has it."""
        return replace(self, frozen=self.frozen_by(options))

    @property
    def module_namings(self) -> tuple[Naming, ...]:
        """PEFT saves by the names of modules, which `transformers` may change on loading."""
        return self.namings

    def resized(self: N, vocab_size: int) -> N:
        return replace(self, vocab_size=vocab_size)

    def shrunk(self, blocks: int, inner: int, vocab_size: int) -> dict[str, Any]:
        """The `config.json` of a small copy, which ranks split as they would split this.

        It has about so many blocks, and its MLPs are at most `inner` wide.
        """
        raise UserError(f"`wenxin doctor` needs a method `shrunk` on {type(self).__name__}.")

    def untied(self: N) -> N:
        """With an LM head of its own, if that was its embedding."""
        return self

    def frozen_by(self, options: Mapping[str, Any]) -> tuple[str, ...]:
        return ()

    def validate(self, options: Mapping[str, Any], config: RunConfig) -> None:
        """Raise `config.error` if one of its `option_keys` cannot work."""

    def complete_assets(self, assets: Assets, folder: Path, reader: ReaderConfig | None) -> Assets:
        return assets

    def usual_task(self, stated: dict[str, Any]) -> tuple[str, str, str]:
        """The Model, Reader and Inference for another tool's weights."""
        several = stated.get("problem_type") == "multi_label_classification"
        task = "MultiLabel" if several else "Classification"
        if any("TokenClassification" in str(name) for name in stated.get("architectures") or []):
            task = "Tagging"
        return task, f"{task}Reader", f"{task}Inference"

    @property
    def huggingface_class(self) -> str | None:
        """The start of its classes' names in `transformers`, if that has any."""
        return None

    def export_naming(self, format: str, per_token: bool) -> tuple[Naming, str]:
        """The names and their prefix in an export as `huggingface` or `ernie-paddle`."""
        return self.namings[0], self.namings[0].prefixes[0]

    def why_not_exportable(self, format: str) -> str | None:
        if format == "ernie-paddle":
            return "Only ERNIE 4.5 has the layout ernie-paddle. Export as huggingface."
        return None

    def gguf(self) -> GgufLayout:
        """As llama.cpp has it. Raises UserError for all that llama.cpp would compute otherwise."""
        raise UserError("Only a language model has a GGUF export. Export as paddle or onnx.")

    def plan_notes(self) -> list[str]:
        """Lines for the summary of `wenxin plan`."""
        return []
