"""What each layer keeps of a micro-batch for the backward pass, and needs only while it runs.

The terms follow `networks/`, `kernels/` and `parallel/`, operation by operation. Nothing here knows
how much of a row is images, so a vision encoder is charged as if all were, and the experts as if
none were. Under EP, a rank's experts are taken to get as many rows as it sends.
"""

from typing import NamedTuple

from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.reports.memory.parameters import Layer, Linear
from wenxin_appzoo.reports.memory.workload import FP32, Workload

# As in `kernels`, which cannot be imported without Paddle. A test holds them equal.
LOGITS_AT_ONCE = 1 << 25
LOGITS_AT_ONCE_ON_DEVICE = 1 << 27
QUERIES_AT_ONCE = 512
SCORES_AT_ONCE = 1 << 25


class Need(NamedTuple):
    """In bytes."""

    kept: int
    passing: int


class Tokens(NamedTuple):
    """How many of a micro-batch's a rank has, at each place in a block."""

    whole: int
    parallel: Parallel = Parallel()

    @property
    def gathered(self) -> int:
        """At a matrix that TP splits, and in attention, where CP trades them for heads."""
        return -(-self.whole // self.parallel.cp_size)

    @property
    def own(self) -> int:
        """Between those."""
        parallel = self.parallel
        return (
            -(-self.gathered // parallel.tp_size) if parallel.sequence_parallel else self.gathered
        )

    @property
    def routed(self) -> int:
        """Without EP, a MoE layer gathers those that SP has split."""
        return self.own if self.parallel.ep_size > 1 else self.gathered

    def rows(self, linear: Linear) -> int:
        return linear.rows * (self.routed if linear.experts else self.gathered)


def need_of(work: Workload, layer: Layer, tokens: Tokens, recompute: bool) -> Need:
    if layer.sees_all:
        tokens = Tokens(tokens.whole * layer.tokens)
    each = work.value_bytes * layer.hidden
    state, whole = each * tokens.own, each * tokens.whole
    if layer.kind == "classifier" or not layer.weights:  # It sees one token of each row.
        return Need(0, 0)
    if layer.kind == "head":
        head = _head(work, layer, tokens.gathered)
        return Need(head.kept, max(head.passing, 2 * whole))
    if layer.kind in ("embedding", "norm"):  # A norm keeps its input. The last joins the tokens.
        has_norm = layer.kind == "norm" or len(layer.weights) > 1
        return Need(state * (has_norm and not layer.forward_only), 2 * whole)
    if layer.kind == "resampler":
        return _resampler(work, layer, tokens)
    own = _BLOCKS[layer.kind](work, layer, tokens)
    kept = own.kept + _for_products(work, layer, tokens)
    passing = own.passing + 2 * each * tokens.gathered
    passing += _feed_forward_gradients(work, layer, tokens)
    if layer.narrows and tokens.own < tokens.whole:  # It joins the tokens, to deal out the wanted.
        mixed = work.value_bytes * layer.linear("attention_out").inputs * tokens.whole
        passing = max(passing, 2 * (whole + mixed))
    # One quantized matrix at a time is decoded.
    passing += FP32 * max(it.inputs * it.outputs * it.quantized for it in layer.linears)
    if getattr(work.lora, "dora", False):  # An update, its sum with the weight, and their squares.
        passing += 3 * FP32 * max(it.size * bool(it.kept) for it in layer.linears)
    if layer.forward_only:
        return Need(0, passing)
    return Need(state, kept + passing) if recompute else Need(kept, passing)


def _decoder_block(work: Workload, block: Layer, tokens: Tokens) -> Need:
    value, qkv, out = work.value_bytes, block.linear("qkv"), block.linear("attention_out")
    spec, cp_size = block.spec, tokens.parallel.cp_size
    downs = [linear for linear in block.linears if linear.role == "down"]
    inner = sum(tokens.rows(down) * down.inputs for down in downs)
    # With fewer KV heads than CP ranks, each of those has a copy of one.
    exchanged = max(qkv.outputs, out.inputs + 2 * cp_size * spec.head_dim)
    # The inputs of the norms, of attention and of SwiGLU.
    norms = 2 + bool(spec.attention_out_norm) + bool(spec.mlp_out_norm)
    attending = exchanged + qkv.outputs * bool(spec.query_norm)
    if cp_size > 1 and work.kernels != "compiled":  # Its result, from before it is sent back.
        attending += out.inputs
    kept = value * (norms * block.hidden * tokens.own + attending * tokens.gathered + 2 * inner)
    if work.kernels == "reference":  # Plain operations keep their factors too.
        turned = (qkv.outputs + out.inputs) // 2  # Queries and keys
        kept += FP32 * (2 * block.hidden * tokens.own + turned * tokens.gathered)
        kept += 2 * value * inner
    if stacks := [down for down in downs if down.experts]:
        # The router keeps its scores and its input, and its weights keep what they multiply.
        experts = stacks[0].experts * tokens.parallel.ep_size
        kept += FP32 * (experts + block.hidden * (work.kernels != "compiled")) * tokens.routed
        kept += value * max(tokens.rows(down) * down.inputs for down in stacks)
    heads = out.inputs // spec.head_dim // cp_size
    attention = _attention(work, heads, work.max_seq_len, tokens.whole, False, drops=False)
    return Need(kept, attention.passing)


def _encoder_block(work: Workload, block: Layer, tokens: Tokens) -> Need:
    each = _plain_block(work, block)
    if work.kernels == "compiled":  # Only the exact GELU can be made again.
        is_kept = block.spec.activation == "gelu_tanh"
        kept = work.value_bytes * block.linear("up").outputs * is_kept
        return Need((each + kept) * tokens.whole, 0)
    each += 2 * block.hidden * bool(block.spec.hidden_dropout)  # A mask has a byte a value.
    drops = block.spec.attention_dropout > 0
    attention = _attention(work, block.spec.heads, work.max_seq_len, tokens.whole, True, drops)
    return Need(each * tokens.whole + attention.kept, attention.passing)


def _vision_block(work: Workload, block: Layer, patches: Tokens) -> Need:
    # Its GELU is of plain operations, which keep a sigmoid.
    each = _plain_block(work, block) + work.value_bytes * block.linear("up").outputs
    longest = min(work.max_seq_len * block.tokens, work.max_pixels // block.spec.patch_size**2)
    attention = _attention(work, block.spec.heads, longest, patches.whole, True, drops=False)
    return Need(each * patches.whole + attention.kept, attention.passing)


_BLOCKS = {
    "decoder_block": _decoder_block,
    "encoder_block": _encoder_block,
    "vision_block": _vision_block,
}


def _plain_block(work: Workload, block: Layer) -> int:
    """For each token, the inputs of both norms, of attention and of the activation."""
    widths = block.linear("qkv").outputs + block.linear("up").outputs
    return work.value_bytes * (2 * block.hidden + widths)


def _attention(
    work: Workload, heads: int, longest: int, tokens: int, keeps_scores: bool, drops: bool
) -> Need:
    """In plain operations, a group of queries has its scores, masked, their softmax and a gradient.

    Short rows may keep the softmax, and what multiplies the values if that is a copy.
    """
    if work.kernels == "compiled" or (work.kernels == "fused" and work.value_bytes < FP32):
        return Need(0, 0)
    scores = heads * longest * tokens
    group = max(min(scores, SCORES_AT_ONCE), heads * longest * min(QUERIES_AT_ONCE, longest))
    copy = work.value_bytes if drops or work.value_bytes < FP32 else 0
    kept = (FP32 + copy + drops) * scores * (keeps_scores and longest <= QUERIES_AT_ONCE)
    return Need(kept, 4 * FP32 * group)


def _resampler(work: Workload, layer: Layer, tokens: Tokens) -> Need:
    """The inputs of three norms and of two GELUs. It is never recomputed."""
    width = layer.linear("out").inputs
    kept = work.value_bytes * (4 * width + layer.hidden) * tokens.whole
    return Need(kept + _for_products(work, layer, tokens), 3 * FP32 * width * tokens.whole)


def _feed_forward_gradients(work: Workload, block: Layer, tokens: Tokens) -> int:
    """Those of its two widths. Experts also have rows of the block's width for each pick: two
    beside those, or three while an adapter's are added or EP sends them back.
    """
    value, needs = work.value_bytes, [0]
    for up in (linear for linear in block.linears if linear.role in ("up", "gate_up")):
        down = block.linear(f"{up.name.removesuffix(up.role)}down")
        each = up.outputs + down.inputs
        if up.experts:
            each = max(each, block.hidden) + 2 * block.hidden
        # Without compiled kernels, each expert's gradient exists before they are stacked.
        unstacked = up.size * (bool(up.experts) and up.trainable and work.kernels != "compiled")
        needs.append(value * (each * tokens.rows(up) + unstacked))
    return max(needs)


def _for_products(work: Workload, layer: Layer, tokens: Tokens) -> int:
    """What a layer's linear layers and their adapters keep."""
    value, lora, kept = work.value_bytes, work.lora, 0
    for linear in layer.linears:
        dropped = bool(getattr(lora, "dropout", 0) and linear.kept)
        after_norm = linear.role in ("qkv", "up", "gate_up", "out")
        if work.kernels == "compiled":
            # A frozen weight needs no input. The output of a norm or an activation is made again,
            # unless it has come through an exchange between tensor-parallel ranks.
            activated = linear.role in ("down", "second") and layer.kind != "vision_block"
            made_again = after_norm or activated
            held = linear.experts or not made_again or (layer.split and after_norm)
            own = value * linear.inputs * bool(dropped or (held and (not lora or linear.kept)))
        else:
            own = (value * (1 + dropped) + dropped) * linear.inputs  # A mask has a byte a value.
        kept += tokens.rows(linear) * (own + value * linear.kept)
        if linear.experts:  # The adapters of a fused matrix are joined in every pass.
            kept += value * linear.added
    return kept


def _head(work: Workload, head: Layer, tokens: int) -> Need:
    size, value = head.weights[0].size, work.value_bytes
    vocabulary, state = size // head.hidden, value * head.hidden * tokens
    logits = LOGITS_AT_ONCE if work.device == "cpu" else LOGITS_AT_ONCE_ON_DEVICE
    if head.split:  # Fleet's cross-entropy holds about four copies of a quarter of a chunk.
        rows, each = min(tokens, max(1, logits // vocabulary // 4)), 4 * FP32
    else:  # The compiled kernel scores in place. Else there are logits, probabilities and errors.
        rows = min(tokens, max(1, logits // vocabulary))
        each = FP32 if work.kernels == "compiled" else 2 * FP32 + value % FP32
    product = value % FP32 * size * head.weights[0].trainable  # Before it is widened.
    passing = max(each * rows * vocabulary, product) + 2 * state
    # Its input if it learns, and each token's slope in any case.
    return Need(state * (1 + head.weights[0].trainable), passing)
