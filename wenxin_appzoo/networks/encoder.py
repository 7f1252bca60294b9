"""The Transformer encoder of BERT, ERNIE and XLM-R, on flat tokens."""

from contextlib import nullcontext
from functools import partial

import paddle
from paddle import Tensor, nn

from wenxin_appzoo.kernels.attention import Layout
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.networks.blocks import (
    ACTIVATIONS,
    Dropout,
    Linear,
    Norm,
    Tokens,
    embedding,
    packed_tokens,
)
from wenxin_appzoo.networks.encoder_config import EncoderConfig, TwoStackConfig


class Encoder(nn.Layer):
    """One post-norm stack; or a shared and a task stack, both pre-norm, joined by a bridge.

    `blocks` holds the blocks of both stacks, the first `shared_depth` being the shared ones.
    """

    arrange = staticmethod(packed_tokens)

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.shared_depth = config.num_sharing_layers if isinstance(config, TwoStackConfig) else 0
        self._shared_is_frozen = False
        self.embeddings = Embeddings(config, normed=not self.shared_depth)
        block = PreNormBlock if self.shared_depth else Block
        depths = range(config.num_hidden_layers)
        self.blocks = nn.LayerList([block(config.of_block(index)) for index in depths])
        if self.shared_depth:
            wide, narrow = config.hidden_size, config.output_size
            self.shared_norm = Norm(wide, config.layer_norm_eps)
            self.bridge = Linear(wide, narrow, config.initializer_range, bias=False)
            self.task_norm = Norm(narrow, config.layer_norm_eps)

    def forward(self, tokens: Tokens, first_only: bool = False) -> Tensor:
        """`[tokens, hidden]`, or `[rows, hidden]` for the first token of each row alone."""
        hidden = self._through_bridge(tokens) if self.shared_depth else self.embeddings(tokens)
        blocks = list(self.blocks)[self.shared_depth :]
        for depth, block in enumerate(blocks, start=1):
            hidden = block(hidden, tokens.layout, first_only and depth == len(blocks))
        return self.task_norm(hidden) if self.shared_depth else hidden

    def freeze_shared_stack(self) -> None:
        """All that lies below the task stack: the embeddings and the bridge too."""
        self._shared_is_frozen = True
        for layer in (self.embeddings, *self._shared_blocks(), self.shared_norm, self.bridge):
            for parameter in layer.parameters():
                parameter.stop_gradient = True

    def _through_bridge(self, tokens: Tokens) -> Tensor:
        # Recomputation would otherwise run a backward pass through the frozen blocks.
        with paddle.no_grad() if self._shared_is_frozen and self.training else nullcontext():
            hidden = self.embeddings(tokens)
            for block in self._shared_blocks():
                hidden = block(hidden, tokens.layout, False)
            return self.bridge(self.shared_norm(hidden))

    def _shared_blocks(self) -> list[nn.Layer]:
        return list(self.blocks)[: self.shared_depth]


class Embeddings(nn.Layer):
    def __init__(self, config: EncoderConfig, *, normed: bool) -> None:
        super().__init__()
        table = partial(embedding, width=config.hidden_size, std=config.initializer_range)
        self.word = table(config.vocab_size)
        self.position = table(config.max_position_embeddings)
        self.position_offset = config.position_offset
        self.segment = table(config.type_vocab_size) if config.type_vocab_size else None
        self.task = table(config.task_type_vocab_size) if config.task_type_vocab_size else None
        self.norm = Norm(config.hidden_size, config.layer_norm_eps) if normed else None
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, tokens: Tokens) -> Tensor:
        ids = tokens.ids
        if self.segment is None and not paddle.in_dynamic_mode():
            ids = ids + 0 * tokens.type_ids  # Paddle will not save a graph with an unused input.
        places = (
            tokens.positions + self.position_offset if self.position_offset else tokens.positions
        )
        hidden = self.word(ids) + self.position(places)
        if self.segment is not None:
            hidden = hidden + self.segment(tokens.type_ids)
        if self.task is not None:
            hidden = hidden + self.task(paddle.zeros_like(tokens.ids))
        return self.dropout(hidden if self.norm is None else self.norm(hidden))


class Block(nn.Layer):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, std = config.hidden_size, config.initializer_range
        heads = config.num_attention_heads
        self.heads = Heads(heads, heads, width // heads)
        self.attention_dropout = config.attention_probs_dropout_prob
        self.qkv = Linear(width, 3 * width, std)
        self.attention_out = Linear(width, width, std)
        self.attention_norm = Norm(width, config.layer_norm_eps)
        self.up = Linear(width, config.intermediate_size, std)
        self.activation = ACTIVATIONS[config.activation]
        self.down = Linear(config.intermediate_size, width, std)
        self.output_norm = Norm(width, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, hidden: Tensor, layout: Layout, first_only: bool) -> Tensor:
        attended = self._attend(hidden, layout, first_only)
        hidden = self.attention_norm((layout.first(hidden) if first_only else hidden) + attended)
        return self.output_norm(hidden + self._transform(hidden))

    def _attend(self, hidden: Tensor, layout: Layout, first_only: bool) -> Tensor:
        dropout = self.attention_dropout if self.training else 0.0
        mixed = layout.attend(self.qkv(hidden), self.heads, dropout, first_only)
        return self.dropout(self.attention_out(mixed))

    def _transform(self, hidden: Tensor) -> Tensor:
        return self.dropout(self.down(self.activation(self.up(hidden))))


class PreNormBlock(Block):
    """The same layers, with each norm on the input of its half instead of on the sum."""

    def forward(self, hidden: Tensor, layout: Layout, first_only: bool) -> Tensor:
        attended = self._attend(self.attention_norm(hidden), layout, first_only)
        hidden = (layout.first(hidden) if first_only else hidden) + attended
        return hidden + self._transform(self.output_norm(hidden))
