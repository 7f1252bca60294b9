"""The encoder's tensors, as each tool names them."""

from dataclasses import replace

from wenxin_appzoo.networks.naming import Naming


def _body(
    *, embeddings: str, block: str, qkv: str, rest_of_block: str, pooler: str
) -> dict[str, tuple[str, ...]]:
    """Their layer names, separated by spaces, in the order of ours."""
    tables = ("word", "position", "segment", "task", "norm")
    layers = ("attention_out", "attention_norm", "up", "down", "output_norm")
    return {
        **{
            f"network.embeddings.{ours}": (theirs,)
            for ours, theirs in zip(tables, embeddings.split(), strict=True)
        },
        "network.blocks.{}.qkv": tuple(block + name for name in qkv.split()),
        **{
            f"network.blocks.{{}}.{ours}": (block + theirs,)
            for ours, theirs in zip(layers, rest_of_block.split(), strict=True)
        },
        "pooler": (pooler,),
    }


_TABLES = (
    "embeddings.word_embeddings embeddings.position_embeddings "
    "embeddings.token_type_embeddings embeddings.task_type_embeddings"
)

HUGGING_FACE = Naming(
    _body(
        embeddings=f"{_TABLES} embeddings.LayerNorm",
        block="encoder.layer.{}.",
        qkv="attention.self.query attention.self.key attention.self.value",
        rest_of_block="attention.output.dense attention.output.LayerNorm "
        "intermediate.dense output.dense output.LayerNorm",
        pooler="pooler.dense",
    ),
    heads={"classifier": ("classifier",)},
    prefixes=("bert.", "ernie.", ""),
    transposes_linears=True,
)
_PADDLE_NLP = Naming(
    _body(
        embeddings=f"{_TABLES} embeddings.layer_norm",
        block="encoder.layers.{}.",
        qkv="self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        rest_of_block="self_attn.out_proj norm1 linear1 linear2 norm2",
        pooler="pooler.dense",
    ),
    heads={"classifier": ("classifier",)},
    prefixes=("ernie.", "ernie_gram.", "skep.", "bert.", ""),
)
_WENXIN_CHECKPOINT = Naming(
    _body(
        embeddings="word_emb pos_emb sent_emb task_emb ln",
        block="encoder_stack.block.{}.",
        qkv="attn.q attn.k attn.v",
        rest_of_block="attn.o ln1 ffn.i ffn.o ln2",
        pooler="pooler",
    ),
    heads={"classifier": ("fc_prediction",)},
    prefixes=("ernie_model.", ""),
)
_WENXIN = Naming(
    _body(
        embeddings="word_embedding pos_embedding sent_embedding task_embedding "
        "pre_encoder_layer_norm",
        block="encoder_layer_{}_",
        qkv="multi_head_att_query_fc multi_head_att_key_fc multi_head_att_value_fc",
        rest_of_block="multi_head_att_output_fc post_att_layer_norm "
        "ffn_fc_0 ffn_fc_1 post_ffn_layer_norm",
        pooler="pooled_fc",
    ),
    heads={},
    suffixes={"linear": (".w_0", ".b_0"), "norm": ("_scale", "_bias"), "table": ("", "")},
)

ENCODER_NAMINGS = (
    HUGGING_FACE,
    replace(HUGGING_FACE, suffixes={"norm": (".gamma", ".beta")}),  # The original BERT files.
    _PADDLE_NLP,
    _WENXIN_CHECKPOINT,
    _WENXIN,
)

_ROBERTA = replace(HUGGING_FACE, prefixes=("roberta.", ""))
ROBERTA_NAMINGS = (
    replace(  # Its classifier of texts has the pooler in the head.
        _ROBERTA,
        body={ours: theirs for ours, theirs in _ROBERTA.body.items() if ours != "pooler"},
        heads={"pooler": ("classifier.dense",), "classifier": ("classifier.out_proj",)},
    ),
    _ROBERTA,
    replace(_PADDLE_NLP, prefixes=("ernie_m.", "")),
    _WENXIN_CHECKPOINT,
    _WENXIN,
)


def two_stack_namings(shared_blocks: int) -> tuple[Naming, ...]:
    """Only Wenxin stores this network. Hugging Face's names are for `lora.targets` alone."""
    body = {
        **_WENXIN.body,
        "network.blocks.{}.attention_norm": ("encoder_layer_{}_pre_att_layer_norm",),
        "network.blocks.{}.output_norm": ("encoder_layer_{}_pre_ffn_layer_norm",),
        "network.shared_norm": ("server_post_encoder_layer_norm",),
        "network.bridge": ("sharing_to_task_fc",),
        "network.task_norm": ("nlu_post_encoder_layer_norm",),
    }
    return HUGGING_FACE, replace(_WENXIN, body=body, later_blocks=(shared_blocks, "nlu_"))
