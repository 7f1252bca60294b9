"""The optimizer's passes over the gradients. Their reference is Paddle's AdamW."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.flat import chunks
from wenxin_appzoo.kernels.native import runs_natively

_DROPPED = 1 << 16  # The values of the bits that bf16 lacks.
_GOLDEN = 25033  # Its multiples spread most evenly over them.


def squared_norm(tensors: Sequence[Tensor]) -> float:
    """In one pass and with no copy of an fp32 tensor, unlike `paddle.linalg.norm`."""
    parts = (it for x in tensors for it in ([x] if x.dtype == paddle.float32 else chunks(x)))
    sums = [_squared_norm(it.astype("float32")) for it in parts]
    return paddle.add_n(sums).item() if sums else 0.0


class AdamW:
    """It changes tensors in place, and does not ask whose they are, so they may be slices."""

    def __init__(self, beta1: float, beta2: float, epsilon: float) -> None:
        self._settings = float(beta1), float(beta2), float(epsilon)
        self.powers = np.array([beta1, beta2], np.float32)  # Of the betas, for the next step.

    @contextmanager
    def step(self, gradients: Sequence[Tensor], scale: float) -> Iterator[None]:
        """Within it, `update` by each. Multiplying by `scale` is how they are clipped."""
        self._scale, self._constants = scale, dict[float, Tensor]()
        fused = [it for it in gradients if it.dtype == paddle.float32 and not runs_natively(it)]
        if fused and scale != 1:  # Paddle's step takes no scale.
            paddle._C_ops.check_finite_and_unscale_(fused, self._constant(1 / scale))
        del gradients, fused  # Each may go as soon as it is applied.
        yield
        self.powers = (self.powers * np.array(self._settings[:2])).astype(np.float32)

    def update(
        self,
        gradient: Tensor,
        state: Sequence[Tensor],
        rate: float,
        decay: float,
        seed: Sequence[int] = (),
    ) -> None:
        """`state` is the weights and the two moments. `seed` governs their rounding to bf16."""
        if all(it.dtype == paddle.float32 for it in (gradient, *state)):
            return self._update(gradient, state, rate, decay)
        random = np.random.default_rng(seed)
        for part, *stored in zip(*map(chunks, (gradient, *state)), strict=True):
            wide = [it.astype("float32") for it in stored]
            if part.dtype != paddle.float32:
                part = part.astype("float32")
                part = part if runs_natively(part) else part.scale_(self._scale)
            self._update(part, wide, rate, decay)
            noise = paddle.arange(part.shape[0], dtype="int32") % _DROPPED * _GOLDEN
            for values, target in zip(wide, stored, strict=True):
                if target.dtype == paddle.bfloat16:
                    values = _randomly_cut(values, noise + int(random.integers(_DROPPED)))
                if target.dtype != paddle.float32:
                    paddle.assign(values.astype(target.dtype), target)
        return None

    def _update(self, gradient: Tensor, state: Sequence[Tensor], rate: float, decay: float) -> None:
        weights, *moments = state
        if runs_natively(weights):
            powers = self.powers.copy()  # The kernel advances them.
            places = powers.ctypes.data, powers[1:].ctypes.data
            settings = int(weights.size), self._scale, rate, decay, *self._settings
            native.library.adamw(weights, gradient, *moments, *places, *settings)
            return
        paddle._C_ops.adamw_(
            *(weights, gradient, self._constant(rate), *moments, None),
            *(*map(self._constant, self.powers.tolist()), None, None, *self._settings),
            *(1.0, float(decay), bool(decay), False, 1000, False),
            *(True, False),  # The powers are shared, and so left as they are.
        )

    def _constant(self, value: float) -> Tensor:
        if value not in self._constants:
            self._constants[value] = paddle.full([1], value, "float32")
        return self._constants[value]


def _randomly_cut(x: Tensor, noise: Tensor) -> Tensor:
    """Stochastic rounding to the bits of bf16, which is right on average.

    Rounding to the nearest would undo each change below 0.2% of a value: a small step of a weight,
    or the second moment's decay. The noise comes from no device's generator, so replicas agree.
    """
    bits = x.view("int32") + paddle.bitwise_and(noise, paddle.full([1], _DROPPED - 1, "int32"))
    return paddle.bitwise_and(bits, paddle.full([1], -_DROPPED, "int32")).view("float32")


def _squared_norm(x: Tensor) -> Tensor:
    if not runs_natively(x):
        return paddle._C_ops.squared_l2_norm(x)
    result = native.empty(1)
    native.library.squared_norm(x, result, int(x.size))
    return result
