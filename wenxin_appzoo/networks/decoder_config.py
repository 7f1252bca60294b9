"""The sizes of a Llama, Qwen2 or ERNIE 4.5 decoder, from its `config.json`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.networks import decoder_names
from wenxin_appzoo.networks.naming import Naming
from wenxin_appzoo.networks.rope import KEYS_OF_KIND


class Family(NamedTuple):
    """A bias is there always (True), never (False), or as the named key says."""

    architecture: str
    interleaved_rope: bool
    qkv_bias: bool | str
    output_bias: bool | str
    mlp_bias: bool | str
    defaults: dict[str, Any]
    # ERNIE's template closes a reply with one token, but the model was taught to say `eos` there.
    ends_replies_with_eos: bool = False


FAMILIES = {
    "llama": Family("LlamaForCausalLM", False, "attention_bias", "attention_bias", "mlp_bias", {}),
    "qwen2": Family("Qwen2ForCausalLM", False, True, False, False, {}),
    "ernie4_5": Family(
        *("Ernie4_5ForCausalLM", True, "use_bias", "use_bias", "use_bias"),
        {"head_dim": 128, "rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
        ends_replies_with_eos=True,
    ),
}
_DEFAULTS: dict[str, Any] = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings"),
)
_ONLY_VALUE = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_rmsnorm": True,
    "compression_ratio": 1,
    "quantization_config": {},
}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    kind: ClassVar[str] = "decoder"

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    attention_dropout: float
    initializer_range: float
    rope: dict[str, Any]
    end_ids: frozenset[int]
    stated: dict[str, Any] = field(repr=False)  # The file as it was, to write it back.

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        shared = self.num_key_value_heads * self.head_dim
        return self.num_attention_heads * self.head_dim, shared, shared

    @property
    def namings(self) -> tuple[Naming, ...]:
        """Hugging Face's, then Paddle's."""
        hugging_face = decoder_names.hugging_face(self.qkv_widths)
        if self.model_type == "ernie4_5":
            return hugging_face, decoder_names.ernie_paddle()
        return hugging_face, decoder_names.paddle_nlp(self.model_type, self.qkv_widths)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of a language model's tensors, in order, for code that builds no network."""
        width, inner, family = self.hidden_size, self.intermediate_size, self.family
        block: dict[str, tuple[tuple[int, ...], bool | str]] = {
            "attention_norm": ((width,), False),
            "qkv": ((width, sum(self.qkv_widths)), family.qkv_bias),
            "attention_out": ((self.qkv_widths[0], width), family.output_bias),
            "mlp_norm": ((width,), False),
            "gate_up": ((width, 2 * inner), family.mlp_bias),
            "down": ((inner, width), family.mlp_bias),
        }
        shapes: dict[str, tuple[int, ...]] = {"embeddings.word.weight": (self.vocab_size, width)}
        for index in range(self.num_hidden_layers):
            for layer, (shape, bias) in block.items():
                shapes[f"blocks.{index}.{layer}.weight"] = shape
                if self.has(bias):
                    shapes[f"blocks.{index}.{layer}.bias"] = shape[-1:]
        shapes["norm.weight"] = (width,)
        if not self.tie_word_embeddings:
            shapes["head.weight"] = (width, self.vocab_size)
        return {f"network.{name}": shape for name, shape in shapes.items()}

    def has(self, bias: bool | str) -> bool:
        return bias if isinstance(bias, bool) else bool(self.stated.get(bias))

    def with_dropout(self, rate: float | None) -> "DecoderConfig":
        return self if rate is None else replace(self, attention_dropout=rate)

    def to_json(self) -> dict[str, Any]:
        # auto_map names Python files, which do not travel.
        kept = {key: value for key, value in self.stated.items() if key != "auto_map"}
        types = {key: "float32" for key in ("dtype", "torch_dtype") if key in kept}
        ends = {"eos_token_id": sorted(self.end_ids)} if len(self.end_ids) > 1 else {}
        return kept | types | ends | {"architectures": [self.family.architecture]}


def read_decoder_config(path: Path) -> DecoderConfig:
    return decoder_config_from(read_json(path), path)


def decoder_config_from(stated: dict[str, Any], path: Path) -> DecoderConfig:
    """`path` is the file that `stated` came from."""
    values = _DEFAULTS | FAMILIES[stated["model_type"]].defaults | _without_nulls(stated)
    for key in _SIZES:
        if type(values.get(key)) is not int or values[key] < 1:
            raise UserError(f"{path}: '{key}' must be a whole number above 0.")
    rope = _rope(values, path)
    for key, only in _ONLY_VALUE.items():
        if (values | rope).get(key, only) != only:
            raise UserError(f"{path}: {key} = {(values | rope)[key]!r:.80} is not supported.")
    if others := [name for name in values.get("architectures", []) if "CausalLM" not in name]:
        raise UserError(f"{path}: the architecture {others[0]} is no language model.")
    heads = values["num_attention_heads"]
    if heads % values.get("num_key_value_heads", heads):
        raise UserError(f"{path}: num_key_value_heads must divide num_attention_heads.")

    sizes = {key: values[key] for key in _SIZES}
    if rope["rope_type"] == "yarn":  # Qwen's recipe adds it and leaves the stated length alone.
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        sizes["max_position_embeddings"] = max(sizes["max_position_embeddings"], stretched)
    return DecoderConfig(
        **sizes,
        model_type=values["model_type"],
        num_key_value_heads=values.get("num_key_value_heads", heads),
        head_dim=values.get("head_dim", values["hidden_size"] // heads),
        rms_norm_eps=values["rms_norm_eps"],
        tie_word_embeddings=values["tie_word_embeddings"],
        attention_dropout=values.get("attention_dropout", 0.0),
        initializer_range=values.get("initializer_range", 0.02),
        rope=rope,
        end_ids=_end_ids(values, path.with_name("generation_config.json")),
        stated=stated,
    )


def _rope(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """`transformers` 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    rope = _without_nulls(values.get("rope_parameters", {}) | values.get("rope_scaling", {}))
    kind = values.get("rope_scaling", {}).get("type") or rope.get("rope_type", "default")
    if kind not in KEYS_OF_KIND:
        raise UserError(f"{path}: rope_scaling '{kind}' is not one of {', '.join(KEYS_OF_KIND)}.")
    rope.setdefault("original_max_position_embeddings", values["max_position_embeddings"])
    if missing := [key for key in KEYS_OF_KIND[kind] if key not in rope]:
        raise UserError(f"{path}: rope_scaling '{kind}' needs the key '{missing[0]}'.")
    return {"rope_theta": values["rope_theta"], **rope, "rope_type": kind}


def _end_ids(values: dict[str, Any], generation_config: Path) -> frozenset[int]:
    sources = [values, read_json(generation_config) if generation_config.is_file() else {}]
    stated: list[Any] = [source.get("eos_token_id") for source in sources]
    return frozenset(i for ids in stated for i in (ids if isinstance(ids, list) else [ids])) - {
        None
    }


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
