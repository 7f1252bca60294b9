"""Llama 2 and 3, and the many models that copy them, such as SmolLM2."""

from dataclasses import replace
from functools import partial
from typing import Any

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.gguf import GgufLayout, interleave_heads
from wenxin_appzoo.networks.rope import frequencies


class LlamaInGguf(DecoderNetwork):
    """A family that llama.cpp runs as `llama`, which has every bias and an interleaved RoPE."""

    def check_gguf(self) -> None:
        pass

    @property
    def gguf_rope(self) -> dict[str, Any]:
        """Llama 3's scaling is a tensor."""
        is_tensor = self.rope["rope_type"] == "llama3"
        return self.rope | {"rope_type": "default"} if is_tensor else self.rope

    def gguf(self) -> GgufLayout:
        size = self.head_dim
        layout = super().gguf().changed(partial(interleave_heads, size), "attn_q", "attn_k")
        if self.gguf_rope == self.rope:
            return layout
        slower = frequencies(self.gguf_rope, size)[0] / frequencies(self.rope, size)[0]
        return replace(layout, constants={"rope_freqs.weight": slower})


@register("llama")
class Llama(LlamaInGguf):
    architecture, gguf_architecture, in_megatron = "Llama", "llama", True

    @property
    def biases(self) -> tuple[bool, bool, bool]:
        return *super().biases[:2], bool(self.values.get("mlp_bias"))
