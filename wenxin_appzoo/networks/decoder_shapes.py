"""A decoder's layers and their sizes, for code that builds no network."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from wenxin_appzoo.networks.decoder_config import DecoderConfig
from wenxin_appzoo.networks.vision_config import VisionConfig


class Shape(NamedTuple):
    """Of a layer's weight. `split` is what tensor-parallel ranks share out of a linear layer."""

    weight: tuple[int, ...]
    bias: bool = False
    linear: bool = False
    split: Literal["inputs", "outputs"] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.weight) + self.bias * self.weight[-1]


def tensor_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """As a language model names them."""
    shapes = {}
    for name, shape in layer_shapes(config).items():
        shapes[f"{name}.weight"] = shape.weight
        if shape.bias:
            shapes[f"{name}.bias"] = shape.weight[-1:]
    return shapes


def layer_shapes(config: DecoderConfig) -> dict[str, Shape]:
    width = config.hidden_size
    shapes = {"embeddings.word": Shape((config.vocab_size, width))}
    for index in range(config.num_hidden_layers):
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in _block(config, index)}
    shapes["norm"] = Shape((width,))
    if not config.tie_word_embeddings:
        shapes["head"] = Shape((width, config.vocab_size))
    if config.vision:
        shapes |= _vision(config.vision, width)
    return {f"network.{name}": shape for name, shape in shapes.items()}


def _block(config: DecoderConfig, index: int) -> Iterator[tuple[str, Shape]]:
    width, family, widths = config.hidden_size, config.family, config.qkv_widths

    def mlp(prefix: str, inner: int, *stack: int) -> Iterator[tuple[str, Shape]]:
        bias = config.has(family.mlp_bias) and not stack
        yield f"{prefix}gate_up", Shape((*stack, width, 2 * inner), bias, True, "outputs")
        yield f"{prefix}down", Shape((*stack, inner, width), bias, True, "inputs")

    yield "attention_norm", Shape((width,))
    yield "qkv", Shape((width, sum(widths)), config.has(family.qkv_bias), True, "outputs")
    yield "attention_out", Shape((widths[0], width), config.has(family.output_bias), True, "inputs")
    yield "mlp_norm", Shape((width,))
    if not (config.experts and config.is_sparse(index)):
        yield from mlp("", config.intermediate_size)
        return
    experts = config.experts
    yield "mixture.correction", Shape((len(experts.widths), experts.count))
    for pool, inner in experts.widths.items():
        yield f"mixture.{pool}.router", Shape((width, experts.count))
        yield from mlp(f"mixture.{pool}.", inner, experts.count)
    if experts.shared_width:
        yield from mlp("mixture.shared.", experts.shared_width)


def _vision(config: VisionConfig, outputs: int) -> dict[str, Shape]:
    width, inner, merged = config.hidden_size, config.intermediate_size, config.merged_size
    block = {
        "attention_norm": Shape((width,), True),
        "qkv": Shape((width, 3 * width), True, True),
        "attention_out": Shape((width, width), True, True),
        "mlp_norm": Shape((width,), True),
        "up": Shape((width, inner), True, True),
        "down": Shape((inner, width), True, True),
    }
    shapes = {"tower.patches": Shape((3 * config.patch_size**2, width))}
    for index in range(config.depth):
        shapes |= {f"tower.blocks.{index}.{name}": shape for name, shape in block.items()}
    shapes["tower.norm"] = Shape((width,), True)
    for mixer, frames in (("spatial", 1), ("temporal", 2)):
        shapes[f"resampler.{mixer}.first"] = Shape((frames * merged, merged), True, True)
        shapes[f"resampler.{mixer}.second"] = Shape((merged, merged), True, True)
        shapes[f"resampler.{mixer}.norm"] = Shape((merged,), True)
    shapes["resampler.out"] = Shape((merged, outputs), True, True)
    return shapes | {"resampler.norm": Shape((outputs,))}
