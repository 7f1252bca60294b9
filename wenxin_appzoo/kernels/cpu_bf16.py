"""Whether this CPU multiplies in bf16. Only products do: tensors stay fp32 in memory."""

import os
from functools import cache
from typing import Any

import numpy as np
import paddle

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels import dense, native
from wenxin_appzoo.kernels.precision import in_bf16

_SWITCH = "WENXIN_CPU_BF16"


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
    if not _is_right(native.library):
        return "a product in bf16 came out wrong on this processor. Please report this"
    return None


@cache
@paddle.no_grad()
def _is_right(build: Any) -> bool:
    """Rounding moves each term by a thousandth, so a product in fp32 fails this too."""
    rng = np.random.default_rng(0)
    a, b = (paddle.to_tensor(rng.normal(size=size), "float32") for size in [(39, 75), (75, 83)])
    left, right = (it.astype("bfloat16").astype("float32").numpy() for it in (a, b))
    with in_bf16(True):
        return np.allclose(dense.matmul(a, b).numpy(), left @ right, rtol=0, atol=2e-4)
