"""The sizes of ERNIE 4.5's large models, so that a run can be planned with no connection.

They are not the repositories' own files; docs/planning.md says where each figure comes from.
"""

from typing import Any

_TEXT = {"vocab_size": 103424, "max_position_embeddings": 131072, "moe_num_experts": 64}

A3B = _TEXT | {
    "model_type": "ernie4_5_moe",
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 28,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "moe_k": 6,
    "moe_intermediate_size": 1536,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": 1,
    "tie_word_embeddings": True,
}
A47B = _TEXT | {
    "model_type": "ernie4_5_moe",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 54,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "moe_k": 8,
    "moe_intermediate_size": 3584,
    "moe_num_shared_experts": 0,
    "moe_layer_start_index": 3,
    "tie_word_embeddings": False,
}


def _with_vision(text: dict[str, Any], expert_width: int) -> dict[str, Any]:
    widths = {"moe_intermediate_size": [text["moe_intermediate_size"], expert_width]}
    return {
        "model_type": "ernie4_5_vl_moe",
        "text_config": text | widths,
        "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 5120},
    }


VL_A3B, VL_A47B = _with_vision(A3B, 512), _with_vision(A47B, 1536)
