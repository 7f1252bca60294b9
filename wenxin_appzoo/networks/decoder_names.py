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
_MIXTURE = "network.blocks.{}.mixture"
_TOWER = {
    "patches": "patch_embed.proj",
    "blocks.{}.attention_norm": "blocks.{}.norm1",
    "blocks.{}.qkv": "blocks.{}.attn.qkv",
    "blocks.{}.attention_out": "blocks.{}.attn.proj",
    "blocks.{}.mlp_norm": "blocks.{}.norm2",
    "blocks.{}.up": "blocks.{}.mlp.fc1",
    "blocks.{}.down": "blocks.{}.mlp.fc2",
    "norm": "ln",
}
_RESAMPLER = {
    **{
        f"{mixer}.{ours}": f"{mixer}_linear.{number}"
        for mixer in ("spatial", "temporal")
        for ours, number in (("first", 0), ("second", 2), ("norm", 3))
    },
    "out": "mlp",
    "norm": "after_norm",
}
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


def hugging_face(qkv_widths: tuple[int, int, int], experts: int = 0) -> Naming:
    naming = Naming(
        _body(_BLOCK),
        _HEAD,
        ("model.", ""),
        transposes_linears=True,
        widths={"network.blocks.{}.qkv": qkv_widths},
    )
    return _with_experts(naming, _BLOCK, experts)


def ernie_paddle(experts: int = 0) -> Naming:
    naming = Naming(_body(_BLOCK | _FUSED), _HEAD, ("ernie.", "model."))
    return _with_experts(naming, _BLOCK | _FUSED, experts)


def with_vision(naming: Naming, tower: str, resampler: str) -> Naming:
    """Each part has a prefix of its own. Routers are `[in, out]` in every layout."""
    prefix = naming.prefixes[0]
    routers = {
        f"{_MIXTURE}.text.router": ("layers.{}.mlp.gate.weight",),
        f"{_MIXTURE}.vision.router": ("layers.{}.mlp.gate.weight_1",),
    }
    # The experts for pictures are numbered on from those for text.
    twins = {ours.replace(".text.", ".vision."): ours for ours in naming.experts}
    text = {**naming.body, **routers, **{ours: naming.body[twin] for ours, twin in twins.items()}}
    body = {
        **{ours: tuple(prefix + name for name in names) for ours, names in text.items()},
        **{f"network.tower.{ours}": (tower + theirs,) for ours, theirs in _TOWER.items()},
        **{f"network.resampler.{ours}": (resampler + it,) for ours, it in _RESAMPLER.items()},
    }
    later = {
        ours: range(len(e := naming.experts[twin]), 2 * len(e)) for ours, twin in twins.items()
    }
    experts, exact = {**naming.experts, **later}, {*naming.exact, *routers}
    return replace(naming, body=body, prefixes=("",), experts=experts, exact=exact)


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


def _with_experts(naming: Naming, block: Mapping[str, tuple[str, ...]], count: int) -> Naming:
    if not count:
        return naming

    def mlp(ours: str, theirs: str) -> dict[str, tuple[str, ...]]:
        return {
            f"{_MIXTURE}.{ours}.{layer}": tuple(
                "layers.{}." + name.replace("mlp.", f"mlp.{theirs}.") for name in block[layer]
            )
            for layer in ("gate_up", "down")
        }

    stacks, correction = mlp("text", "experts.{}"), f"{_MIXTURE}.correction"
    body = {**naming.body, **stacks, **mlp("shared", "shared_experts")}
    body[f"{_MIXTURE}.text.router"] = ("layers.{}.mlp.gate",)
    body[correction] = ("layers.{}.mlp.moe_statics.e_score_correction_bias",)
    return replace(
        naming, body=body, experts=dict.fromkeys(stacks, range(count)), exact={correction}
    )


def _body(block: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    return {
        "network.embeddings.word": ("embed_tokens",),
        "network.norm": ("norm",),
        **{
            f"network.blocks.{{}}.{ours}": tuple(f"layers.{{}}.{name}" for name in theirs)
            for ours, theirs in block.items()
        },
    }
