"""Whether this CPU multiplies in bf16. Only products do: tensors stay fp32 in memory."""

import os
from functools import cache
from typing import Any

import numpy as np
import paddle
from ml_dtypes import bfloat16

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels import dense, native
from wenxin_appzoo.kernels.causal import SharedPrefix
from wenxin_appzoo.kernels.heads import Heads
from wenxin_appzoo.kernels.panels import Panels
from wenxin_appzoo.kernels.precision import in_bf16

_SWITCH, _HEADS = "WENXIN_CPU_BF16", Heads(1, 1, 25)


def obstacle() -> str | None:
    """Why not. The switch at 1 emulates missing instructions, which is slow; at 0 it uses none."""
    if (switch := os.environ.get(_SWITCH, "")) not in ("", "0", "1"):
        raise UserError(f"{_SWITCH} is '{switch}'. Set it to 0 or 1, or unset it.")
    if switch == "0":
        return f"{_SWITCH} is 0"
    if not native.library:
        return "no compiled kernels are in use"
    if not (switch or native.library.has_bf16):
        return "this processor, or this build of the kernels, has no bf16 instructions"
    return None


@cache
@paddle.no_grad()
def fault(build: Any) -> str | None:
    """Runs the instructions. Rounding moves each term by a thousandth, so fp32 fails this too."""
    rng, layout = np.random.default_rng(0), SharedPrefix(np.array([[39]]))
    a, b = (rng.normal(size=size).astype(np.float32) for size in [(39, 75), (75, 83)])
    expected = a.astype(bfloat16).astype(float) @ b.astype(bfloat16).astype(float)
    x, weight = paddle.to_tensor(a), paddle.to_tensor(b)
    with in_bf16(True):
        products = dense.matmul(x, weight), Panels(b.astype(bfloat16), in_bf16=True).product(x)
        mixed = layout.attend(x, _HEADS, 0.0, 0)
    pairs = [(it, expected, 2e-4) for it in products]
    pairs.append((mixed, layout.attend_reference(x, _HEADS).numpy(), 0.05))
    if all(np.allclose(ours.numpy(), right, rtol=0, atol=most) for ours, right, most in pairs):
        return None
    return "a product in bf16 came out wrong on this processor. Please report this"
