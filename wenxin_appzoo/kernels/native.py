"""Which path an operation takes, and how a compiled kernel joins Paddle's autograd."""

import math
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any

import numpy as np
import paddle
from numpy.typing import DTypeLike
from paddle import Tensor
from paddle.autograd import PyLayer

from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import threads_in_use
from wenxin_appzoo.kernels.cpu import chosen_build
from wenxin_appzoo.kernels.fast_paths import forget_verdicts

# From the output's gradient to those of the kernel's leading arguments.
Backward = Callable[[Tensor], tuple[Tensor | None, ...]]
Kernel = Callable[..., tuple[Tensor, Backward]]

library: Any = chosen_build()
# Whether the kernels round the factors of a product to bf16. A backward pass does as its forward.
IN_BF16 = ContextVar("in_bf16", default=False)
_CPU = paddle.CPUPlace()
_CACHE_LINE = 64


def start_kernels() -> None:
    """Call this once the device is set."""
    forget_verdicts()
    if library:
        library.set_threads(threads_in_use())
    if paddle.get_device() == "cpu":
        _say_which(library, threads_in_use())


def runs_natively(x: Tensor) -> bool:
    """While a static graph is traced, tensors hold no values, and the references run."""
    return (
        library is not None
        and paddle.in_dynamic_mode()
        and x.place.is_cpu_place()
        and x.dtype == paddle.float32
    )


def is_eager_on_cpu(x: Tensor) -> bool:
    return paddle.in_dynamic_mode() and x.place.is_cpu_place()


def empty(*shape: int) -> Tensor:
    return paddle._C_ops.empty(shape, paddle.float32, _CPU)  # A fifth of `paddle.empty`'s time.


def aligned(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An empty array that begins on a cache line, as Paddle's tensors do."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


def require_shape(x: Tensor, *shape: int) -> None:
    """A kernel sees only addresses, and would read past the end of a smaller tensor."""
    if tuple(x.shape) != shape or x.dtype != paddle.float32:
        raise ValueError(f"Expected float32 of shape {list(shape)}, not {x.dtype} of {x.shape}.")


def addend_row(addend: Tensor | None, rows: int, width: int) -> int:
    """How far apart its rows are: 0 for a bias."""
    step = width if addend is not None and addend.ndim == 2 else 0
    if addend is not None:
        require_shape(addend, *((rows, width) if step else (width,)))
    return step


def draw_seed() -> int:
    """From Paddle's generator, so that `paddle.seed` and recompute govern our dropout too."""
    high, low = paddle.randint(0, 2**31 - 1, [2]).tolist()
    return high << 32 | low


def requires_grad(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.stop_gradient


def differentiable(kernel: Kernel) -> Callable[..., Tensor]:
    """`kernel` gives its output and a closure for the gradients, whose variables are kept."""

    @wraps(kernel)
    def run(*arguments: Any) -> Tensor:
        if paddle.is_grad_enabled() and any(map(requires_grad, arguments)):
            return _Node.apply(kernel, *arguments)
        return kernel(*arguments)[0]

    return run


def recomputable(operation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Its output costs less to make again than to keep, as its own gradient keeps the inputs."""

    @wraps(operation)
    def run(*arguments: Any) -> Tensor:
        output = operation(*arguments)
        if not output.stop_gradient:
            output.remake = paddle.no_grad()(partial(operation, *arguments))
        return output

    return run


def save_for_backward(x: Tensor) -> Callable[[], Tensor]:
    """Gives `x` back in the backward pass, without holding it if it is cheap and unchanged."""
    return x.remake if hasattr(x, "remake") and not x.inplace_version else lambda: x


class _Node(PyLayer):
    @staticmethod
    def forward(context: Any, kernel: Kernel, *arguments: Any) -> Tensor:
        output, context.gradients_from = kernel(*arguments)
        context.variables = copy_context()
        tensors = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        # Weakly, as what the closure does not name must be free to go.
        context.versions = [(weakref.ref(x), x.inplace_version) for x in tensors.values()]
        context.learning = {i: requires_grad(x) for i, x in tensors.items()}
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for reference, version in context.versions:
            if (x := reference()) is not None and x.inplace_version != version:
                raise RuntimeError("An input was modified by an inplace operation after its use.")
        gradients = context.variables.run(context.gradients_from, gradient)
        del context.gradients_from  # Paddle would hold the activations until the whole graph goes.
        return tuple(gradients[i] if wanted else None for i, wanted in context.learning.items())


@cache
def _say_which(build: Any, threads: int) -> None:
    if build:
        log.info(
            f"CPU kernels: compiled, {build.__name__.rpartition('.')[2]}, {threads} thread(s). "
            "Attention: compiled."
        )
    else:
        log.info(
            "CPU kernels: Paddle's own, which are slower. The compiled ones are built when the "
            "package is installed with a C++17 compiler and Python's headers at hand. "
            "Attention: plain operations, in fp32."
        )
