"""Quantizing a trained model, and holding the result to a limit on what it loses."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from wenxin_appzoo.api.prediction import find_trained
from wenxin_appzoo.api.quantizing_data import GPTQ, Request, Rows, read_rows
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.checkpoints.weights import WEIGHTS_FILE
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, require_new_folder
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import default_threads, set_up_device
from wenxin_appzoo.common.signals import stoppable
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.inference.history import History
from wenxin_appzoo.kernels.quantized_weight import Kind
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.quantization.options import Quantization
from wenxin_appzoo.quantization.sizes import bits_per_weight, least_bytes, spare_bytes

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model

MAX_PER_CENT, MAX_POINTS = 5.0, 1.0  # Of a perplexity or a loss; of any other score.


@stoppable()
@turn()
def quantize(request: Request) -> dict[str, Any]:
    """What was written and its size, with the scores if there was data."""
    require_new_folder(request.to)
    saved = find_trained(request.model, to_run=False)
    _check(request, saved)
    assets = saved.assets()
    rows = read_rows(request, saved, assets)
    set_up_device(None)
    from wenxin_appzoo.inference.export import Request as Export
    from wenxin_appzoo.inference.export import export_model
    from wenxin_appzoo.inference.runtimes import open_runtime

    result: dict[str, Any] = {"path": str(request.to), "method": request.method}
    metric, maximized, score = _scorer(saved, assets, rows.scored)
    if rows.scored:
        runtime = open_runtime(saved, assets, default_threads(), "eager")
        result |= {"metric": metric, **rows.counts, "before": score(runtime, rows.scored)}
        del runtime
    else:
        log.warning("Without --data, nothing shows how much the model loses.")

    def judge(runtime: Any) -> None:
        if rows.scored:
            result["after"] = score(runtime, rows.scored)
            result["loss"] = _require_small_loss(result, request, maximized)

    model = _quantized(request, saved, assets, rows)
    settings = saved.described.model | {"quantization": asdict(model.options.quantization)}
    manifest = replace(saved.described, format="quantized", model=settings)
    export_model(model, manifest, Export(request.to, None, History.of(saved), judge=judge))
    size = sum(path.stat().st_size for path in request.to.glob("*.safetensors"))
    held = read_json(request.to / f"{WEIGHTS_FILE}.index.json")["metadata"]["total_size"]
    bits = round(bits_per_weight(saved.network, held), 3)
    return result | {"megabytes": round(size / 2**20, 1), "bits_per_weight": bits}


def _check(request: Request, saved: SavedModel) -> None:
    method, network = request.method, saved.network
    if not any(spec.quantizable for spec in network.params.values()):
        raise UserError(
            "A non-pretrained baseline has no blocks to quantize, and is small as it is."
        )
    if saved.described.format == "quantized":
        raise UserError(f"{saved.folder} is quantized already. Start from the float model.")
    if request.plain_rounding and method not in GPTQ:
        raise UserError(f"--plain-rounding is for {' and '.join(GPTQ)}. Drop it.")
    if request.calibration_data and not request.calibrates:
        raise UserError(f"This {method} needs no calibration. Drop --calibration-data.")
    if request.max_loss is not None and not request.data:
        raise UserError("--max-loss needs --data to score the model on.")
    if request.max_loss is not None and math.isnan(request.max_loss):
        raise UserError("--max-loss must be a number. For no limit, give inf.")
    if request.calibrates and method in GPTQ and not saved.generates:
        raise UserError("Only a language model is calibrated. Use int8, or add --plain-rounding.")
    if method == "fp8" and not network.static_scales:
        raise UserError(
            "A vision-language model cannot have static fp8 scales. Use wint8 or wint4."
        )
    if request.calibrates and not (request.data or request.calibration_data):
        other = ", or add --plain-rounding" * (method in GPTQ)
        raise UserError(f"{method} needs text to calibrate on. Name it in --data{other}.")
    if request.bits is not None:
        _check_bits(request, request.bits, network)


def _check_bits(request: Request, bits: float, network: Network) -> None:
    if request.method != "wint4" or request.plain_rounding:
        raise UserError("--bits is for --method wint4, without --plain-rounding.")
    if not math.isfinite(bits) or spare_bytes(network, bits) < 0:
        least = math.ceil(100 * bits_per_weight(network, least_bytes(network))) / 100
        raise UserError(
            f"--bits must be {least:g} or more, which this model has in wint4 with its scales, "
            "embedding and head. Raise it, or drop it."
        )


def _quantized(request: Request, saved: SavedModel, assets: Assets, rows: Rows) -> "Model":
    import paddle

    from wenxin_appzoo.models.loading import load_trained
    from wenxin_appzoo.quantization.gptq import calibrate

    options = Quantization(type=request.method)
    if request.method == "int8":  # Each token has its own scale, so outliers harm only their own.
        options = replace(options, hadamard_block_size=1)
    if request.calibrates and request.method in GPTQ:
        model = load_trained(saved, assets, quantization=None, dtype="fp32")
        blocks = calibrate(model, rows.calibration, _kinds(request, model, rows, options))
        for _ in tqdm(blocks, total=len(model.network.blocks), unit="block", disable=None):
            pass
        model.options = replace(model.options, quantization=options)
        return model
    model = load_trained(saved, assets, quantization=options, dtype="fp32", to_save=True)
    if model.ranges:
        model.ranges.values.clear()  # Those of a QAT run.
        if request.calibrates:
            model.ranges.begin(step=0)
            with paddle.no_grad():
                for batch in tqdm(rows.calibration, unit="batch", disable=None):
                    model.calibrate(batch)
            model.ranges.settle(step=0)
    return model


def _kinds(request: Request, model: "Model", rows: Rows, options: Quantization) -> dict[str, Kind]:
    from wenxin_appzoo.quantization.budget import choose_kinds
    from wenxin_appzoo.quantization.layers import linear_layers

    if request.bits is None:
        layers = linear_layers(model.network)
        return {name: options.kind_for(experts=bool(it.spec.experts)) for name, it in layers}
    kinds = choose_kinds(model, rows.calibration, request.bits)
    counts = sorted(Counter(kinds.values()).items())
    log.info(f"The blocks' matrices: {', '.join(f'{n} in {kind}' for kind, n in counts)}.")
    return kinds


def _scorer(
    saved: SavedModel, assets: Assets, rows: Examples | None
) -> tuple[str, bool, Callable[[Any, Examples], float]]:
    """The metric, whether a higher one is better, and how to find it."""
    from wenxin_appzoo.inference import scoring
    from wenxin_appzoo.models.loading import without_weights

    if saved.generates or not rows:
        return "perplexity", False, scoring.perplexity
    judge = without_weights(saved, assets)
    if (metric := judge.best_metric_on(rows)) == "loss":
        raise UserError("This Model has no best_metric to compare. Give it one, or drop --data.")
    return metric, judge.maximizes(metric), partial(scoring.task_score, judge=judge)


def _require_small_loss(result: dict[str, Any], request: Request, maximized: bool) -> float:
    metric, before, after = result["metric"], result["before"], result["after"]
    if not maximized:  # It has no fixed range, so its growth is taken as a share.
        lost, usual, unit = (after - before) / max(abs(before), 1e-12), MAX_PER_CENT, "%"
    else:
        lost, usual, unit = before - after, MAX_POINTS, " points"
    loss = round(100 * lost, 4)
    limit = usual if request.max_loss is None else request.max_loss
    said = f"{metric} goes from {before:.5g} to {after:.5g}, a loss of {loss:.2f}{unit}"
    if not loss <= limit:
        raise UserError(
            f"Under {request.method}, {said}; {limit:g} is allowed. Nothing was written. Use more "
            f"bits{' (--bits)' * (request.method == 'wint4')}, or raise --max-loss."
        )
    log.info(f"The {said}.")
    return loss
