"""Tensors as runs of values, whatever their shape."""

import math
from collections.abc import Iterator

import paddle
from paddle import Tensor

CHUNK = 1 << 24  # Values that are widened to fp32 at once.


def flat(x: Tensor, start: int = 0, stop: int | None = None) -> Tensor:
    """The same memory on every kind of device, outside autograd. The range must not be empty."""
    view, size = paddle.Tensor(), math.prod(x.shape)
    x.contiguous()._share_buffer_to(view)
    view.get_tensor()._set_dims([size])
    stop = size if stop is None else min(stop, size)
    return view if stop - start == size else view._slice(start, stop)


def chunks(x: Tensor) -> Iterator[Tensor]:
    return (flat(x, start, start + CHUNK) for start in range(0, math.prod(x.shape), CHUNK))
