"""Quantized weights that a streamed model holds only while their block runs."""

from collections.abc import Callable
from typing import Any

from paddle import nn

from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight
from wenxin_appzoo.quantization.matmuls import FakeQuantLinear


class LazyMatrix:
    """Stands for the matrix that `lay_out` makes of the `codes`, when that is first used."""

    def __init__(
        self, codes: Callable[[], QuantizedWeight], lay_out: Callable[[QuantizedWeight], Any]
    ) -> None:
        self.codes, self._lay_out = codes, lay_out
        self.held: Any = None

    def __getattr__(self, name: str) -> Any:
        self.held = self.held or self._lay_out(self.codes())
        return getattr(self.held, name)


def drop_codes(layer: nn.Layer) -> None:
    """Of it and its sublayers, those that can be made again."""
    for matmul in (getattr(it, "matmul", None) for it in layer.sublayers(include_self=True)):
        if isinstance(matrix := getattr(matmul, "matrix", None), LazyMatrix):
            matrix.held = None
        elif isinstance(matmul, FakeQuantLinear) and not matmul.stored:
            matmul.forget()
