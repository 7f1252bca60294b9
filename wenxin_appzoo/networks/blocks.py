"""Layers that every family shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from wenxin_appzoo.data.examples import Examples, positions
from wenxin_appzoo.kernels import activations, dense, norms
from wenxin_appzoo.kernels.attention import Layout, Packed, Padded
from wenxin_appzoo.kernels.grouped import Groups, grouped_linear

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": activations.gelu,
    "gelu_tanh": partial(F.gelu, approximate=True),
    "relu": F.relu,
}


@dataclass(frozen=True)
class Tokens:
    """A network's input. Each tensor is flat, `[tokens]`."""

    ids: Tensor
    type_ids: Tensor
    positions: Tensor
    layout: Layout


def packed_tokens(batch: Examples) -> Tokens:
    lengths = batch.sequence_lengths.astype("int64")
    arrays = batch["input_ids"], batch["token_type_ids"], positions(lengths)
    ids, type_ids, places = (paddle.to_tensor(array, "int64") for array in arrays)
    return Tokens(ids, type_ids, places, Packed(lengths))


def padded_batch(batch: Examples) -> Tokens:
    return padded_tokens(*map(paddle.to_tensor, batch.padded(pad_id=0).values()))


def padded_tokens(ids: Tensor, type_ids: Tensor, mask: Tensor) -> Tokens:
    """From `[rows, length]` tensors, padded on the right."""
    places = paddle.zeros_like(ids) + paddle.arange(paddle.shape(ids)[1], dtype="int64")
    return Tokens(ids.reshape([-1]), type_ids.reshape([-1]), places.reshape([-1]), Padded(mask))


def embedding(rows: int, width: int, std: float) -> nn.Embedding:
    start = paddle.ParamAttr(initializer=nn.initializer.Normal(std=std))
    return nn.Embedding(rows, width, weight_attr=start)


class Linear(nn.Layer):
    linear: Any = staticmethod(dense.linear)  # Quantisation puts another in its place.

    def __init__(self, inputs: int, outputs: int, std: float, bias: bool = True) -> None:
        super().__init__()
        start = nn.initializer.Normal(std=std)
        self.weight = self.create_parameter([inputs, outputs], default_initializer=start)
        self.bias = self.create_parameter([outputs], is_bias=True) if bias else None

    def forward(self, x: Tensor, residual: Tensor | None = None, *factors: Tensor) -> Tensor:
        """An adapter's `factors` come here, since a sharded weight is whole only in this call."""
        addend = residual if self.bias is None else self.bias
        if factors:
            y = dense.adapted_linear(x, self.weight, *factors, addend)
        else:
            y = self.linear(x, self.weight, addend)
        return y if self.bias is None or residual is None else residual + y


class GroupedLinear(nn.Layer):
    """The same layer of several experts, stacked."""

    linear: Any = staticmethod(grouped_linear)

    def __init__(self, count: int, inputs: int, outputs: int, std: float) -> None:
        super().__init__()
        start = nn.initializer.Normal(std=std)
        self.weight = self.create_parameter([count, inputs, outputs], default_initializer=start)

    def forward(self, x: Tensor, groups: Groups) -> Tensor:
        return self.linear(x, self.weight, groups=groups)


def is_plain(layer: nn.Layer) -> bool:
    """Whether a linear layer multiplies by its `weight`, as it stands."""
    return "linear" not in vars(layer)


class Norm(nn.Layer):
    """LayerNorm, or with `rms`, RMSNorm."""

    def __init__(self, width: int, epsilon: float, *, rms: bool = False) -> None:
        super().__init__()
        self.epsilon = epsilon
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))
        self.bias = None if rms else self.create_parameter([width], is_bias=True)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return norms.rms_norm(x, self.weight, self.epsilon)
        return norms.layer_norm(x, self.weight, self.bias, self.epsilon)


class Dropout(nn.Layer):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        return activations.dropout(x, self.rate if self.training else 0.0)
