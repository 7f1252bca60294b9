"""The type that an export's weights are written in."""

from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.formats.floats import FLOATS, cast
from wenxin_appzoo.checkpoints.param_state import Source, set_source, source_of, state_of
from wenxin_appzoo.checkpoints.weights import trainable_state
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.inference.formats import FORMATS
from wenxin_appzoo.kernels.precision import HALF_TYPES
from wenxin_appzoo.models.model import Model


def choose_dtype(model: Model, format: str, wanted: str, of_run: str) -> str:
    """`auto` follows the run's `model.dtype` where that can be done, and is otherwise fp32."""
    dtype = of_run if wanted == "auto" else wanted
    if dtype not in HALF_TYPES:
        return "fp32"
    if not FORMATS[format].holds_tensors:
        log.info(f"model.dtype is {dtype}, but the format {format} has a type of its own.")
        return "fp32"
    if dtype == "fp16" and (name := _too_large_for_fp16(_rounded_params(model, format))):
        if wanted != "auto":
            raise UserError(f"{name} has values that are too large for fp16. Use --dtype bf16.")
        log.warning(f"{name} has values that are too large for fp16, so the export is in fp32.")
        return "fp32"
    return dtype


def cast_sources(model: Model, format: str, dtype: str) -> None:
    """Each parameter's source will give it in the type that it is written in."""
    rounded = _rounded_params(model, format) if dtype in HALF_TYPES else {}
    for name, parameter in model.named_parameters():
        if state_of(parameter).source:
            read = source_of(parameter)
            is_half = name in rounded
            set_source(parameter, partial(_read_as, HALF_TYPES[dtype], read) if is_half else read)


def _rounded_params(model: Model, format: str) -> dict[str, Tensor]:
    state = trainable_state(model) if format == "peft" else dict(model.named_parameters())
    kept = {name for name, spec in model.config.params.items() if spec.stays_fp32}
    return {
        name: parameter
        for name, parameter in state.items()
        if name not in kept and paddle.is_floating_point(parameter)
    }


def _read_as(dtype: str, read: Source) -> np.ndarray:
    return cast(read(), FLOATS[dtype])


def _too_large_for_fp16(parameters: dict[str, Tensor]) -> str | None:
    for name, parameter in parameters.items():
        try:
            _read_as("float16", source_of(parameter))
        except FloatingPointError:
            return name
    return None
