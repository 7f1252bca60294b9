"""Weights that are packed for the compiled matmul, in the order in which it reads them."""

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.grouped import Groups

_WORDS, _FLOATS, _BF16 = -3, -2, -1  # A `Storage` of cpu/panels.h.


class Panels:
    """A matrix of `[inputs, outputs]`, or a stack of them, in fp32 or bf16. It has no gradient.

    A row's product is the same to the last bit, whatever other rows come with it. A matrix of bf16
    may multiply `in_bf16`. `lora` is two matrices of fp32, whose product is added to a single one.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        in_bf16: bool = False,
        lora: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        *stack, self.inputs, self.outputs = matrix.shape
        self._count, self.is_bf16 = stack[0] if stack else 1, matrix.itemsize == 2
        storage = _FLOATS if not self.is_bf16 else _WORDS if in_bf16 else _BF16
        # As cpu/tiles.h reads them: a word of bf16 holds two terms, or a value of two vectors.
        terms, halves = 1 + (storage == _WORDS), 1 + (storage == _BF16)
        width, lanes = native.library.panel_columns, native.library.lanes
        depth = native.library.terms_at_once if storage == _WORDS else 1
        if any(missing := (-self.inputs % depth, -self.outputs % width)):
            matrix = np.pad(matrix, [*((0, 0) for _ in stack), *((0, it) for it in missing)])
        self._parts = width // halves // lanes, halves, lanes
        panels = matrix.reshape(self._count, -1, terms, matrix.shape[-1] // width, *self._parts)
        panels = panels.transpose(0, 3, 1, 4, 6, 2, 5)
        self._values = native.aligned(panels.shape, matrix.dtype)
        for term, half in np.ndindex(terms, halves):  # NumPy is slow along a short last axis.
            self._values[..., term, half] = panels[..., term, half]
        self._lora = list(map(Panels, lora or ()))
        factors = [*(it.fields[0] for it in self._lora), len(lora[1])] if lora else [0, 0, 0]
        # A `Panels` of cpu/panels.h.
        self.fields: list[int] = [self._values.ctypes.data, storage, self.outputs, self.inputs]
        self.fields += factors
        self._table = paddle.to_tensor(self.fields, "int64")

    def product(self, x: Tensor, addend: Tensor | None = None, groups: Groups = None) -> Tensor:
        """A stack takes `groups`."""
        rows = x.shape[0]
        if groups is None and self._count > 1:
            raise ValueError(f"A stack of {self._count} matrices needs its groups.")
        native.require_shape(x, rows, self.inputs)
        y, sizes = native.empty(rows, self.outputs), groups and groups.counts(self._count, rows)
        addend_row = native.addend_row(addend, rows, self.outputs)
        native.library.panel_matmul(x, self._table, addend, y, sizes, self._count, rows, addend_row)
        return y

    def of_outputs(self, indices: np.ndarray) -> np.ndarray:
        """Their weights, as `[len(indices), inputs]` in fp32."""
        if not ((indices >= 0) & (indices < self.outputs)).all():
            raise ValueError(f"An index is not below {self.outputs}.")
        panel, pair, half, lane = np.unravel_index(indices, (self._values.shape[1], *self._parts))
        chosen = self._values[0, panel, :, pair, lane, :, half].reshape(len(indices), -1)
        return chosen[:, : self.inputs].astype(np.float32)
