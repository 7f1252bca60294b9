"""The gradient of a weight that is trained in 16 bits is still summed in fp32.

Autograd gives a gradient the type of its weight. So such a weight may have a `main_grad`, as in
Fleet, to which each gradient is added as it arrives.
"""

import weakref
from dataclasses import dataclass
from functools import partial

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.kernels.native import Backward, differentiable, requires_grad


def keep_main_grad(weight: Tensor) -> None:
    weight.main_grad = None
    # Weakly, since Python's collector cannot see through the hook.
    weight._register_backward_hook(partial(_move_to_main_grad, weakref.ref(weight)))


@dataclass(frozen=True)
class Summed:
    """A weight for which a kernel sums the gradient in fp32. It reaches `main_grad` unrounded."""

    weight: Tensor

    @property
    def argument(self) -> Tensor:
        """What autograd is shown in its place."""
        if not (hasattr(self.weight, "main_grad") and paddle.is_grad_enabled()):
            return self.weight
        stand_in = paddle.zeros([1])
        stand_in.stop_gradient = self.weight.stop_gradient
        return stand_in

    def gradient(self, total: Tensor) -> Tensor:
        """That of `argument`."""
        if not hasattr(self.weight, "main_grad"):
            return total.astype(self.weight.dtype)
        _add(self.weight, total)
        return paddle.zeros([1])


def embedding(ids: Tensor, table: Tensor) -> Tensor:
    """Paddle's own would add up a frequent token's rows in the type of the table."""
    if table.dtype == paddle.float32 or not (paddle.is_grad_enabled() and requires_grad(table)):
        return F.embedding(ids, table)
    return _embedding(Summed(table).argument, Summed(table), ids)


@differentiable
def _embedding(_: Tensor, table: Summed, ids: Tensor) -> tuple[Tensor, Backward]:
    def backward(dy: Tensor) -> tuple[Tensor]:
        total = paddle.zeros(table.weight.shape, "float32")
        rows = dy.astype("float32").reshape([-1, total.shape[1]])
        return (table.gradient(paddle.index_add_(total, ids.reshape([-1]), 0, rows)),)

    return F.embedding(ids, table.weight).astype("float32"), backward


@paddle.no_grad()
def _move_to_main_grad(reference: "weakref.ref[Tensor]") -> None:
    if (weight := reference()) is not None and weight.grad is not None:
        _add(weight, weight.grad.astype("float32"))
        weight.clear_gradient(False)


def _add(weight: Tensor, gradient: Tensor) -> None:
    weight.main_grad = gradient if weight.main_grad is None else weight.main_grad.add_(gradient)
