"""The Transformer decoder, on flat tokens."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.data.images import ImageSettings
from wenxin_appzoo.kernels.activations import geglu, swiglu
from wenxin_appzoo.kernels.attention import Packed
from wenxin_appzoo.kernels.causal import CausalLayout, SharedPrefix
from wenxin_appzoo.kernels.distillation import TopK, distillation_loss
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.kv_cache import PaddedCache
from wenxin_appzoo.kernels.log_probs import log_probs
from wenxin_appzoo.kernels.norms import rms_norm_heads
from wenxin_appzoo.kernels.rotary import Angles, cos_and_sin, rotate
from wenxin_appzoo.networks.decoder import DecoderNetwork
from wenxin_appzoo.networks.layers.balance import RouterStats
from wenxin_appzoo.networks.layers.basic import Layer
from wenxin_appzoo.networks.layers.tokens import Tokens, packed_tokens
from wenxin_appzoo.networks.layers.vision_inputs import VisionInputs
from wenxin_appzoo.networks.rope import Rope
from wenxin_appzoo.networks.specs import DecoderBlockSpec

_GATES = {"swiglu": swiglu, "geglu": geglu}
_LLAMA_LAYERS = {"attention_norm", "qkv", "attention_out", "mlp_norm", "gate_up", "down"}


@dataclass(frozen=True)
class Context:
    """What the blocks know of a batch."""

    places: Tensor  # `[tokens, 1, 1]`, or with a position for each frequency.
    layout: CausalLayout
    wanted: Tensor  # The tokens whose final states are needed.
    router_stats: RouterStats | None = None
    pools: np.ndarray | None = None  # Of experts, for each token.
    vision: VisionInputs | None = None
    _angles: dict[Rope, Angles] = field(default_factory=dict)

    def angles(self, rope: Rope) -> Angles:
        if rope not in self._angles:
            radians = self.places * paddle.to_tensor(np.array(rope.frequencies, np.float32))
            cos, sin = cos_and_sin(radians)
            if rope.factor != 1:
                cos, sin = cos * rope.factor, sin * rope.factor
            self._angles[rope] = Angles(cos, sin, rope.interleaved)
        return self._angles[rope]

    def narrowed(
        self, wanted: Tensor, hidden: Tensor, mixed: Tensor
    ) -> tuple["Context", Tensor, Tensor]:
        """After the last attention: itself, the states and that result, for `wanted` alone."""
        own = self if self.pools is None else replace(self, pools=self.pools[wanted.numpy()])
        return own, paddle.gather(hidden, wanted), paddle.gather(mixed, wanted)


class Decoder(Layer):
    arrange = staticmethod(packed_tokens)

    def __init__(self, spec: DecoderNetwork) -> None:
        super().__init__(spec)
        self.router_stats: RouterStats | None = None  # For the next batch alone.

    def forward(
        self,
        ids: Tensor,
        positions: Tensor,
        layout: CausalLayout,
        wanted: Tensor,
        vision: VisionInputs | None = None,
    ) -> Tensor:
        """The final states of the tokens at the indices `wanted`."""
        hidden, context = ids, self.context(positions, layout, wanted, vision)
        for step in self.steps():
            hidden = step(hidden, context)
        return hidden

    def encode(self, tokens: Tokens) -> Tensor:
        """A state for each token."""
        every = paddle.arange(paddle.shape(tokens.ids)[0], dtype="int64")
        return self(tokens.ids, tokens.positions, _causal(tokens)[0], every)

    def pool(self, tokens: Tokens) -> Tensor:
        """A state for each row: that of its last token, which has attended to all."""
        return self(tokens.ids, tokens.positions, *_causal(tokens))

    def context(
        self,
        positions: Tensor,
        layout: CausalLayout,
        wanted: Tensor,
        vision: VisionInputs | None = None,
    ) -> Context:
        stats, self.router_stats = self.router_stats, None
        return Context(positions.astype("float32").reshape([-1, 1, 1]), layout, wanted, stats)

    def vision_inputs(
        self,
        rows: Sequence[np.ndarray],
        images: Sequence[Sequence[np.ndarray]],
        settings: ImageSettings,
        everywhere: bool = False,
    ) -> VisionInputs:
        """For a vision-language model. `images` has those of each row, as `[height, width, 3]`."""
        raise NotImplementedError

    def steps(self) -> list[Callable[[Tensor, Context], Tensor]]:
        """From ids to final states. One tensor passes from each to the next."""
        *blocks, _ = self.blocks
        return [self.embed, *blocks, self._last_block, lambda hidden, _: self.norm(hidden)]

    def embed(self, ids: Tensor, context: Context) -> Tensor:
        hidden, scale = self.embeddings["word"](ids), self.spec.embedding_scale
        return hidden if scale == 1 else hidden * scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self.embeddings["word"].logits(hidden) if self.head is None else self.head(hidden)

    def log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.wrapped(log_probs)(hidden, self.head_weight, targets, self.head is None)

    def distillation_loss(
        self, hidden: Tensor, targets: Tensor, teacher: TopK, temperature: float, weight: float
    ) -> tuple[Tensor, Tensor]:
        """Each token's loss, and its target's log-probability. The head must not be split."""
        head, tied = self.head_weight, self.head is None
        return distillation_loss(hidden, head, targets, tied, teacher, temperature, weight)

    @property
    def head_weight(self) -> Tensor:
        return (self.embeddings["word"] if self.head is None else self.head).weight

    def _last_block(self, hidden: Tensor, context: Context) -> Tensor:
        """A block that takes `wanted` saves the work on the other tokens."""
        block = self.blocks[len(self.blocks) - 1]
        if "wanted" in inspect.signature(block.forward).parameters:
            return block(hidden, context, context.wanted)
        return paddle.gather(block(hidden, context), context.wanted)


def _causal(tokens: Tokens) -> tuple[CausalLayout, Tensor]:
    """Their layout for a decoder, and the index of each row's last token."""
    if isinstance(layout := tokens.layout, Packed):
        return SharedPrefix(layout.lengths[:, None]), paddle.to_tensor(layout.bounds[1:] - 1)
    rows, length = (paddle.shape(layout.mask)[axis].astype("int64") for axis in (0, 1))
    last = paddle.arange(rows, dtype="int64") * length + layout.mask.sum(axis=1) - 1
    return PaddedCache(layout.mask, length, ()), last


class DecoderBlock(Layer):
    def __init__(self, spec: DecoderBlockSpec) -> None:
        super().__init__(spec)
        self.attention_dropout = spec.attention_dropout

    def forward(self, hidden: Tensor, context: Context, wanted: Tensor | None = None) -> Tensor:
        mixed = self.attend(self.attention_norm(hidden), context)
        if wanted is not None:
            context, hidden, mixed = context.narrowed(wanted, hidden, mixed)
        if self.attention_out_norm is None:
            hidden = self.attention_out(mixed, hidden)
        else:
            hidden = hidden + self.attention_out_norm(self.attention_out(mixed))
        if self.mlp_out_norm is None:
            return self.feed_forward(self.mlp_norm(hidden), context, hidden)
        return hidden + self.mlp_out_norm(self.feed_forward(self.mlp_norm(hidden), context))

    def attend(self, x: Tensor, context: Context) -> Tensor:
        """What `attention_out` takes."""
        spec, qkv = self.spec, self.qkv(x)
        heads = self.heads(qkv.shape[-1])
        if spec.query_norm:
            gains = self.query_norm.gain(), self.key_norm.gain()
            qkv = rms_norm_heads(qkv, heads, *gains, spec.query_norm.epsilon)
        if spec.rope:
            qkv = rotate(qkv, context.angles(spec.rope), heads)
        return context.layout.attend(qkv, heads, self.attention_dropout * self.training, spec.index)

    def feed_forward(self, x: Tensor, context: Context, residual: Tensor | None = None) -> Tensor:
        if self.mixture is not None:
            return self.mixture(x, residual, self.spec.index, context.pools, context.router_stats)
        return self.down(_GATES[self.spec.activation](self.gate_up(x)), residual)

    def heads(self, width: int) -> Heads:
        """Those in so many columns of `qkv`, which under tensor parallelism are not all."""
        spec, ranks = self.spec, self.spec.qkv.outputs // width
        queries, keys, _ = (it // ranks // spec.head_dim for it in spec.qkv.widths)
        return Heads(queries, keys, spec.head_dim, spec.window, spec.scale)

    def is_llama_like(self) -> bool:
        """Whether it has exactly the layers that the compiled block computes."""
        spec = self.spec
        layers = {name: getattr(layer, "spec", None) for name, layer in self.named_children()}
        described = {name: part for name, part in spec.parts().items() if part}
        if layers != described or layers.keys() - {"query_norm", "key_norm"} != _LLAMA_LAYERS:
            return False
        norms = {(it.rms, it.offset, it.epsilon) for name, it in layers.items() if "norm" in name}
        has_bias = spec.attention_out.bias or spec.down.bias
        is_usual = spec.activation == "swiglu" and spec.rope is not None and not has_bias
        return is_usual and norms == {(True, 0, spec.mlp_norm.epsilon)}
