"""An Adapter adds a few trainable parameters to one frozen linear layer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
import paddle.nn.functional as F
from paddle import Tensor, nn

from wenxin_appzoo.adapters.options import AdapterOptions, Targets
from wenxin_appzoo.checkpoints.param_state import Source, set_source, source_of
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import ADAPTERS, Registrable
from wenxin_appzoo.kernels.grouped import Groups
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.layers.basic import Linear, build

Matmul = Callable[[Tensor, Tensor | None, Groups], Tensor]


class Adapter(Registrable):
    """Each of `Options.params` becomes a list on `layer`, with an entry for each target.

    Tensor parallelism cuts those as their specs say, and sums the results around `forward`.
    """

    registry = ADAPTERS
    Options: ClassVar[type] = AdapterOptions
    peft_names: ClassVar[dict[str, str]] = {}  # For each of `params`. PEFT's are transposed.

    def __init__(self, options: AdapterOptions, layer: Linear, targets: Targets) -> None:
        self.options: Any = options  # Of the subclass's `Options`.
        self.layer, self.targets, self.enabled = layer, targets, True
        self.params: dict[str, nn.ParameterList] = {}
        for columns in targets.values():
            specs = options.params(layer.spec.parts()["weight"], columns.stop - columns.start)
            for name, spec in specs.items():
                own = self.params.setdefault(name, nn.ParameterList())
                layer.add_sublayer(name, own.append(build(spec, layer)))
        layer.wrappers.append(self)

    def forward(self, base: Matmul, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        """In place of `base(x, addend, groups)`, which is `x @ weight + addend`."""
        raise NotImplementedError

    def merged(self, weight: np.ndarray, **params: np.ndarray) -> np.ndarray:
        """One target's columns of the weight, with its own parameters merged in."""
        raise NotImplementedError

    def low_rank(self) -> tuple[Tensor, Tensor] | None:
        """Two matrices, if all that it does is to add their product to the weight.

        A server can then mix it with other adapters in one batch.
        """
        return None

    def peft_config(self) -> dict[str, Any]:
        """The keys of `adapter_config.json` that depend on the method."""
        raise UserError(f"`peft` has no {self.options.adapter_type}. Export the merged model.")

    def __call__(self, base: Matmul, *arguments: Any) -> Tensor:
        return self.forward(base, *arguments) if self.enabled else base(*arguments)

    def columns(self) -> list[slice]:
        """Those of each target, in this rank's part of the weight."""
        ranks = self.layer.spec.outputs // self.layer.weight.shape[-1]
        return [slice(it.start // ranks, it.stop // ranks) for it in self.targets.values()]

    def widened(self, tensors: Any) -> list[Tensor]:
        """Each target's tensor, with zeros in the columns of the others."""
        width = self.layer.weight.shape[-1]
        return [
            F.pad(tensor, [0, 0] * (tensor.ndim - 1) + [columns.start, width - columns.stop])
            for tensor, columns in zip(tensors, self.columns(), strict=True)
        ]

    def merge(self) -> None:
        """Leaves an ordinary layer, whose weight is merged when it is next filled."""
        set_source(self.layer.weight, self.merged_source())
        self.layer.wrappers.remove(self)
        for name in self.params:
            delattr(self.layer, name)

    def merged_source(self) -> Source:
        sources = {name: list(map(source_of, own)) for name, own in self.params.items()}
        return partial(self._read, source_of(self.layer.weight), sources)

    def _read(self, read_base: Source, sources: dict[str, list[Source]]) -> np.ndarray:
        weight = read_base()
        for index, columns in enumerate(self.targets.values()):
            params = {name: own[index]() for name, own in sources.items()}
            weight[..., columns] = self.merged(weight[..., columns], **params)
        return weight


def attach_adapters(model: nn.Layer, network: Network, options: AdapterOptions) -> None:
    kind, layers = ADAPTERS.find(options.adapter_type), dict(model.named_sublayers())
    adapted, order = options.layers(network), {path: index for index, path in enumerate(layers)}
    # A seed's starting values depend on this order.
    for path in sorted(adapted, key=lambda path: order[path.rpartition(".")[0]]):
        kind(options, layers[path], adapted[path])


def adapters_of(model: nn.Layer) -> dict[str, Adapter]:
    layers = (item for item in model.named_sublayers() if isinstance(item[1], Linear))
    return {path: it for path, layer in layers for it in layer.wrappers if isinstance(it, Adapter)}


def merge_adapters(model: nn.Layer) -> None:
    for adapter in adapters_of(model).values():
        adapter.merge()


@contextmanager
def adapters_disabled(model: nn.Layer) -> Iterator[None]:
    adapters = [adapter for adapter in adapters_of(model).values() if adapter.enabled]
    if any(adapter.options.modules_to_save for adapter in adapters):
        raise UserError(
            "Without its adapters this model is still not its base, since modules_to_save are "
            "trained in place. Drop that key, or use the Model's needs_reference."
        )
    try:
        for adapter in adapters:
            adapter.enabled = False
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True


def peft_names(model: nn.Layer) -> dict[str, str]:
    return {
        f"{path}.{ours}.{index}": f"base_model.model.{target}.{theirs}"
        for path, adapter in adapters_of(model).items()
        for index, target in enumerate(adapter.targets)
        for ours, theirs in adapter.peft_names.items()
    }
