"""The decoder's tensors, as each tool names them."""

from collections.abc import Mapping
from dataclasses import replace

from wenxin_appzoo.networks.naming import Naming

_BLOCK = {
    "attention_norm": ("input_layernorm",),
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "mlp_norm": ("post_attention_layernorm",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
# Despite its name, ERNIE's fused matrix has the gate first, as ours does.
_FUSED = {"qkv": ("self_attn.qkv_proj",), "gate_up": ("mlp.up_gate_proj",)}
_HEAD = {"network.head": ("lm_head",)}
_MEGATRON_BLOCK = {
    "attention_norm": "input_layernorm",
    "qkv": "self_attention.linear_qkv",
    "attention_out": "self_attention.linear_proj",
    "mlp_norm": "pre_mlp_layernorm",
    "gate_up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
}
# Transformer Engine keeps a norm inside the linear layer that follows it.
MEGATRON_FUSED_NORMS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


def hugging_face(qkv_widths: tuple[int, int, int]) -> Naming:
    widths = {"network.blocks.{}.qkv": qkv_widths}
    return Naming(_body(_BLOCK), _HEAD, ("model.", ""), transposes_linears=True, widths=widths)


def ernie_paddle() -> Naming:
    return Naming(_body(_BLOCK | _FUSED), _HEAD, ("ernie.", "model."))


def paddle_nlp(model_type: str, qkv_widths: tuple[int, int, int]) -> Naming:
    return replace(hugging_face(qkv_widths), prefixes=(f"{model_type}.",), transposes_linears=False)


def megatron() -> Naming:
    body = {
        "network.embeddings.word": ("embedding.word_embeddings",),
        "network.norm": ("decoder.final_layernorm",),
        **{
            f"network.blocks.{{}}.{ours}": (f"decoder.layers.{{}}.{theirs}",)
            for ours, theirs in _MEGATRON_BLOCK.items()
        },
    }
    return Naming(body, {"network.head": ("output_layer",)}, transposes_linears=True)


def _body(block: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    return {
        "network.embeddings.word": ("embed_tokens",),
        "network.norm": ("norm",),
        **{
            f"network.blocks.{{}}.{ours}": tuple(f"layers.{{}}.{name}" for name in theirs)
            for ours, theirs in block.items()
        },
    }
