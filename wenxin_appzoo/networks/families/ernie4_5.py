"""ERNIE 4.5, dense: Llama with interleaved RoPE, and a fused layout for ERNIEKit and FastDeploy."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.naming import Naming

DEFAULTS: dict[str, Any] = {"rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
SUPPORTED: dict[str, Any] = {"use_rmsnorm": True, "compression_ratio": 1}
# Despite its name, ERNIE's fused matrix has the gate first, as ours does.
_FUSED = {"q_proj": "qkv_proj", "gate_proj": "up_gate_proj"}


@register("ernie4_5")
class Ernie45(DecoderNetwork):
    architecture, interleaved_rope, in_megatron = "Ernie4_5", True, True
    defaults, supported = DEFAULTS | {"head_dim": 128}, SUPPORTED
    gguf_architecture = "ernie4_5"
    paddle_architecture: ClassVar[str] = "Ernie4_5_ForCausalLM"
    paddle_tokenizer_class = "Ernie4_5_Tokenizer"

    @property
    def biases(self) -> tuple[bool, bool, bool]:
        return (bias := bool(self.values.get("use_bias"))), bias, bias

    @property
    def namings(self) -> tuple[Naming, ...]:
        fused = {}
        for ours, theirs in self.block_names.items():
            parent, dot, first = theirs.split()[0].rpartition(".")
            fused[ours] = parent + dot + _FUSED.get(first, first)
        paddle = replace(self.naming(fused), prefixes=("ernie.", "model."))
        return self.naming(self.block_names), replace(paddle, transposes_linears=False)

    def complete_assets(self, assets: Assets, folder: Path, reader: ReaderConfig | None) -> Assets:
        # The template closes a reply with one token, but the model was taught to say `eos` there.
        assets = replace(assets, end_target=assets.tokenizer.eos_id)
        return super().complete_assets(assets, folder, reader)

    def why_not_exportable(self, format: str) -> str | None:
        return None if format == "ernie-paddle" else super().why_not_exportable(format)

    def for_paddle(self) -> dict[str, Any]:
        return super().for_paddle() | {"architectures": [self.paddle_architecture]}
