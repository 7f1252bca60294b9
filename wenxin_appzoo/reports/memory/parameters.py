"""A network's tensors, step by step, as one rank of a layout holds them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wenxin_appzoo.adapters.options import run_params
from wenxin_appzoo.kernels.quantized_weight import row_sizes
from wenxin_appzoo.networks.decoder import EMBEDDING
from wenxin_appzoo.networks.params import ParamSpec
from wenxin_appzoo.networks.specs import ExpertsSpec, LinearSpec
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.reports.memory.workload import FP32, Workload


class Weight(NamedTuple):
    size: int
    trainable: bool
    whole: bool = False  # Even under ZeRO-3.
    codes: int = 0  # Bytes, if it is quantized. Only one that learns is also held in float.
    each: int = FP32  # The bytes of a value.
    copy: int = 0  # The bytes of its working copy, if it is multiplied in a narrower type.
    by_expert: bool = False  # It is this rank's experts, under EP.
    rounded: bool = False  # Under ZeRO it is held in 16 bits, beside a slice of its fp32 master.

    @property
    def bytes(self) -> int:
        return self.each * self.size


class Linear(NamedTuple):
    name: str  # Within its layer, such as `qkv` or `mixture.text.down`.
    inputs: int
    outputs: int
    trainable: bool
    kept: int  # The values of each token that its adapter keeps; 0 without one.
    added: int  # Its adapter's parameters, with each as wide as the layer.
    experts: int  # How many are stacked on this rank, or 0 for a plain matrix.
    rows: int  # How often a token passes it.
    quantized: bool

    @property
    def role(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def size(self) -> int:
        return (self.experts or 1) * self.inputs * self.outputs


@dataclass(frozen=True, eq=False)  # A search looks it up often, so it is hashed by identity.
class Layer:
    kind: str
    weights: tuple[Weight, ...]
    hidden: int
    linears: tuple[Linear, ...] = ()
    spec: Any = None  # Of a block.
    tokens: int = 1
    split: bool = False  # Over tensor-parallel ranks.
    forward_only: bool = False
    sees_all: bool = False  # It runs before SP and CP split the tokens.
    narrows: bool = False  # The last block, which goes on with the tokens that the head reads.

    def linear(self, name: str) -> Linear:
        return next(linear for linear in self.linears if linear.name == name)


def layers_of(work: Workload) -> list[Layer]:
    """One for each step. The Model's own head is a further one. A tied matrix is in two."""
    params, count = run_params(work.network, work.lora), len(work.network.steps)
    return [layer_at(work, at, params, Parallel()) for at in range(count + bool(work.head_sizes))]


def weights_of(work: Workload, layers: list[Layer]) -> list[Weight]:
    """What a rank with these layers holds, which is a tied matrix only once."""
    twice = work.network.output_weight == EMBEDDING and layers[0].kind == "embedding"
    return [it for layer in layers if not (twice and layer.kind == "head") for it in layer.weights]


def count(work: Workload) -> tuple[int, int]:
    """All parameters, adapters included, and those that learn."""
    weights = weights_of(work, layers_of(work))
    return sum(w.size for w in weights), sum(w.size for w in weights if w.trainable)


def layer_at(work: Workload, index: int, params: dict[str, ParamSpec], parallel: Parallel) -> Layer:
    """`params` are the `split_params` of that layout."""
    if index == len(steps := work.network.steps):
        head = tuple(Weight(size, True, whole=True) for size in work.head_sizes)
        return Layer("classifier", head, work.network.output_size)
    step, params = steps[index], steps[index].among(params)
    specs, path = step.among(work.network.specs), next(iter(step.layers), "")
    pools = {name: spec for name, spec in specs.items() if isinstance(spec, ExpertsSpec)}
    # Of two pools of experts, a token is taken to pass the wider.
    widest, linears = max(pools, key=lambda name: pools[name].down.inputs, default=""), []
    for name, spec in specs.items():
        if isinstance(spec, LinearSpec):
            weight = params[f"{name}.weight"]
            rows = pools[widest].active * name.startswith(f"{widest}.") if spec.experts else 1
            *stack, inputs, outputs = shape = weight.shape_on(parallel.parts_of(weight))
            targets = len(work.adapted.get(name, ()))
            kept = work.lora.kept_width(targets, outputs) if work.lora and targets else 0
            whole = replace(weight, shape=shape)
            each = work.lora.params(whole, outputs).values() if work.lora else ()
            added = targets * sum(it.size for it in each)
            quantized = bool(work.quantization and weight.quantizable)
            own = inputs, outputs, weight.trainable, kept, added, sum(stack), rows, quantized
            linears.append(Linear(name.removeprefix(f"{path}."), *own))
    block: Any = work.network.specs[path] if step.kind.endswith("block") else None
    if hasattr(block, "index"):  # Blocks that differ only so are estimated once.
        block = replace(block, index=0)
    return Layer(
        step.kind,
        tuple(_weight(work, name, spec, parallel) for name, spec in params.items()),
        step.width,
        tuple(linears),
        block,
        step.tokens,
        split=any(not (spec.split is None or spec.by_expert) for spec in params.values()),
        forward_only=work.network.is_frozen(path),
        sees_all=step.joined or step.kind == "embedding",
        narrows=step.kind == "decoder_block"
        and all(it.kind != step.kind for it in steps[index + 1 :]),
    )


def _weight(work: Workload, name: str, spec: ParamSpec, parallel: Parallel) -> Weight:
    shape = spec.shape_on(parallel.parts_of(spec))
    size, codes = math.prod(shape), _codes(work, name, shape) if spec.quantizable else 0
    stays_wide = spec.trainable or not spec.half or (len(shape) == 1 and work.device == "cpu")
    each = FP32 if stays_wide else work.frozen_bytes
    is_half = spec.trainable and spec.half and len(shape) > 1 and work.trains_half
    if is_half and work.master_dtype == work.precision == "bf16":
        each = 2
    is_multiplied = spec.adaptable or spec.quantizable or name == work.network.output_weight
    copy = 2 * size * (is_multiplied and not codes and work.value_bytes < each)
    rounded = is_half and each == FP32 and not (codes or work.has_callbacks)
    return Weight(
        size, spec.trainable, not spec.shardable, codes, each, copy, spec.by_expert, rounded
    )


def _codes(work: Workload, name: str, shape: tuple[int, ...]) -> int:
    if work.quantization is None:
        return 0
    usual = work.quantization.kind_for(experts=len(shape) == 3)
    codes, scales = row_sizes(work.stored_kinds.get(name.removesuffix(".weight"), usual), shape[-2])
    return math.prod(shape) // shape[-2] * (codes + FP32 * scales)
