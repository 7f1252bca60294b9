"""Which type a model computes in, and which types its weights are held in."""

from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor, nn

from wenxin_appzoo.checkpoints.formats.floats import FLOATS
from wenxin_appzoo.checkpoints.param_state import Source, set_source, state_of, stored_source_of
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.kernels import cpu_bf16, native
from wenxin_appzoo.kernels.precision import HALF_TYPES
from wenxin_appzoo.models.model import Model


def training_precision(
    wanted: str, device: str, earlier: str | None = None, user_code: bool = False
) -> str:
    """`auto` goes on in the `earlier` precision of a saved run, as far as this device has it."""
    if device == "cpu":
        return _on_cpu(wanted, earlier)
    if wanted == "auto":
        if earlier == "fp32" and device == "gpu":
            log.info("This run was saved in fp32, and stays so. trainer.precision=bf16 is faster.")
        elif user_code and not earlier and device == "gpu":
            log.info(
                "With a Model or Trainer of your own, `auto` is fp32. trainer.precision=bf16 is "
                "faster, and model.dtype=bf16 smaller. Cast bf16 tensors before `numpy()`."
            )
        return _nearest(
            earlier or ("bf16" if device == "gpu" and not user_code else "fp32"), device
        )
    if _nearest(wanted, device) != wanted:
        raise UserError("This GPU has no bf16. Set trainer.precision to fp16.")
    return wanted


def _on_cpu(wanted: str, earlier: str | None) -> str:
    if wanted == "fp16":
        log.info("A CPU computes in fp32: fp16 and loss scaling do not apply here.")
    if wanted == "bf16" and earlier == "fp32":  # Perhaps under this very config, on another CPU.
        log.info("This run was saved in fp32, and stays so on a CPU.")
        return "fp32"
    if wanted == "bf16" or (wanted, earlier) == ("auto", "bf16"):
        return _nearest("bf16", "cpu")
    if wanted != "fp32" and not earlier:
        suggest_bf16("fp32", "trainer.precision")
    return "fp32"


def suggest_bf16(precision: str, key: str) -> None:
    """For a CPU."""
    if precision == "fp32" and not cpu_bf16.obstacle():
        log.info(f"This CPU can multiply in bf16, which is faster. Set {key} to bf16.")


def inference_precision(model: Model, device: str, typical: Source | None = None) -> str:
    """That of its weights: under `auto` on a GPU, the type of its first matrix, or of `typical`."""
    if (wanted := model.weights_dtype) != "auto":
        return _nearest(wanted, device)
    matrix = next((it for it in _may_be_half(model).values() if it.ndim > 1), None)
    if device != "gpu" or matrix is None:
        return "fp32"
    values = (typical or stored_source_of(matrix))()
    if not typical:
        set_source(matrix, lambda: values)
    for precision, name in HALF_TYPES.items():
        if values.dtype == FLOATS[name]:
            return _nearest(precision, device)
    log.info("These weights are fp32. inference.dtype=bf16 takes half the memory, and is faster.")
    return "fp32"


def choose_weight_types(model: Model, device: str, to_run: bool) -> None:
    """Before they are filled. A weight is held in 16 bits only where it is multiplied so."""
    wanted, bf16 = model.weights_dtype, FLOATS["bfloat16"]
    frozen = [it for it in _may_be_half(model).values() if to_run or it.stop_gradient]
    dtypes: tuple[np.dtype, ...] = ()
    if device != "cpu" and "fp32" not in (wanted, model.compute_precision):
        dtypes = (FLOATS[HALF_TYPES[model.compute_precision]],)
    elif device == "cpu" and native.library:  # Its kernels widen a bf16 matrix as they read it.
        frozen = [it for it in frozen if it.ndim > 1]
        if wanted == "bf16":
            dtypes = (bf16,)
        elif wanted == "auto" and is_built_in(model):
            dtypes = FLOATS["float32"], bf16
    if frozen and wanted in HALF_TYPES and FLOATS[HALF_TYPES[wanted]] not in dtypes:
        held = model.compute_precision
        log.info(f"Weights are held in {held}, as nothing multiplies {wanted} here.")
    for parameter in frozen:
        state_of(parameter).dtypes = dtypes


def choose_trained_types(model: Model, device: str, is_sharded: bool, has_callbacks: bool) -> None:
    """Before they are filled. Under ZeRO, matrices are held and sent as they are multiplied."""
    precision, specs = model.compute_precision, model.config.params
    matrices = {
        name: it for name, it in _may_be_half(model).items() if it.ndim > 1 and not it.stop_gradient
    }
    obstacles = {
        "a CPU trains fp32 weights": device == "cpu",
        "trainer.precision is fp32": precision == "fp32",
        "a class of your own gets fp32 weights": not is_built_in(model),
        "model.dtype is, or here means, fp32": model.weights_dtype == "fp32",
        "none of the network's matrices is trained": not matrices,
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    if is_own_master := model.options.optimization.master_dtype == "bf16":
        if why := obstacle or (precision == "fp16" and "trainer.precision is fp16"):
            log.info(f"model.optimization.master_dtype has no effect: {why}.")
        is_own_master = not why
    if is_sharded and has_callbacks and not (obstacle or is_own_master):
        log.info("Weights are held and sent in fp32, since trainer.callbacks may change them.")
        return
    for name, matrix in () if obstacle else matrices.items():
        makes_codes = model.ranges and specs[name].quantizable  # From all the master's bits.
        if is_own_master or (is_sharded and not makes_codes):
            state = state_of(matrix)
            state.trained_in, state.fp32_master = HALF_TYPES[precision], not is_own_master


def _nearest(precision: str, device: str) -> str:
    if device == "cpu":
        if precision != "bf16":
            return "fp32"
        if reason := cpu_bf16.obstacle() or cpu_bf16.fault(native.library):
            log.info(f"This CPU computes in fp32, and not in bf16: {reason}.")
        return "fp32" if reason else "bf16"
    lacks_bf16 = device == "gpu" and not paddle.amp.is_bfloat16_supported()
    return "fp16" if precision == "bf16" and lacks_bf16 else precision


def _may_be_half(model: Model) -> Mapping[str, Tensor]:
    specs, named = model.config.params, model.network.named_parameters("network")
    return {name: it for name, it in named if name in specs and specs[name].half}


def is_built_in(model: nn.Layer) -> bool:
    """A user's layer may pass a weight to Paddle's own CPU operations, which have no bf16."""
    modules = (type(layer).__module__ for layer in model.sublayers(include_self=True))
    return all(name.startswith(("wenxin_appzoo.", "paddle.")) for name in modules)
