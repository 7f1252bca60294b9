"""The sizes of a Llama, Qwen2 or ERNIE 4.5 decoder of any kind, from its `config.json`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.networks import decoder_names, vision_config
from wenxin_appzoo.networks.checks import require_only, require_sizes
from wenxin_appzoo.networks.experts_config import ExpertsConfig, read_experts
from wenxin_appzoo.networks.naming import Naming
from wenxin_appzoo.networks.rope import KEYS_OF_KIND
from wenxin_appzoo.networks.vision_config import VisionConfig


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
    paddle_architecture: str | None = None  # For those with ERNIEKit's fused layout.
    pools: int = 0  # Of experts. The second is for pictures.


_ERNIE = Family(
    *("Ernie4_5ForCausalLM", True, "use_bias", "use_bias", "use_bias"),
    {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True},
    ends_replies_with_eos=True,
)
_MOE, _VL = "Ernie4_5_MoeForCausalLM", "Ernie4_5_VLMoeForConditionalGeneration"
FAMILIES = {
    "llama": Family("LlamaForCausalLM", False, "attention_bias", "attention_bias", "mlp_bias", {}),
    "qwen2": Family("Qwen2ForCausalLM", False, True, False, False, {}),
    "ernie4_5": _ERNIE._replace(
        defaults=_ERNIE.defaults | {"head_dim": 128}, paddle_architecture="Ernie4_5_ForCausalLM"
    ),
    "ernie4_5_moe": _ERNIE._replace(architecture=_MOE, paddle_architecture=_MOE, pools=1),
    vision_config.MODEL_TYPE: _ERNIE._replace(architecture=_VL, paddle_architecture=_VL, pools=2),
}
ERNIE_TOKENIZER_CLASS = "Ernie4_5_Tokenizer"  # What ERNIEKit and FastDeploy load.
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
    experts: ExpertsConfig | None = None
    vision: VisionConfig | None = None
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
        """Hugging Face's, then Paddle's, then any that are only read."""
        experts = self.experts.count if self.experts else 0
        theirs = decoder_names.hugging_face(self.qkv_widths, experts)
        if not self.family.paddle_architecture:
            return theirs, decoder_names.paddle_nlp(self.model_type, self.qkv_widths)
        fused = decoder_names.ernie_paddle(experts)
        if not self.vision:
            return theirs, fused
        return (
            decoder_names.with_vision(theirs, "vision_model.", "model.resampler_model."),
            decoder_names.with_vision(fused, "vision_model.", "ernie.resampler_model."),
            decoder_names.with_vision(theirs, "model.vision_model.", "model.resampler_model."),
            decoder_names.with_vision(fused, "vision_model.", "resampler_model."),
        )

    def is_sparse(self, block: int) -> bool:
        return self.experts is not None and block in self.experts.blocks

    @property
    def _text(self) -> dict[str, Any]:
        return self.stated["text_config"] if self.vision else self.stated

    def has(self, bias: bool | str) -> bool:
        return bias if isinstance(bias, bool) else bool(self._text.get(bias))

    def with_dropout(self, rate: float | None) -> "DecoderConfig":
        return self if rate is None else replace(self, attention_dropout=rate)

    def to_json(self) -> dict[str, Any]:
        # auto_map names Python files, which do not travel.
        kept = {key: value for key, value in self.stated.items() if key != "auto_map"}
        types = {key: "float32" for key in ("dtype", "torch_dtype") if key in kept}
        ends = {"eos_token_id": sorted(self.end_ids)} if len(self.end_ids) > 1 else {}
        # A head that predicts further tokens is not loaded, and so not written.
        heads = {key: 0 for key in ("num_nextn_predict_layers", "num_mtp_layers") if kept.get(key)}
        return kept | types | ends | heads | {"architectures": [self.family.architecture]}

    def for_paddle(self) -> dict[str, Any]:
        """`to_json` for ERNIEKit and FastDeploy, which have other defaults."""
        config = self.to_json()
        if self.vision:
            config = vision_config.flattened(config, self.vision)
        if self.experts:
            config |= self.experts.for_paddle(self.num_hidden_layers)
        return config | {
            "architectures": [self.family.paddle_architecture or self.family.architecture],
            "rms_norm_eps": self.rms_norm_eps,
            "rope_theta": self.rope["rope_theta"],
            "tie_word_embeddings": self.tie_word_embeddings,
        }


def read_decoder_config(path: Path) -> DecoderConfig:
    return decoder_config_from(read_json(path), path)


def decoder_config_from(stated: dict[str, Any], path: Path) -> DecoderConfig:
    """`path` is the file that `stated` came from."""
    if stated["model_type"] == vision_config.BAIDU_MODEL_TYPE:
        is_flat = "text_config" not in stated
        stated = vision_config.nested(stated, path) if is_flat else stated
        stated = stated | {"model_type": vision_config.MODEL_TYPE}
    family, sees = FAMILIES[stated["model_type"]], stated["model_type"] == vision_config.MODEL_TYPE
    text = vision_config.text_values(stated, path) if sees else stated
    values = _DEFAULTS | family.defaults | _without_nulls(text)
    optional = values.keys() & {"num_key_value_heads", "head_dim"}
    require_sizes(values, (*_SIZES, *optional), f"{path}:")
    rope = _rope(values, path)
    no_head_bias = {"use_bias": False} if family.architecture == _MOE else {}  # It would add one.
    require_only(values | rope, _ONLY_VALUE | no_head_bias, f"{path}:")
    others = [name for name in values.get("architectures", []) if "CausalLM" not in name]
    if others and not sees:
        raise UserError(f"{path}: the architecture {others[0]} is no language model.")
    heads = values["num_attention_heads"]
    if heads % values.get("num_key_value_heads", heads):
        raise UserError(f"{path}: num_key_value_heads must divide num_attention_heads.")

    sizes = {key: values[key] for key in _SIZES}
    if rope["rope_type"] == "yarn":  # Qwen's recipe adds it and leaves the stated length alone.
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        sizes["max_position_embeddings"] = max(sizes["max_position_embeddings"], stretched)
    head_dim = values.get("head_dim", values["hidden_size"] // heads)
    return DecoderConfig(
        **sizes,
        model_type=stated["model_type"],
        num_key_value_heads=values.get("num_key_value_heads", heads),
        head_dim=head_dim,
        rms_norm_eps=values["rms_norm_eps"],
        tie_word_embeddings=values["tie_word_embeddings"],
        attention_dropout=values.get("attention_dropout", 0.0),
        initializer_range=values.get("initializer_range", 0.02),
        rope=rope,
        end_ids=_end_ids(values, path.with_name("generation_config.json")),
        experts=read_experts(values, family.pools, path) if family.pools else None,
        vision=vision_config.read_vision(stated, rope, head_dim, values["vocab_size"], path)
        if sees
        else None,
        stated=stated,
    )


def _rope(values: dict[str, Any], path: Path) -> dict[str, Any]:
    """`transformers` 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`."""
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(values.get(key, {}), dict):
            raise UserError(f"{path}: '{key}' must be a JSON object.")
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
    ends = frozenset(i for ids in stated for i in (ids if isinstance(ids, list) else [ids]))
    return ends - {None}


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
