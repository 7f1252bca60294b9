"""Qwen3: Llama with QK norm, and heads whose size need not follow from the hidden size."""

from typing import Any, ClassVar

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.gguf import GgufLayout
from wenxin_appzoo.networks.specs import DecoderBlockSpec


@register("qwen3")
class Qwen3(DecoderNetwork):
    architecture, gguf_architecture = "Qwen3", "qwen3"
    defaults: ClassVar[dict[str, Any]] = {"head_dim": 128}

    def block(self, index: int) -> DecoderBlockSpec:
        return super().block(index).with_head_norms(self.norm(self.head_dim))

    def gguf(self) -> GgufLayout:
        note = "Ollama 0.24 computes YaRN otherwise for Qwen3. Use llama-server."
        return super().gguf().with_keys({}, *[note] * (self.rope["rope_type"] == "yarn"))
