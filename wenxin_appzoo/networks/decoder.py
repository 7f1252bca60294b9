"""What the decoder families share. As it stands it is Llama; each overrides how it differs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.template import ChatTemplate
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.networks.base import Network, Step
from wenxin_appzoo.networks.checks import require_only, require_sizes, without_nulls
from wenxin_appzoo.networks.gguf import GgufLayout, refuse, rope_keys, tensors_of
from wenxin_appzoo.networks.naming import Names, Naming, per_block
from wenxin_appzoo.networks.params import INPUTS, OUTPUTS
from wenxin_appzoo.networks.rope import Rope, read_rope
from wenxin_appzoo.networks.specs import (
    LAYERS,
    DecoderBlockSpec,
    EmbeddingSpec,
    ExpertsSpec,
    LinearSpec,
    MlpSpec,
    NormSpec,
)

D = TypeVar("D", bound="DecoderNetwork")
EMBEDDING, HEAD = "network.embeddings.word.weight", "network.head.weight"
_DEFAULTS: dict[str, Any] = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings"),
)
_SUPPORTED = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": {},
}
_SHRUNK_WIDTH = 64
_TOKENIZER_COMPANIONS = ("tokenizer.model", "added_tokens.json")  # All that ERNIE's own reads.


@dataclass(frozen=True, kw_only=True)
class DecoderNetwork(Network):
    layer = f"{LAYERS}.decoder:Decoder"
    kind, can_generate, bf16_params = "decoder", True, (EMBEDDING, HEAD)
    pooled_token = usual_pooling = "lasttoken"
    architecture: ClassVar[str]  # The start of its classes' names in `transformers`.
    gguf_architecture: ClassVar[str]  # Its name in llama.cpp. Not inherited.
    defaults: ClassVar[dict[str, Any]] = {}  # For the keys that a config leaves out.
    supported: ClassVar[dict[str, Any]] = {}  # Keys that may have only this value.
    interleaved_rope: ClassVar[bool] = False
    paddle_tokenizer_class: ClassVar[str | None] = None
    block_names: ClassVar[Names] = {
        "attention_norm": "input_layernorm",
        "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "attention_out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate_up": "mlp.gate_proj mlp.up_proj",
        "down": "mlp.down_proj",
        "mixture.text.router": "mlp.gate",
        "mixture.text.gate_up": "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
        "mixture.text.down": "mlp.experts.{}.down_proj",
    }

    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    attention_dropout: float
    initializer_range: float
    rope: dict[str, Any]
    end_ids: frozenset[int]
    lm_head: bool
    path: Path = field(compare=False)
    values: dict[str, Any] = field(repr=False)  # The config's keys, over the defaults.
    stated: dict[str, Any] = field(repr=False)  # The file as it was, to write it back.

    @classmethod
    def read(cls, stated: dict[str, Any], path: Path) -> "DecoderNetwork":
        values = _DEFAULTS | cls.defaults | without_nulls(cls.text_config(stated, path))
        optional = values.keys() & {"num_key_value_heads", "head_dim"}
        require_sizes(values, (*_SIZES, *optional), f"{path}:")
        rope, heads = read_rope(values, path), values["num_attention_heads"]
        require_only(values | rope, _SUPPORTED | cls.supported, f"{path}:")
        if heads % values.get("num_key_value_heads", heads):
            raise UserError(f"{path}: num_key_value_heads must divide num_attention_heads.")
        sizes = {key: values[key] for key in _SIZES}
        if rope["rope_type"] == "yarn":  # Qwen's recipe adds it and leaves the stated length alone.
            stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
            sizes["max_position_embeddings"] = max(sizes["max_position_embeddings"], stretched)
        network = cls(
            **sizes,
            num_key_value_heads=values.get("num_key_value_heads", heads),
            head_dim=values.get("head_dim", values["hidden_size"] // heads),
            rms_norm_eps=values["rms_norm_eps"],
            tie_word_embeddings=values["tie_word_embeddings"],
            attention_dropout=values.get("attention_dropout", 0.0),
            initializer_range=values.get("initializer_range", 0.02),
            rope=rope,
            end_ids=_end_ids(values, path.with_name("generation_config.json")),
            lm_head=all("CausalLM" in name for name in values.get("architectures", [])),
            path=path,
            values=values,
            stated=stated,
        )
        network.parts()  # A family checks its own keys where it reads them.
        return network

    @classmethod
    def text_config(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        return stated

    def block(self, index: int) -> DecoderBlockSpec:
        width, std, widths = self.hidden_size, self.initializer_range, self.qkv_widths
        qkv_bias, output_bias, mlp_bias = self.biases
        mlp = MlpSpec.of(width, self.intermediate_size, std, mlp_bias)
        return DecoderBlockSpec(
            index=index,
            head_dim=self.head_dim,
            rope=Rope.of(self.rope, self.head_dim, self.interleaved_rope),
            attention_dropout=self.attention_dropout,
            attention_norm=self.norm(width),
            qkv=LinearSpec(width, sum(widths), std, qkv_bias, OUTPUTS, widths),
            attention_out=LinearSpec(widths[0], width, std, output_bias, INPUTS),
            mlp_norm=self.norm(width),
            gate_up=mlp.gate_up,
            down=mlp.down,
        )

    @property
    def embedding_scale(self) -> float:
        return 1.0

    def norm(self, width: int) -> NormSpec:
        return NormSpec(width, self.rms_norm_eps, rms=True)

    def per_layer(self, key: str, choices: tuple[str, ...]) -> list[str]:
        """A key that lists one of `choices` for each block."""
        stated = self.values.get(key, [])
        known = isinstance(stated, list) and all(choice in choices for choice in stated)
        if not known or len(stated) != self.num_hidden_layers:
            listed = " or ".join(map(repr, choices))
            raise UserError(f"{self.path}: {key} must say {listed} for each layer.")
        return stated

    @property
    def biases(self) -> tuple[bool, bool, bool]:
        """Whether queries, keys and values have any; the attention's output; the MLP."""
        attention = bool(self.values.get("attention_bias"))
        return attention, attention, False

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        shared = self.num_key_value_heads * self.head_dim
        return self.num_attention_heads * self.head_dim, shared, shared

    def parts(self) -> dict[str, Any]:
        width, std = self.hidden_size, self.initializer_range
        head = LinearSpec(
            width, self.vocab_size, std, False, OUTPUTS, adaptable=False, quantizable=False
        )
        return {
            "embeddings": {"word": EmbeddingSpec(self.vocab_size, width, std)},
            "blocks": list(map(self.block, range(self.num_hidden_layers))),
            "norm": self.norm(width),
            "head": head if self.output_weight == HEAD else None,
        }

    @property
    def output_weight(self) -> str | None:
        return None if not self.lm_head else EMBEDDING if self.tie_word_embeddings else HEAD

    @property
    def steps(self) -> list[Step]:
        width, depth, output = self.hidden_size, self.num_hidden_layers, self.output_weight
        blocks = ((f"network.blocks.{i}", depth + 1 - i) for i in range(depth))
        return [
            Step("embedding", ("network.embeddings",), width, depth + 2),
            *(Step("decoder_block", (path,), width, from_top) for path, from_top in blocks),
            Step("norm", ("network.norm",), width, 0),
            Step("head", (output.removesuffix(".weight"),) if output else (), width, 0),
        ]

    @cached_property
    def experts(self) -> list[ExpertsSpec]:
        return [spec for spec in self.specs.values() if isinstance(spec, ExpertsSpec)]

    @property
    def option_keys(self) -> tuple[str, ...]:
        return ("experts",) if self.experts else ()

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        return self.num_hidden_layers, self.num_key_value_heads, self.head_dim

    @property
    def tensor_parallel_sizes(self) -> dict[str, int]:
        keys = "num_attention_heads", "num_key_value_heads", "intermediate_size"
        sizes = {key: getattr(self, key) for key in keys}
        if self.experts:
            sizes["moe_intermediate_size"] = math.gcd(*(it.down.inputs for it in self.experts))
        return sizes

    @property
    def namings(self) -> tuple[Naming, ...]:
        """Hugging Face's, then Paddle's, then any that are only read."""
        theirs, prefix = self.naming(self.block_names), f"{self.stated['model_type']}."
        return theirs, replace(theirs, prefixes=(prefix,), transposes_linears=False)

    def naming(self, block_names: Names) -> Naming:
        body = {"network.embeddings.word": "embed_tokens", "network.norm": "norm"}
        body |= per_block(block_names, "layers.{}.")
        numbers = range(self.experts[0].down.experts if self.experts else 0)
        return Naming(
            body,
            heads={"network.head": "lm_head", "score": "score"},
            prefixes=("model.", ""),
            transposes_linears=True,
            widths={"network.blocks.{}.qkv": self.qkv_widths} if " " in block_names["qkv"] else {},
            experts={ours: numbers for ours, theirs in body.items() if "experts.{}" in theirs},
        )

    def configured(self: D, options: Mapping[str, Any], lm_head: bool = True) -> D:
        if lm_head and not self.lm_head:
            stated = self.values["architectures"][0]
            raise UserError(f"{self.path}: the architecture {stated} is no language model.")
        rate = self.attention_dropout if options.get("dropout") is None else options["dropout"]
        return replace(super().configured(options), attention_dropout=rate, lm_head=lm_head)

    def resized(self: D, vocab_size: int) -> D:
        return self._restated("vocab_size", vocab_size)

    def untied(self: D) -> D:
        return self._restated("tie_word_embeddings", False)

    def shrunk(self, blocks: int, inner: int, vocab_size: int) -> dict[str, Any]:
        """It keeps the first block of each kind, and then the last ones. Heads keep their size."""
        depth, stated = self.num_hidden_layers, self.to_json()
        specs = [replace(self.block(index), index=0) for index in range(depth)]
        firsts = sorted(set(map(specs.index, specs)))
        others = [index for index in reversed(range(depth)) if index not in firsts]
        kept = sorted([*firsts, *others][: max(blocks, len(firsts))])
        by_block = (it for it in self.values.items() if isinstance(it[1], list))
        changes = {
            **{key: [each[i] for i in kept] for key, each in by_block if len(each) == depth},
            "vocab_size": vocab_size,
            "eos_token_id": None,
            "num_hidden_layers": len(kept),
            "hidden_size": min(self.hidden_size, _SHRUNK_WIDTH),
            "head_dim": self.head_dim,
            "intermediate_size": min(self.intermediate_size, inner),
            **self.shrunk_keys(kept, inner),
        }
        if nested := stated.get("text_config"):
            stated["text_config"] = nested | changes
        return stated | changes

    def shrunk_keys(self, kept: list[int], inner: int) -> dict[str, Any]:
        """The family's own, for a copy of these blocks alone. Lists by block are cut already."""
        return {}

    def _restated(self: D, key: str, value: Any) -> D:
        if getattr(self, key) == value:
            return self
        change, stated = {key: value}, self.stated
        if nested := stated.get("text_config"):
            stated = stated | {"text_config": nested | change}
        return replace(self, **change, values=self.values | change, stated=stated | change)

    def validate(self, options: Mapping[str, Any], config: RunConfig) -> None:
        if not (self.experts and "experts" in options and options["experts"].correction_rate):
            return
        if not any(name.endswith(".correction.weight") for name in self.params):
            message = "this family's routers have no correction bias. Use balance_loss."
            raise config.error("model.experts.correction_rate", message)
        if options["lora"]:
            message = "would change weights that model.lora freezes. Set it to 0, or drop LoRA."
            raise config.error("model.experts.correction_rate", message)

    def complete_assets(self, assets: Assets, folder: Path, reader: ReaderConfig | None) -> Assets:
        stated = getattr(reader, "chat_template", None)
        keys = {key: getattr(reader, key, None) for key in ("enable_thinking", "default_system")}
        template = ChatTemplate(assets.tokenizer, stated, assets.images, stops=self.end_ids, **keys)
        own = () if reader and reader.vocab_path else map(folder.joinpath, _TOKENIZER_COMPANIONS)
        companions = {path.name: path.read_bytes() for path in own if path.is_file()}
        ends = template.end_ids | self.end_ids
        return replace(assets, template=template, end_ids=ends, companions=companions)

    def usual_task(self, stated: dict[str, Any]) -> tuple[str, str, str]:
        return "Sft", "SftReader", "GenerationInference"

    @property
    def huggingface_class(self) -> str:
        return self.architecture

    def export_naming(self, format: str, per_token: bool) -> tuple[Naming, str]:
        naming = self.namings[format != "huggingface"]
        return naming, naming.prefixes[0]

    def why_not_exportable(self, format: str) -> str | None:
        if self.experts and format == "peft":
            return "`peft` has no adapters for single experts. Export the merged model."
        return super().why_not_exportable(format)

    def gguf(self) -> GgufLayout:
        if "gguf_architecture" not in vars(type(self)):
            refuse(f"a model of the type {self.stated['model_type']}")
        self.check_gguf()
        keys = {
            "vocab_size": self.vocab_size,
            "block_count": self.num_hidden_layers,
            "context_length": self.max_position_embeddings,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.num_attention_heads,
            "attention.head_count_kv": self.num_key_value_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": float(self.rms_norm_eps),
            "rope.dimension_count": self.head_dim,
            **rope_keys(self.gguf_rope, self.head_dim),
        }
        for experts in self.experts[:1]:
            keys["expert_count"], keys["expert_used_count"] = experts.down.experts, experts.active
            keys["expert_feed_forward_length"] = experts.down.inputs
        tensors = (it for name, spec in self.params.items() for it in tensors_of(name, spec))
        return GgufLayout(self.gguf_architecture, keys, tuple(tensors), {})

    def check_gguf(self) -> None:
        """`refuse` a config that its `gguf_architecture` cannot express."""
        if any(self.biases[1:]):
            refuse("this family with biases on the attention's output or the MLP")

    @property
    def gguf_rope(self) -> dict[str, Any]:
        """The part of its RoPE that the file's keys must state."""
        return self.rope

    def to_json(self) -> dict[str, Any]:
        # auto_map names Python files, which do not travel.
        kept = {key: value for key, value in self.stated.items() if key != "auto_map"}
        types = {key: "float32" for key in ("dtype", "torch_dtype") if key in kept}
        ends = {"eos_token_id": sorted(self.end_ids)} if len(self.end_ids) > 1 else {}
        # A head that predicts further tokens is not loaded, and so not written.
        heads = {key: 0 for key in ("num_nextn_predict_layers", "num_mtp_layers") if kept.get(key)}
        with_head, without = f"{self.architecture}ForCausalLM", f"{self.huggingface_class}Model"
        return (
            kept
            | types
            | ends
            | heads
            | {"architectures": [with_head if self.lm_head else without]}
        )

    def for_paddle(self) -> dict[str, Any]:
        """`to_json` for Paddle's libraries, which have other defaults."""
        return self.to_json() | {
            "rms_norm_eps": self.rms_norm_eps,
            "rope_theta": self.rope["rope_theta"],
            "tie_word_embeddings": self.tie_word_embeddings,
        }

    def name_paddle_tokenizer(self, folder: Path) -> None:
        """In a folder for Paddle's libraries, which load a class of their own."""
        if self.paddle_tokenizer_class and (folder / "tokenizer.model").is_file():
            path = folder / "tokenizer_config.json"
            settings = read_json(path) if path.is_file() else {}
            write_json(path, settings | {"tokenizer_class": self.paddle_tokenizer_class})

    def active_parameters(self, unused: tuple[str, ...] = ()) -> int:
        """What a token of text passes through: no layer with one of the names `unused`."""
        used = (it for name, it in self.params.items() if not set(unused) & set(name.split(".")))
        active = self.experts[0].active if self.experts else 0
        return sum(it.size // it.shape[0] * active if it.shape[2:] else it.size for it in used)

    def plan_notes(self) -> list[str]:
        return [
            f"Experts:  {it.active} of {it.down.experts}, so {self.active_parameters():,} "
            "parameters are active for a token of text"
            for it in self.experts[:1]
        ]


def _end_ids(values: dict[str, Any], generation_config: Path) -> frozenset[int]:
    sources = [values, read_json(generation_config) if generation_config.is_file() else {}]
    stated: list[Any] = [source.get("eos_token_id") for source in sources]
    ends = frozenset(i for ids in stated for i in (ids if isinstance(ids, list) else [ids]))
    return ends - {None}
