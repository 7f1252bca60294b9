"""One vector for each sequence, from its tokens' states."""

from dataclasses import replace
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from wenxin_appzoo.kernels.precision import autocast
from wenxin_appzoo.models.pooling_options import PoolingOptions
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.layers.basic import Linear
from wenxin_appzoo.networks.layers.encoder import ACTIVATIONS
from wenxin_appzoo.networks.layers.tokens import Tokens
from wenxin_appzoo.networks.specs import LinearSpec

_ACTIVATIONS = ACTIVATIONS | {"identity": lambda x: x, "sigmoid": F.sigmoid}
_LOWEST = -1e9


class Pooling(nn.Layer):
    """The modes of sentence-transformers, and then its Dense modules."""

    def __init__(self, options: PoolingOptions, network: Network, prompts: bool = True) -> None:
        """Without `prompts`, their tokens are attended to, but not pooled."""
        super().__init__()
        self._modes, self._layers, self._prompts = options.modes, options.dense or [], prompts
        self._is_networks_own = prompts and options.modes == [network.pooled_token]
        self.dense, width = nn.LayerList(), network.output_size * len(options.modes)
        for layer in self._layers:
            self.dense.append(Linear(LinearSpec(width, layer.size, width**-0.5, layer.bias)))
            width = layer.size

    def forward(self, network: Any, tokens: Tokens) -> Tensor:
        in_text = tokens.type_ids >= 0
        tokens = replace(tokens, type_ids=paddle.zeros_like(tokens.type_ids))
        if self._is_networks_own:  # Its last block then skips the other tokens.
            vectors = network.pool(tokens)
        else:
            layout = tokens.layout
            states, kept = layout.by_row(network.encode(tokens)), layout.mask.astype("float32")
            if not self._prompts:
                kept = kept * layout.by_row(in_text.astype("float32").unsqueeze(1))[:, :, 0]
            with autocast("fp32"):
                states = states.astype("float32")
                vectors = paddle.concat([_pooled(it, states, kept) for it in self._modes], axis=1)
        for linear, layer in zip(self.dense, self._layers, strict=True):
            vectors = _ACTIVATIONS[layer.activation](linear(vectors))
        return vectors.astype("float32")


def unit(vectors: Tensor) -> Tensor:
    return vectors * paddle.rsqrt((vectors * vectors).sum(axis=1, keepdim=True) + 1e-24)


def _pooled(mode: str, states: Tensor, kept: Tensor) -> Tensor:
    """`states` are `[rows, length, width]`, and `kept` is 1 for the tokens that count."""
    if mode == "max":
        return (states + ((1 - kept) * _LOWEST).unsqueeze(2)).max(axis=1)
    weights, count = kept, kept.sum(axis=1, keepdim=True)
    if mode in ("cls", "lasttoken"):
        wanted = count if mode == "lasttoken" else paddle.ones_like(count)
        weights = kept * (kept.cumsum(axis=1) == wanted).astype("float32")
    elif mode == "weightedmean":
        weights = kept * paddle.ones_like(kept).cumsum(axis=1)
    total = count.sqrt() if mode == "mean_sqrt_len_tokens" else weights.sum(axis=1, keepdim=True)
    return paddle.matmul((weights / total.clip(1e-9)).unsqueeze(1), states).squeeze(1)
