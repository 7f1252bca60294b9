"""An estimate of the floating-point operations that our side of a workload needs.

Only dense layers count, on real tokens, at two operations a weight for each token that passes.
Attention scores, norms, LoRA's own small matrices and any recomputation are left out.

- The classifier's last layer runs its attention output and MLP for the first token only. Training
  costs three forward passes: itself, the gradient of the inputs, and that of the weights.
- Under LoRA the weights are frozen, so training costs two. DPO adds one for the reference, and
  holds each prompt once, as SFT does a batch's common opening. The language-model head runs only at
  learned positions.
- GRPO passes each prompt and completion three times: to sample, forward and backward.
- Generation runs the layers on all tokens but the last, and the head once for each new token.

python operations.py WORKLOAD [PROMPTS] prints the estimate, and the rows or tokens that it is for.
"""

import json
import sys

import numpy as np
from workloads import (
    CONFIGS,
    DECODED,
    LONG_PROMPT,
    MINILM,
    NEW_TOKENS,
    PROMPTS,
    SMOLLM,
    prompt_tokens,
    queries,
)

from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.checkpoints.saved import find_model
from wenxin_appzoo.config import load_config
from wenxin_appzoo.models.language import common_prefix_length
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.encoder import EncoderNetwork

FORWARD_PASSES = {"classify": 3, "predict": 1, "sft": 2, "dpo": 3, "embed_training": 3}


def encoder_forward(network: EncoderNetwork, tokens: int, rows: int) -> int:
    width, layers = network.hidden_size, network.num_hidden_layers
    qkv, rest = 3 * width * width, width * (width + 2 * network.intermediate_size)
    return 2 * (tokens * (layers * qkv + (layers - 1) * rest) + rows * rest)


def decoder_forward(network: DecoderNetwork, tokens: int, scored: int) -> int:
    widths = sum(network.qkv_widths) + network.qkv_widths[0] + 3 * network.intermediate_size
    columns = tokens * network.num_hidden_layers * widths + scored * network.vocab_size
    return 2 * network.hidden_size * columns


def of_rows(workload: str) -> dict[str, int]:
    config = load_config(CONFIGS / f"{workload}.json", (), "train")
    inputs = find_inputs(config, resume=False, weights=False)
    network, rows = inputs.saved.network, inputs.first_reader.load(inputs.assets)
    tokens = int(rows.lengths.sum())
    if workload == "sft":
        batches = len(rows) // inputs.first_reader.options.config.batch_size
        for batch in np.split(np.arange(len(rows)), batches):
            tokens -= common_prefix_length(rows.take(batch)) * (len(batch) - 1)
    if workload == "embed_training":
        forward = encoder_forward(network, tokens, tokens)
    elif not network.can_generate:
        forward = encoder_forward(network, tokens, len(rows))
    else:
        forward = decoder_forward(network, tokens, int((rows["targets"] >= 0).sum()))
    return {"operations": FORWARD_PASSES[workload] * forward, "count": len(rows)}


def of_grpo() -> dict[str, int]:
    """How many tokens are sampled is known only after the run."""
    config = load_config(CONFIGS / "grpo.json", (), "train")
    inputs = find_inputs(config, resume=False, weights=False)
    network, rows = inputs.saved.network, inputs.first_reader.load(inputs.assets)
    return {
        "operations": 3 * decoder_forward(network, int(rows.lengths.sum()), 0),
        "per_completion_token": 3 * decoder_forward(network, 1, 1),
        "count": len(rows) * inputs.model.num_generations,
    }


def of_embedding() -> dict[str, int]:
    saved, texts = find_model(MINILM, weights=False), queries()
    tokens = sum(map(len, saved.tokenizer().ids(texts, special=True)))
    return {"operations": encoder_forward(saved.network, tokens, tokens), "count": len(texts)}


def of_decoder(tokens: int, scored: int, count: int) -> dict[str, int]:
    network = find_model(SMOLLM, weights=False).network
    return {"operations": decoder_forward(network, tokens, scored), "count": count}


def of_generation(streams: str) -> dict[str, int]:
    prompts = PROMPTS[: int(streams)]
    tokens = sum(prompt_tokens(prompt) + NEW_TOKENS - 1 for prompt in prompts)
    return of_decoder(tokens, len(prompts) * NEW_TOKENS, len(prompts) * NEW_TOKENS)


if __name__ == "__main__":
    own = {
        "embed": of_embedding,
        "grpo": of_grpo,
        "generate": of_generation,
        "prefill": lambda: of_decoder(LONG_PROMPT, 1, LONG_PROMPT),
        "decode": lambda: of_decoder(DECODED, DECODED, DECODED),
    }
    name, *arguments = sys.argv[1:]
    print(json.dumps(own[name](*arguments) if name in own else of_rows(name)))
