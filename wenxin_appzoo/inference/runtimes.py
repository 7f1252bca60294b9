"""Turning a batch into outputs: in the network itself, Paddle Inference or onnxruntime."""

import importlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.inference

from wenxin_appzoo.checkpoints.param_state import state_of
from wenxin_appzoo.checkpoints.saved import GRAPH_PREFIX, SavedModel
from wenxin_appzoo.common.errors import NotFinite, UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.common.runtime import paddle_flag
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference import onednn
from wenxin_appzoo.inference.compiling import compile_blocks
from wenxin_appzoo.inference.generation.decoding import EagerDecoder, GraphDecoder
from wenxin_appzoo.inference.generation.prepacking import keeps_adapter, prepack_weights
from wenxin_appzoo.inference.options import missing_for_onnx
from wenxin_appzoo.inference.probes import TOLERANCES, Runtime, require_intact
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.precision import widened
from wenxin_appzoo.models.loading import load_trained
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.precision import is_built_in, suggest_bf16
from wenxin_appzoo.parallel.ranks import ONE_PROCESS, Ranks
from wenxin_appzoo.quantization.options import Method, Quantization

ONNX_FILE = "model.onnx"


def open_runtime(
    saved: SavedModel,
    assets: Assets,
    threads: int,
    choice: str = "graph",
    dtype: str = "auto",
    ranks: Ranks = ONE_PROCESS,
) -> Runtime:
    """`choice` is `inference.runtime`. An export must reproduce its recorded outputs."""
    runtime, tolerance = start_runtime(saved, assets, threads, choice, dtype, ranks)
    require_intact(saved, runtime, tolerance)
    return runtime


def start_runtime(
    saved: SavedModel,
    assets: Assets,
    threads: int,
    choice: str = "graph",
    dtype: str = "auto",
    ranks: Ranks = ONE_PROCESS,
) -> tuple[Runtime, float]:
    """With the error that it may add."""
    if saved.described.format == "paddle" and runs_graph(saved, choice):
        log.info("Running the static graph in Paddle Inference. Attention: plain, in fp32.")
        # These name a damaged file, on which Paddle Inference would crash.
        saved.tensors()
        graph = read_json(saved.folder / f"{GRAPH_PREFIX}.json")
        if paddle.get_device() == "cpu":
            return _cpu_graph_runtime(graph, saved, assets, threads), TOLERANCES["fp32"]
        runtime = graph_runtime(saved.folder / GRAPH_PREFIX, saved, assets, threads)
        # On an accelerator, its passes may put approximations in place of our operations.
        return runtime, TOLERANCES["tf32"]
    if saved.described.format == "onnx":
        log.info("Running the static graph in onnxruntime. Attention: plain, in fp32.")
        runtime = _onnx_runtime(saved.folder / ONNX_FILE, assets.tokenizer.pad_id, threads)
        return runtime, TOLERANCES["fp32"]
    model = load_trained(saved, assets, ranks, dtype=dtype, merged=not keeps_adapter(saved, dtype))
    log.info(f"Running on {paddle.get_device()} in {model.compute_precision}.")
    if paddle.get_device() == "cpu" and dtype != "fp32" and not saved.generates:
        suggest_bf16(model.compute_precision, "inference.dtype")
    tolerance = tolerance_of(model)
    return model_runtime(model, ranks), tolerance


def runs_graph(saved: SavedModel, choice: str) -> bool:
    """Only a `paddle` export can run in two ways."""
    if saved.described.format != "paddle":
        return saved.described.format == "onnx"
    return not (choice == "eager" or (choice == "auto" and _prefers_eager(saved)))


def quantized_runtime(
    saved: SavedModel, assets: Assets, method: Method, dtype: str, ranks: Ranks
) -> Runtime:
    """An export's recorded outputs are not replayed, as they are those of its float weights."""
    model = load_trained(saved, assets, ranks, dtype=dtype, quantization=Quantization(type=method))
    log.info(
        f"Running on {paddle.get_device()} with weights rounded to {method}. `wenxin quantize` "
        "calibrates them, and measures what is lost."
    )
    return model_runtime(model, ranks)


def model_runtime(model: Model, ranks: Ranks = ONE_PROCESS) -> Runtime:
    """Afterwards the model cannot be trained or saved. Layers that TP has split stay plain."""
    if not model.generates:
        if is_built_in(model):  # A user's Model may switch dropout on, or change a weight.
            compile_blocks(model.network, model.compute_precision == "bf16")
        return eager_runtime(model)
    prepack_weights(model.network, model.compute_precision == "bf16")
    return EagerDecoder(model, ranks)


def tolerance_of(model: Model) -> float:
    return TOLERANCES[coarsest_type(model)]


def coarsest_type(model: Model) -> str:
    """Of those that it computes in, or that its weights were rounded to."""
    types, device = [model.compute_precision], paddle.get_device().partition(":")[0]
    if device == "cpu" and any(state_of(weight).unrounded for weight in model.parameters()):
        types.append("bf16")
    # Only a Paddle that has these flags says whether a GPU multiplies fp32 in TF32.
    flags = (paddle_flag(f"FLAGS_{library}_allow_tf32") for library in ("cublas", "cudnn"))
    if device != "cpu" and (device != "gpu" or any(flag is not False for flag in flags)):
        types.append("tf32")
    if device != "cpu" and model.options.quantization:  # Its kernels multiply in 16 bits.
        types.append("fp16")
    return max(types, key=TOLERANCES.__getitem__)


def eager_runtime(model: Model) -> Runtime:
    @paddle.no_grad()
    def run(batch: Examples) -> np.ndarray:
        with model.autocast():
            outputs = (model.next_logits if model.generates else model.predict)(batch)
            values = widened(outputs).numpy()
        # A NaN would pass for the first class. A Model may mask with minus infinity.
        if model.compute_precision == "fp16" and not (values < np.inf).all():
            raise NotFinite("This model overflows fp16. Set inference.dtype to fp32.")
        return values

    return run


def graph_runtime(
    prefix: Path, saved: SavedModel, assets: Assets, threads: int, with_onednn: bool = False
) -> Runtime:
    """Paddle Inference, on Paddle's current device."""
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    _configure_device(config, paddle.get_device(), threads)
    if with_onednn:
        onednn.configure(config)
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    if saved.generates:
        return GraphDecoder(predictor, saved.network)

    def run(batch: Examples) -> np.ndarray:
        inputs = batch.padded(assets.tokenizer.pad_id)
        for name in predictor.get_input_names():
            predictor.get_input_handle(name).copy_from_cpu(inputs[name])
        predictor.run()
        outputs = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
        return _without_padding(outputs, inputs)

    return run


def import_onnx_tool(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(missing_for_onnx(error.name)) from None


def _cpu_graph_runtime(graph: Any, saved: SavedModel, assets: Assets, threads: int) -> Runtime:
    start = partial(graph_runtime, saved.folder / GRAPH_PREFIX, saved, assets, threads)
    if not (reason := onednn.obstacle(saved, graph)):
        runtime = start(with_onednn=True)
        if not (reason := onednn.fault(saved, runtime)):
            log.info("oneDNN is on.")
            return onednn.in_small_batches(runtime, threads)
        del runtime  # Before the weights are read again.
    log.info(f"oneDNN is off: {reason}.")
    return start()


def _without_padding(outputs: np.ndarray, inputs: dict[str, np.ndarray]) -> np.ndarray:
    """Outputs by token become flat, as the network's own are."""
    return outputs[inputs["attention_mask"] > 0] if outputs.ndim == 3 else outputs


def _prefers_eager(saved: SavedModel) -> bool:
    """A user's own Model may be absent, or have changed since: its graph is the safe way."""
    built_in = MODELS.is_built_in(saved.described.model["type"])
    on_cpu = paddle.get_device() == "cpu"
    return built_in and (native.library is not None if on_cpu else saved.generates)


def _configure_device(config: Any, device: str, threads: int) -> None:
    kind, _, index = device.partition(":")
    if kind == "gpu":
        config.enable_use_gpu(256, int(index))  # The first pool, in MB; it grows as needed.
    elif kind == "xpu":
        config.enable_xpu()
        config.set_xpu_device_id(int(index))
    elif kind == "npu":
        config.enable_custom_device(kind, int(index))
    else:
        config.disable_gpu()
        config.disable_onednn()  # As Paddle sets it up, it computes some graphs wrongly.
        config.set_cpu_math_library_num_threads(threads)


def _onnx_runtime(path: Path, pad_id: int, threads: int) -> Runtime:
    onnxruntime = import_onnx_tool("onnxruntime")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Or it warns of each constant that the converter left unused.
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower base.
        raise UserError(f"{path} cannot be loaded ({error}). Copy or export it again.") from None

    def run(batch: Examples) -> np.ndarray:
        inputs = batch.padded(pad_id)
        feed = {entry.name: inputs[entry.name] for entry in session.get_inputs()}
        return _without_padding(session.run(None, feed)[0], inputs)

    return run
