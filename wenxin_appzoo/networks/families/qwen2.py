"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from wenxin_appzoo.common.registry import register
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.gguf import refuse


@register("qwen2")
class Qwen2(DecoderNetwork):
    architecture, in_megatron, biases = "Qwen2", True, (True, False, False)
    gguf_architecture = "qwen2"

    def check_gguf(self) -> None:
        if self.qkv_widths[0] != self.hidden_size:
            refuse("a Qwen2 whose head_dim is not hidden_size / num_attention_heads")
