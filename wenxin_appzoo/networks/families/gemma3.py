"""Gemma 3's text model: four norms in a block, GeGLU, and a global block after five windowed."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.checks import require_only, require_sizes
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.gguf import GgufLayout, refuse
from wenxin_appzoo.networks.naming import Names
from wenxin_appzoo.networks.rope import Rope
from wenxin_appzoo.networks.specs import DecoderBlockSpec, NormSpec

_SIZES = {"query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6}
_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_DEPTH_OF_27B = 62


@register("gemma3_text")
class Gemma3(DecoderNetwork):
    architecture, gguf_architecture = "Gemma3", "gemma3"
    unembedded_tokens = ("<image_soft_token>",)  # The small models share the tokenizer of the VLMs.
    defaults: ClassVar[dict[str, Any]] = _SIZES | {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    supported: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("hidden_act", "hidden_activation"), "gelu_pytorch_tanh"),
        **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping")),
        "use_bidirectional_attention": False,
    }
    block_names: ClassVar[Names] = {
        **DecoderNetwork.block_names,
        "attention_out_norm": "post_attention_layernorm",
        "mlp_norm": "pre_feedforward_layernorm",
        "mlp_out_norm": "post_feedforward_layernorm",
    }

    @classmethod
    def text_config(cls, stated: dict[str, Any], path: Path) -> dict[str, Any]:
        """`transformers` 5 has RoPE's parameters by kind of block. `rope` gets the global ones."""
        kinds = stated.get("rope_parameters") or {}
        if not isinstance(kinds, dict) or not all(isinstance(it, dict) for it in kinds.values()):
            raise UserError(f"{path}: rope_parameters must have '{_LOCAL}' and '{_GLOBAL}'.")
        local = kinds.get(_LOCAL, {})
        require_only(local, dict.fromkeys(("rope_type", "type"), "default"), f"{path}: {_LOCAL}'s")
        theta = local.get("rope_theta", stated.get("rope_local_base_freq"))
        return stated | {"rope_parameters": kinds.get(_GLOBAL), "rope_local_base_freq": theta}

    @property
    def embedding_scale(self) -> float:
        return self.hidden_size**0.5

    def norm(self, width: int) -> NormSpec:
        return replace(super().norm(width), offset=1.0)

    def block(self, index: int) -> DecoderBlockSpec:
        values, norm = self.values, self.norm(self.hidden_size)
        require_sizes(values, _SIZES, f"{self.path}:")
        block = replace(
            super().block(index).with_head_norms(norm),
            scale=values["query_pre_attn_scalar"] ** -0.5,
            activation="geglu",
            attention_out_norm=norm,
            mlp_out_norm=norm,
        )
        is_local = bool((index + 1) % values["sliding_window_pattern"])
        if "layer_types" in values:
            is_local = self.per_layer("layer_types", (_LOCAL, _GLOBAL))[index] == _LOCAL
        local = {"rope_type": "default", "rope_theta": values["rope_local_base_freq"]}
        rope, window = Rope.of(local, self.head_dim), values["sliding_window"]
        return replace(block, rope=rope, window=window) if is_local else block

    def shrunk_keys(self, kept: list[int], inner: int) -> dict[str, Any]:
        return {"layer_types": [_LOCAL if self.block(index).window else _GLOBAL for index in kept]}

    @property
    def huggingface_class(self) -> str:
        return "Gemma3Text"  # Only its language model is named without "Text".

    def check_gguf(self) -> None:
        super().check_gguf()
        blocks = map(self.block, range(self.num_hidden_layers))
        if any((block.window is None) != (block.index % 6 == 5) for block in blocks):
            refuse("a Gemma 3 in which other blocks than every sixth are global")

    def gguf(self) -> GgufLayout:
        """No key states the attention's scale, so the queries' norm makes up any difference."""
        is_27b = self.num_hidden_layers == _DEPTH_OF_27B
        assumed = self.hidden_size // self.num_attention_heads if is_27b else self.head_dim
        scale = (assumed / self.values["query_pre_attn_scalar"]) ** 0.5
        local = float(self.values["rope_local_base_freq"])
        keys = {
            "attention.sliding_window": self.values["sliding_window"],
            "rope.freq_base_swa": local,
            "rope.local.freq_base": local,  # Ollama's name for it.
        }
        layout = super().gguf().with_keys(keys).changed(partial(np.add, 1), "_norm")
        return layout.changed(partial(np.multiply, scale), "attn_q_norm")

    def for_paddle(self) -> dict[str, Any]:
        return super().for_paddle() | {"rope_local_base_freq": self.values["rope_local_base_freq"]}
