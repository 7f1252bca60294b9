"""Weights that are packed for the compiled matmul, in the order in which it reads them."""

import numpy as np
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.grouped import Groups


class Panels:
    """A matrix of `[inputs, outputs]`, or a stack of them, in fp32 or bf16. It has no gradient.

    A row's product is the same to the last bit, whatever other rows come with it.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        *stack, self.inputs, self.outputs = matrix.shape
        self._columns = columns = native.library.panel_columns
        self._count, self.is_bf16 = stack[0] if stack else 1, matrix.itemsize == 2
        whole, rest = divmod(self.outputs, columns)
        self._values = native.aligned(
            (*stack, whole + bool(rest), self.inputs, columns), matrix.dtype
        )
        self.address = self._values.ctypes.data
        split = matrix[..., : whole * columns].reshape(*stack, self.inputs, whole, columns)
        self._values[..., :whole, :, :] = split.swapaxes(-2, -3)
        if rest:
            self._values[..., whole, :, :rest] = matrix[..., -rest:]

    def product(self, x: Tensor, addend: Tensor | None = None, groups: Groups = None) -> Tensor:
        """A stack takes `groups`."""
        rows = x.shape[0]
        if groups is None and self._count > 1:
            raise ValueError(f"A stack of {self._count} matrices needs its groups.")
        native.require_shape(x, rows, self.inputs)
        y, sizes = native.empty(rows, self.outputs), groups and groups.counts(self._count, rows)
        native.library.panel_matmul(
            *(x, self.address, addend, y, sizes, self._count, rows, self.outputs, self.inputs),
            *(native.addend_row(addend, rows, self.outputs), self.is_bf16),
        )
        return y

    def of_outputs(self, indices: np.ndarray) -> np.ndarray:
        """Their weights, as `[len(indices), inputs]` in fp32."""
        if not ((indices >= 0) & (indices < self.outputs)).all():
            raise ValueError(f"An index is not below {self.outputs}.")
        panels, columns = np.divmod(indices, self._columns)
        return self._values[panels, :, columns].astype(np.float32)
