"""A tiny mixture of experts, and a tiny model that sees."""

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.language import DECODER, write_byte_tokenizer
from tests.support import write
from wenxin_appzoo.checkpoints.weights import renamed
from wenxin_appzoo.networks.families import read_network_config

_TEXT = {key: value for key, value in DECODER.items() if key not in ("model_type", "head_dim")}
_TEXT |= {"num_hidden_layers": 3, "moe_num_experts": 8, "moe_k": 2, "moe_num_shared_experts": 2}
MOE = _TEXT | {"model_type": "ernie4_5_moe", "moe_intermediate_size": 12}
IMAGE_TOKENS = {"<|IMAGE_PLACEHOLDER|>": 258, "<|IMAGE_START|>": 259, "<|IMAGE_END|>": 260}
VL = {
    "model_type": "ernie4_5_vl_moe",
    "text_config": _TEXT
    | {
        "vocab_size": 262,
        "max_position_embeddings": 256,
        "moe_intermediate_size": [12, 8],
        "rope_parameters": {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [1, 1, 2]},
    },
    "vision_config": {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_heads": 2,
        "patch_size": 14,
    },
    "tie_word_embeddings": True,
    "image_token_id": 258,
    "image_start_token_id": 259,
    "image_end_token_id": 260,
}


def write_tokenizer(folder, config):
    write_byte_tokenizer(folder)
    if "vision_config" in config:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(IMAGE_TOKENS))
        tokenizer.save(str(folder / "tokenizer.json"))


def write_experts(folder, config=MOE, std=0.2, **changes):
    """Random weights in Hugging Face's layout, which tests/parity holds to `transformers`."""
    network = read_network_config(write(folder / "config.json", config | changes))
    rng, naming = np.random.default_rng(0), network.namings[0]
    weights = {
        name: rng.normal(name.endswith("norm.weight"), std / (1 + 4 * ("correct" in name)), shape)
        for name, spec in network.params.items()
        for shape in [spec.shape]
    }
    weights = {name: values.astype(np.float32) for name, values in weights.items()}
    save_file(renamed(weights, naming, naming.prefixes[0]), folder / "model.safetensors")
    write_tokenizer(folder, config)
    return folder
