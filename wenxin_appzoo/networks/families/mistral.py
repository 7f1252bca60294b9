"""Mistral: Llama with no biases, and with sliding window attention in every block."""

from dataclasses import replace
from typing import Any, ClassVar

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.checks import require_sizes
from wenxin_appzoo.networks.families.llama import LlamaInGguf
from wenxin_appzoo.networks.gguf import GgufLayout
from wenxin_appzoo.networks.specs import DecoderBlockSpec


@register("mistral")
class Mistral(LlamaInGguf):
    architecture, biases = "Mistral", (False, False, False)
    gguf_architecture = "llama"
    defaults: ClassVar[dict[str, Any]] = {"sliding_window": 4096, "num_key_value_heads": 8}
    supported: ClassVar[dict[str, Any]] = {"layer_types": None}  # That is Ministral.

    def block(self, index: int) -> DecoderBlockSpec:
        if self.stated.get("sliding_window", True) is None:  # Unlike a missing key, null is none.
            return super().block(index)
        require_sizes(self.values, ["sliding_window"], f"{self.path}:")
        return replace(super().block(index), window=self.values["sliding_window"])

    def gguf(self) -> GgufLayout:
        layout, window = super().gguf(), self.block(0).window
        if window is None or window >= layout.context_length:
            return layout
        note = (
            f"llama.cpp has no sliding window for Mistral, so the context is {window:,} tokens, "
            f"the size of the window, and not {layout.context_length:,}."
        )
        return layout.with_keys({"context_length": window}, note)
