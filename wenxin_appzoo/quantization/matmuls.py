"""What a quantized layer calls in place of its float matmul."""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import ParamState
from wenxin_appzoo.kernels import dense, rounding
from wenxin_appzoo.kernels.grouped import Groups, grouped_outer
from wenxin_appzoo.kernels.native import Backward, differentiable, requires_grad, save_for_backward
from wenxin_appzoo.kernels.precision import lowered
from wenxin_appzoo.kernels.quantized_matmul import Matrix, QuantizedMatrix, frozen_linear
from wenxin_appzoo.kernels.quantized_weight import LARGEST, Kind
from wenxin_appzoo.networks.params import INPUTS
from wenxin_appzoo.quantization.ranges import RangeObserver

_LEAST_SCALE = 1e-12


@dataclass(frozen=True)
class WeightOnlyLinear:
    """Only the weights are rounded, and they do not learn."""

    matrix: Matrix
    block = 1

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        return frozen_linear(x, addend, self.matrix, groups)


class FakeQuantLinear:
    """Both factors are mixed and rounded. Gradients pass straight through to the float weight,
    from which the codes are made again after each update.
    """

    def __init__(
        self, name: str, kind: Kind, block: int, ranges: RangeObserver, state: ParamState
    ) -> None:
        self.name, self.kind, self.block, self._ranges, self._state = (
            name,
            kind,
            block,
            ranges,
            state,
        )
        self.matrix: QuantizedMatrix
        self.stored = False  # The codes came from a file, and there is no float weight.
        self._version: int | None = None

    def __call__(self, x: Tensor, weight: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        self.refresh(weight)
        addend = None if addend is None else lowered(addend)
        return _straight_through(lowered(x), weight, addend, self, groups)

    @property
    def is_dynamic_int8(self) -> bool:
        """Whether its codes are final, and each token is rounded as it is, by its own scale."""
        ranges = self._ranges
        has_range = ranges.live or ranges.watching or self.name in ranges.values
        return self.stored and self.kind == "int8" and self.block == 1 and not has_range

    @paddle.no_grad()
    def refresh(self, weight: Tensor) -> None:
        if self.stored or self._version == self._ranges.version:
            return
        on_device = weight.cuda() if weight.place.is_cuda_pinned_place() else weight
        with paddle.amp.auto_cast(False):
            if weight.ndim == 2:
                packed, scales = self._encode(on_device)
            else:
                parts = (self._encode(on_device[index]) for index in range(weight.shape[0]))
                packed, scales = (paddle.stack(list(own)) for own in zip(*parts, strict=True))
        self.matrix = QuantizedMatrix(self.kind, packed, scales, weight.shape[-2])
        self._version = self._ranges.version

    def forget(self) -> None:
        """Free the codes, until they are next needed."""
        vars(self).pop("matrix", None)
        self._version = None

    def forward(self, x: Tensor, addend: Tensor | None, groups: Groups) -> Tensor:
        ranges, limit = self._ranges, self._ranges.values.get(self.name)
        if ranges.live or ranges.watching or (limit is None and self.kind == "e4m3"):
            x, largest = rounding.hadamard(x, self.block)
            ranges.note(self.name, own := self._over_ranks(largest))
            if ranges.live or limit is None:
                limit = own.item() if own.place.is_cpu_place() else own
        else:
            x = rounding.mixed(x, self.block)
        scale = None if limit is None else limit / LARGEST[self.kind] + _LEAST_SCALE
        return rounding.rounded_linear(x, scale, self.matrix, addend, groups)

    def _over_ranks(self, largest: Tensor, of_all_outputs: bool = False) -> Tensor:
        if self._state.is_split(INPUTS) or (of_all_outputs and self._state.group):
            return self._state.reduce(largest, paddle.distributed.ReduceOp.MAX)
        return largest

    def _encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        rows, largest = rounding.hadamard(dense.transposed(weight.astype("float32")), self.block)
        if self.kind == "int8":
            largest = rows.abs().max(axis=1, keepdim=True)
        scales = self._over_ranks(largest, self.kind == "e4m3") / LARGEST[self.kind] + _LEAST_SCALE
        packed = rounding.padded(rounding.encoded(rows, scales, self.kind))
        # Both factors are mixed, which multiplies their product by the block's size.
        return packed, (scales / self.block).expand([rows.shape[0], 1]).contiguous()


@differentiable
def _straight_through(
    x: Tensor, weight: Tensor, addend: Tensor | None, matmul: FakeQuantLinear, groups: Groups
) -> tuple[Tensor, Backward]:
    to_x, inputs = requires_grad(x), save_for_backward(x) if requires_grad(weight) else None
    to_bias = addend is not None and requires_grad(addend) and addend.ndim == 1
    matrix = matmul.matrix

    def to_weight(x: Tensor, dy: Tensor) -> Tensor:
        if groups is None:
            return dense.matmul(x, dy, transpose_a=True).astype(weight.dtype)
        return grouped_outer(x, dy, groups, weight.shape[0]).astype(weight.dtype)

    def backward(dy: Tensor) -> tuple[Tensor | None, ...]:
        return (
            rounding.mixed(matrix.backward(dy, groups), matmul.block) if to_x else None,
            to_weight(inputs(), dy) if inputs else None,
            dy.sum(axis=0) if to_bias else dy,
        )

    return matmul.forward(x, addend, groups), backward
