"""Mixed precision: the type that operations compute in, and 16-bit working copies of weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from wenxin_appzoo.kernels.native import IN_BF16, Backward, differentiable

HALF_TYPES = {"bf16": "bfloat16", "fp16": "float16"}

_copies: dict[tuple[Any, ...], Tensor] | None = None


def autocast(precision: str) -> AbstractContextManager[Any]:
    """LayerNorm takes 16-bit inputs with its fp32 weights, and sums in fp32."""
    if paddle.get_device() == "cpu":  # Where Paddle's own does nothing.
        return in_bf16(precision == "bf16")
    if precision == "fp32":
        return paddle.amp.auto_cast(False)
    return paddle.amp.auto_cast(True, {"layer_norm"}, level="O1", dtype=HALF_TYPES[precision])


@contextmanager
def in_bf16(is_on: bool) -> Iterator[None]:
    """Whether the compiled kernels round the factors of their products."""
    token = IN_BF16.set(is_on)
    try:
        yield
    finally:
        IN_BF16.reset(token)


def autocast_type() -> Any:
    """fp32 outside `autocast`, and on a CPU."""
    is_on = paddle.is_autocast_enabled()
    return getattr(paddle, paddle.amp.get_autocast_dtype()) if is_on else paddle.float32


def lowered(x: Tensor) -> Tensor:
    """In the autocast type. For an fp32 master weight, that is its working copy."""
    if not paddle.is_autocast_enabled() or x.dtype == (dtype := autocast_type()):
        return x
    if _copies is None or not isinstance(x, EagerParamBase):
        return x.astype(dtype)
    return working_copy([x], lambda: x.astype(dtype), lambda dy: (dy.astype(x.dtype),))


def widened(outputs: Any) -> Any:
    """Under autocast, each 16-bit tensor in fp32. NumPy would take the bits of bf16 for integers.

    A user's outputs may be of any class, so a container is copied and not built anew.
    """
    if not paddle.is_autocast_enabled():
        return outputs
    if isinstance(outputs, Tensor):
        is_half = outputs.dtype in (paddle.bfloat16, paddle.float16)
        return outputs.astype("float32") if is_half else outputs
    if type(outputs) is tuple or (isinstance(outputs, tuple) and hasattr(outputs, "_make")):
        return getattr(outputs, "_make", tuple)(map(widened, outputs))
    if isinstance(outputs, dict | list):
        outputs = copy(outputs)
        for key in list(outputs) if isinstance(outputs, dict) else range(len(outputs)):
            outputs[key] = widened(outputs[key])
    return outputs


@contextmanager
def working_copies() -> Iterator[None]:
    """Within it no weight may change, and each `working_copy` is made only once."""
    global _copies
    _copies = {}
    try:
        yield
    finally:
        _copies = None


def working_copy(weights: Sequence[Tensor], make: Callable[[], Tensor], back: Backward) -> Tensor:
    """What `make` derives from `weights`. `back` turns its gradient into theirs."""
    return _working_copy(make, back, *weights)


@differentiable
def _working_copy(
    make: Callable[[], Tensor], back: Backward, *weights: Tensor
) -> tuple[Tensor, Backward]:
    copies, key = {} if _copies is None else _copies, (autocast_type(), *map(id, weights))
    if key not in copies:
        copies[key] = make()
    return copies[key].detach(), lambda dy: (None, None, *back(dy))
