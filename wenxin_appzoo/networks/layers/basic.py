"""The base of all layers, and the small ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from wenxin_appzoo.kernels import activations, dense, norms
from wenxin_appzoo.kernels.gradient_sums import embedding
from wenxin_appzoo.kernels.grouped import Groups, grouped_linear
from wenxin_appzoo.kernels.precision import autocast_type, lowered
from wenxin_appzoo.networks.params import LayerSpec, ParamSpec
from wenxin_appzoo.networks.specs import LinearSpec

_INITIALIZERS = {
    "normal": lambda std: nn.initializer.Normal(std=std),
    "uniform": lambda bound: nn.initializer.Uniform(-bound, bound),
    "constant": nn.initializer.Constant,
}


class Layer(nn.Layer):
    """It has its spec's `parts` as attributes.

    Adapters and parallelism are put around its arithmetic from outside, as `wrappers`. Each is
    called with the function that it wraps, and then that function's arguments.
    """

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec: Any = spec
        self.wrappers: list[Callable[..., Tensor]] = []
        for name, part in spec.parts().items():
            setattr(self, name, build(part, self))

    def wrapped(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        for wrapper in self.wrappers:
            function = partial(wrapper, function)
        return function


def build(part: Any, owner: nn.Layer) -> Any:
    if isinstance(part, ParamSpec):
        start = _INITIALIZERS[part.init[0]](part.init[1])
        attributes = paddle.ParamAttr(None, start, part.lr_scale)
        return owner.create_parameter(list(part.shape), attributes, part.dtype)
    if isinstance(part, list):
        return nn.LayerList([inner.build() for inner in part])
    if isinstance(part, dict):
        return nn.LayerDict({name: inner.build() for name, inner in part.items()})
    return part and part.build()


def float_matmul(x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
    if weight.ndim == 2:
        return dense.linear(x, weight, addend)
    y = grouped_linear(lowered(x), lowered(weight), groups)
    return y if addend is None else addend + y


class Linear(Layer):
    def __init__(self, spec: LinearSpec) -> None:
        super().__init__(spec)
        self.matmul: Any = float_matmul  # Quantization and prepacking put another in its place.

    def forward(self, x: Tensor, residual: Tensor | None = None, groups: Groups = None) -> Tensor:
        """Stacked experts take `groups`: how many of the rows are for each."""
        addend = residual if self.bias is None else lowered(self.bias)
        y = self.wrapped(self._multiply)(lowered(x), addend, groups)
        return y if self.bias is None or residual is None else residual + y

    def _multiply(self, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        return self.matmul(x, self.weight, addend, groups)


def linear(inputs: int, outputs: int, std: float) -> Linear:
    """For a Model's head."""
    return Linear(LinearSpec(inputs, outputs, std))


class Embedding(Layer):
    def forward(self, ids: Tensor) -> Tensor:
        return self.wrapped(_look_up)(ids, self.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        """As a tied head."""
        return dense.matmul(hidden, self.weight, transpose_b=True)


def _look_up(ids: Tensor, table: Tensor) -> Tensor:
    if not paddle.in_dynamic_mode():
        return F.embedding(ids, table)
    dtype = autocast_type()
    with paddle.amp.auto_cast(False):  # Which would first cast the whole table to fp32.
        return embedding(ids, table).astype(dtype)


class Norm(Layer):
    def gain(self) -> Tensor:
        if self.spec.offset:  # In 16 bits, the sum would round a small weight away.
            return self.weight + self.spec.offset
        return lowered(self.weight) if self.spec.rms else self.weight

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return lowered(norms.rms_norm(x, self.gain(), self.spec.epsilon))
        return norms.layer_norm(x, self.gain(), self.bias, self.spec.epsilon)


class Dropout(nn.Layer):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return activations.dropout(x, self.rate if self.training else 0.0)
