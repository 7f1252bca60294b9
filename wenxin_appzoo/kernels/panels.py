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
        self._count, self.is_bf16 = stack[0] if stack else 1, matrix.itemsize == 2
        # A panel's columns, as cpu/tiles.h reads them: in bf16, two vectors' values alternate.
        width, halves = native.library.panel_columns, 1 + self.is_bf16
        self._parts = width // halves // native.library.lanes, halves, native.library.lanes
        if rest := -self.outputs % width:
            matrix = np.concatenate(
                [matrix, np.zeros_like(matrix, shape=(*stack, self.inputs, rest))], -1
            )
        panels = np.moveaxis(matrix.reshape(*stack, self.inputs, -1, *self._parts), -5, -4)
        self._values = native.aligned(panels.swapaxes(-1, -2).shape, matrix.dtype)
        for half in range(halves):
            self._values[..., half] = panels[..., half, :]
        self.address = self._values.ctypes.data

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
        panel, pair, half, lane = np.unravel_index(indices, (len(self._values), *self._parts))
        return self._values[panel, :, pair, lane, half].astype(np.float32)
