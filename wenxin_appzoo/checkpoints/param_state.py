"""A parameter is built without memory, and told where its values come from.

It can then be split or dropped, and is filled last, one tensor at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16, FLOATS, cast, is_floating
from wenxin_appzoo.checkpoints.pieces import Part
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels.quantized_weight import QuantizedWeight

Source = Callable[[], np.ndarray]


@dataclass
class ParamState:
    """All that a run knows of a parameter beyond its ParamSpec."""

    source: Source | None = None  # Of the whole tensor, as it is stored, until it is filled.
    dtypes: tuple[np.dtype, ...] = ()  # It is held as stored if that is among them, else the first.
    unrounded: Source | None = None  # Its source, if filling lost some of its bits.
    part: Part | None = None  # What this rank holds, if not all.
    group: Any = None  # The tensor-parallel ranks that hold the other parts.
    by_expert: bool = False  # Its part is some of a stack's experts, whole.
    elsewhere: bool = False  # Another pipeline stage holds it.
    is_copy: bool = False  # An earlier stage holds it too, and counts and saves it.
    is_master: bool = False  # Its layer multiplies by a quantized copy of it.
    trained_in: str | None = None  # The 16-bit type that it is held in, although it learns.
    fp32_master: bool = False  # It is then a rounded copy of what the optimizer has.
    stored_codes: Callable[[], QuantizedWeight] | None = None  # From a quantized export.

    def is_split(self, axis: int) -> bool:
        return self.part is not None and self.part.axis == axis % len(self.part.shape)

    def reduce(self, values: Tensor, op: Any) -> Tensor:
        """In place, over the ranks of `group`."""
        paddle.distributed.all_reduce(values, op, self.group)
        return values


def state_of(parameter: Tensor) -> ParamState:
    return vars(parameter).setdefault("wenxin_state", ParamState())


def set_source(parameter: Tensor, source: Source | None) -> None:
    state_of(parameter).source = source


def stored_source_of(parameter: Tensor) -> Source:
    state = state_of(parameter)
    return state.source or state.unrounded or partial(to_array, parameter)


def source_of(parameter: Tensor) -> Source:
    """Its values in fp32, whatever type it is held in."""
    read = stored_source_of(parameter)
    return lambda: _widened(read())


def fill(parameter: Tensor) -> None:
    state = state_of(parameter)
    if source := state.source:
        state.source, values = None, state.part.take(source()) if state.part else source()
        if not state.dtypes:
            tensor = paddle.to_tensor(_widened(values), parameter.dtype)
        else:
            dtype = values.dtype if values.dtype in state.dtypes else state.dtypes[0]
            state.unrounded = None if dtype in (values.dtype, np.float32) else source
            tensor = to_tensor(_rounded(values, dtype))
        # Unlike `set_value`, this works for a parameter that has no memory yet, and sets its type.
        tensor._share_buffer_to(parameter)


def fill_all(layer: nn.Layer) -> None:
    for tensor in layer.state_dict().values():
        fill(tensor)


def drop(parameter: Tensor) -> None:
    state_of(parameter).source, state_of(parameter).elsewhere = None, True
    parameter._clear_data()


def on_host(tensor: Tensor) -> np.ndarray:
    """Read-only, and with no copy where it is there already. 16 bits are widened to fp32."""
    if tensor.dtype in (paddle.bfloat16, paddle.float16):
        return _widened(to_array(tensor))
    return np.from_dlpack(tensor.detach()) if tensor.place.is_cpu_place() else tensor.numpy()


def to_array(tensor: Tensor) -> np.ndarray:
    """Paddle gives and takes bf16 as uint16."""
    return tensor.numpy().view(BFLOAT16) if tensor.dtype == paddle.bfloat16 else tensor.numpy()


def to_tensor(values: np.ndarray) -> Tensor:
    values = np.ascontiguousarray(values)
    return paddle.to_tensor(values.view(np.uint16) if values.dtype == BFLOAT16 else values)


def held(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state.items() if not state_of(tensor).elsewhere}


def _widened(values: np.ndarray) -> np.ndarray:
    return cast(values, FLOATS["float32"]) if is_floating(values) else values


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    try:
        return cast(values, dtype)
    except FloatingPointError:
        raise UserError(
            "This model has weights that are too large for fp16. Set trainer.precision, or "
            "inference.dtype, to fp32; or use a GPU that has bf16."
        ) from None
