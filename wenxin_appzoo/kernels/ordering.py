"""A fixed order for the backward pass of parallel branches.

Paddle interleaves them by their depth, which may depend on a rank's data. The backward pass of a
split layer is an exchange between ranks, so all must take the same order.
"""

from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from wenxin_appzoo.kernels.native import requires_grad


def in_sequence(earlier: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both again. What made `earlier` goes backward only after all that uses `x`."""
    if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled() and requires_grad(earlier)):
        return earlier, x
    earlier, same = _Barrier.apply(earlier, x)
    if hasattr(x, "remake"):
        same.remake = x.remake
    return earlier, same


def passed_on(inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A layer's inputs, with a copy for the first if that will get a gradient.

    The copy is one more step of the backward pass, and so a place for hooks.
    """
    if not (paddle.is_grad_enabled() and inputs and requires_grad(inputs[0])):
        return None
    same = inputs[0].clone()
    if hasattr(inputs[0], "remake") and not inputs[0].inplace_version:
        same.remake = inputs[0].remake
    return same, *inputs[1:]


class _Barrier(PyLayer):
    @staticmethod
    def forward(context: Any, earlier: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        context.to_x = requires_grad(x)
        return earlier.clone(), x.clone()  # Paddle would count a view as a change in place.

    @staticmethod
    def backward(context: Any, to_earlier: Tensor, to_x: Tensor) -> tuple[Tensor, Tensor | None]:
        return to_earlier, to_x if context.to_x else None
