"""A network describes its tensors once. Building, splitting, adapting and planning all read it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import Any, Literal

EXPERTS, INPUTS, OUTPUTS = 0, -2, -1  # The axes of a matrix. Only a stack has the first.
WeightType = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class ParamSpec:
    shape: tuple[int, ...]
    init: tuple[Literal["normal", "uniform", "constant"], float] = ("constant", 0.0)
    dtype: str = "float32"
    half: bool = False  # It is multiplied in 16 bits, and so may be held in them.
    stays_fp32: bool = False  # Also in a 16-bit export.
    split: int | None = None  # The axis that tensor parallelism cuts, or expert parallelism.
    widths: tuple[int, ...] = ()  # Of the matrices that are fused along it, each cut on its own.
    partial_grad: bool = False  # It is whole, but each of those ranks finds a part of its gradient.
    by_expert: bool = False  # In a run: it is expert parallelism that cuts it.
    shardable: bool = False  # By ZeRO-3, which has a block's whole only while that runs.
    trainable: bool = True
    adaptable: bool = False
    quantizable: bool = False
    lr_scale: float = 1.0
    no_decay: bool = False  # A vector has no weight decay in any case.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def split_widths(self) -> tuple[int, ...]:
        return () if self.split is None else self.widths or (self.shape[self.split],)

    def shape_on(self, ranks: int) -> tuple[int, ...]:
        """What one of that many ranks that split it holds."""
        shape = list(self.shape)
        if self.split is not None:
            shape[self.split] //= ranks
        return tuple(shape)

    def beside(self, weight: "ParamSpec", axis: int) -> "ParamSpec":
        """For an adapter's parameter that shares one axis with `weight`, and is cut as that is."""
        if weight.split == axis:
            return replace(self, split=axis)
        return replace(self, partial_grad=weight.split is not None)


class LayerSpec:
    """A layer, described without Paddle. `layer` is its class, or `module:Class`.

    That class is called with the spec. Its parameters and sublayers are the spec's `parts`.
    """

    layer: Any

    def parts(self) -> dict[str, Any]:
        """By attribute: a ParamSpec, a LayerSpec, a list or dict of the latter, or None."""
        kinds = ParamSpec | LayerSpec | list | dict | None
        return {name: value for name, value in vars(self).items() if isinstance(value, kinds)}

    def build(self) -> Any:
        return (resolve_name(self.layer) if isinstance(self.layer, str) else self.layer)(self)


def walk(part: Any, path: str) -> Iterator[tuple[str, Any]]:
    """`part` and all that is below it, under the names of a state dict."""
    yield path, part
    below = part.parts() if isinstance(part, LayerSpec) else part
    below = dict(enumerate(below)) if isinstance(below, list) else below
    for name, inner in below.items() if isinstance(below, dict) else ():
        yield from walk(inner, f"{path}.{name}")
