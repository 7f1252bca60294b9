"""What Paddle's collective kernels for a plugin device need, and those for CUDA do not."""

import os

import numpy as np

from tests.gpu.simulator.standins import Input, Output, Scalar, kernel

KINDS = ("gpu", "npu") if "PADDLE_TRAINER_ID" in os.environ else ()


@kernel(["int32", "int64"], KINDS)
def one_hot(x: Input, depth: Scalar, out: Output):
    """The split cross-entropy passes it labels that are out of range."""
    out.allocate([*x.shape, int(depth)], "float32")
    yield
    out.write(x.read()[..., None] == np.arange(int(depth)))
