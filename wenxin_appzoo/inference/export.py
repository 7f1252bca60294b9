"""Writing a self-contained export, which appears only if it matches the trained model.

Weights are merged, rounded and written a tensor at a time, and checked a block at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from wenxin_appzoo.adapters.adapter import merge_adapters
from wenxin_appzoo.checkpoints.description import write_description
from wenxin_appzoo.checkpoints.manifest import (
    MANIFEST_FILE,
    NOT_YET_FITTED,
    Manifest,
    describe_dev_fit,
)
from wenxin_appzoo.checkpoints.param_state import fill_all, state_of
from wenxin_appzoo.checkpoints.saved import GRAPH_PREFIX, SavedModel
from wenxin_appzoo.common.checksums import write_checksums
from wenxin_appzoo.common.files import atomic_folder
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import default_threads
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import image_refs_of
from wenxin_appzoo.inference import onednn
from wenxin_appzoo.inference.formats import FORMATS
from wenxin_appzoo.inference.generation.decoding import EagerDecoder
from wenxin_appzoo.inference.graph import write_graph, write_onnx
from wenxin_appzoo.inference.history import History
from wenxin_appzoo.inference.layouts import write_layout, write_peft
from wenxin_appzoo.inference.model_card import write_card
from wenxin_appzoo.inference.options import SHARD_GB
from wenxin_appzoo.inference.probes import (
    LONG_PROBE,
    ROUNDED_TOLERANCE,
    Runtime,
    first_sequences,
    in_rows_of,
    record_probes,
    require_match,
    synthetic_rows,
)
from wenxin_appzoo.inference.quantized import round_vocabulary, write_quantized
from wenxin_appzoo.inference.runtimes import (
    ONNX_FILE,
    eager_runtime,
    start_runtime,
    tolerance_of,
)
from wenxin_appzoo.inference.weight_types import cast_sources, choose_dtype
from wenxin_appzoo.models.loading import load_trained
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.models.streaming import streamed, unfill
from wenxin_appzoo.networks.layers.basic import float_matmul
from wenxin_appzoo.quantization.layers import linear_layers, restore_floats

_PROBE_LENGTHS = [5, 24, 12]
_DECODER_TOKENS_CHECKED = 64


@dataclass(frozen=True)
class Request:
    target: Path
    rows: Examples | None  # Real ones to compare on.
    history: History = field(default_factory=History)
    shard_gb: float = SHARD_GB
    dtype: str = "auto"
    judge: Callable[[Runtime], None] | None = None  # It gets the export, whole, and may refuse it.

    @property
    def name(self) -> str:
        return self.target.resolve().name


def export_model(model: Model, manifest: Manifest, request: Request) -> None:
    """`manifest.format` says which kind.

    This uses `model` up: its memory is freed before the export is opened to check it.
    """
    format = FORMATS[manifest.format]
    manifest = replace(manifest, format=format.name, generates=model.generates)
    inert = model.options.family_keys.keys() - model.config.option_keys
    settings = {key: value for key, value in manifest.model.items() if key not in inert}
    request = replace(request, history=request.history.with_settings(settings))
    _prepare(model, format.name)
    resolve_name(format.exporter)(model, manifest, request)


def export_loadable(model: Model, manifest: Manifest, request: Request) -> None:
    """In a format that we load, and so check, ourselves."""
    format, target, rows, trained = manifest.format, request.target, request.rows, manifest
    holds_tensors = FORMATS[format].holds_tensors
    rounds_activations = format == "quantized" and model.ranges
    tolerance = ROUNDED_TOLERANCE if rounds_activations else tolerance_of(model)
    probes, batches = _batches_to_check(model, rows, format)
    expected, compare = _outputs(model, batches), partial(_compare, target)
    if merges := FORMATS[format].merges and _has_merge(model):
        _merge(model)
    if format == "huggingface":
        manifest = replace(manifest, model=manifest.model | model.fold_head())
    dtype = choose_dtype(model, format, request.dtype, manifest.model.get("dtype", "auto"))
    if merges and dtype != "fp32":  # Rounding would hide a small error of the merge.
        compare(expected, _outputs(model, batches), tolerance)
    if holds_tensors:
        cast_sources(model, format, dtype)
    if dtype != "fp32":
        exact, expected = expected, _outputs(model, batches)
        _say_rounding(dtype, exact, expected)
    with atomic_folder(target) as folder:
        manifest = _write(model, manifest, folder, request.shard_gb, dtype)
        release(model)
        of_probes = expected[0] if probes is batches[0] else expected[0][: len(probes)]
        record_probes(folder, probes, of_probes, tolerance)
        export = SavedModel(folder, folder, manifest)
        with _opened(export, model, whole=bool(request.judge)) as (exported, own):
            error = compare(expected, list(map(exported, batches)), max(tolerance, own))
            if request.judge:
                request.judge(exported)
        write_checksums(folder)  # The card is the user's to edit.
        checked = f"{len(rows)} real rows" if rows else "synthetic rows (no data was at hand)"
        matches = f"matches the model within {error:.1e} on {checked}."
        warnings = _on_float_base(export, model, batches, expected) if manifest.base else []
        facts = [f"It {matches}", *warnings]
        if holds_tensors:
            facts.insert(0, f"Its weights are {dtype}.")
        if format == "paddle":
            facts.append(onednn.ADVICE)
        trained = replace(trained, coded_layers=manifest.coded_layers)
        write_card(folder, request.name, trained, request.history, facts)
    log.info(f"Exported {target}; it {matches}")
    for warning in warnings:
        log.warning(warning)
    if format in ("huggingface", "onnx") and model.dev_fit not in ({}, NOT_YET_FITTED):
        log.warning(
            f"Other tools give its raw outputs, without what was fitted on dev "
            f"({describe_dev_fit(model.dev_fit)}). Apply that yourself: it is under dev_fit in "
            f"{target / MANIFEST_FILE}."
        )
    if dtype == "fp32" and model.generates and holds_tensors and format != "peft":
        log.info("Its weights are fp32. `--dtype bf16`, or model.dtype=bf16, writes half the size.")


def merge_exactly(model: Model, request: Request) -> None:
    """Any adapters and quantized weights become plain floats, which must compute the same."""
    if _has_merge(model):
        tolerance, (_, batches) = tolerance_of(model), _batches_to_check(model, None, "huggingface")
        expected = _outputs(model, batches)
        _merge(model)
        _compare(request.target, expected, _outputs(model, batches), tolerance)


def release(model: Model) -> None:
    for parameter in model.parameters():
        state_of(parameter).source = None
        parameter._clear_data()
    for _, layer in linear_layers(model.network):
        layer.matmul = float_matmul  # Any other holds codes.


def _has_merge(model: Model) -> bool:
    return bool(model.options.lora or model.options.quantization)


def _merge(model: Model) -> None:
    restore_floats(model.network)
    merge_adapters(model)


def _on_float_base(
    adapter: SavedModel, model: Model, batches: list[Examples], expected: list[np.ndarray]
) -> list[str]:
    """What changes where another tool puts an adapter of QLoRA on its base's own weights."""
    if not (quantization := model.options.quantization):
        return []
    changes: dict[str, Any] = {"dtype": "fp32", "quantization": None}
    on_floats = load_trained(adapter, model.assets, merged=False, filled=False, **changes)
    ours, theirs = np.concatenate(expected), np.concatenate(_outputs(on_floats, batches))
    return [
        f"This adapter was trained on a base quantized to {quantization.type}, and has learned "
        "to make up for that rounding. Other tools put it on the float base, where the logits "
        f"move by up to {np.abs(ours - theirs).max():.2g}, and the likeliest next token changes "
        f"on {(ours.argmax(-1) != theirs.argmax(-1)).sum()} of {len(ours)} rows. To keep its "
        "replies, export the merged model."
    ]


def _prepare(model: Model, format: str) -> None:
    """Whatever the model was trained in, it is merged and checked in fp32."""
    model.eval()
    model.compute_precision = "fp32"
    if format == "quantized":
        unfill(model.parameters())
        round_vocabulary(model)
        return
    if model.ranges:
        log.info(f"The format {format} has float weights, and rounds no activations.")
        restore_floats(model.network)
    # An adapter's base stays in place. Any other file may be a checkpoint that is gone by now.
    unfill(model.parameters(), unrounded=bool(model.base))


def _outputs(model: Model, batches: list[Examples]) -> list[np.ndarray]:
    with streamed(model):
        return list(map(eager_runtime(model), batches))


def _compare(
    target: Path, expected: list[np.ndarray], actual: list[np.ndarray], tolerance: float
) -> float:
    what = f"The export for {target} does not match the trained model"
    remedy = "Nothing was written. A Model's forward must not branch on values or sizes."
    pairs = zip(expected, actual, strict=True)
    return max(require_match(*pair, tolerance, what, remedy) for pair in pairs)


def _say_rounding(dtype: str, exact: list[np.ndarray], rounded: list[np.ndarray]) -> None:
    moved = max(np.abs(ours - theirs).max() for ours, theirs in zip(exact, rounded, strict=True))
    largest = max(np.abs(outputs).max() for outputs in exact)
    log.info(
        f"Rounding the weights to {dtype} moves the outputs by up to {moved:.1e}; the largest "
        f"output is {largest:.3g}."
    )
    spread = max(outputs.max() for outputs in exact) - min(outputs.min() for outputs in exact)
    if moved > spread / 10:
        log.warning(f"That is much, where all outputs lie within {spread:.3g}. Export in fp32.")


@contextmanager
def _opened(export: SavedModel, model: Model, *, whole: bool) -> Iterator[tuple[Runtime, float]]:
    """Its runtime, in fp32, and the error that this may add."""
    if whole or not FORMATS[export.described.format].streams:
        yield start_runtime(export, model.assets, default_threads(), dtype="fp32")
        return
    reopened = load_trained(export, model.assets, dtype="fp32", filled=False)
    runtime = EagerDecoder(reopened) if reopened.generates else eager_runtime(reopened)
    with streamed(reopened):  # Not prepacked, which would copy the embedding and the head.
        yield runtime, tolerance_of(reopened)


def _batches_to_check(
    model: Model, rows: Examples | None, format: str
) -> tuple[Examples, list[Examples]]:
    """The synthetic rows, and all the batches, which begin with those.

    Batches of several sizes and lengths show that no shape was fixed while tracing.
    """
    if model.sequences > 1:
        probes = in_rows_of(model.sequences, synthetic_rows(model.assets, _PROBE_LENGTHS))
        rows = rows and first_sequences(model.sequences, rows)
        return probes, [probes, rows, rows.take(np.arange(1))] if rows else [probes]
    # Rotary positions in 16 bits go wrong only far in, so TensorRT must be tried on a long row.
    long = [LONG_PROBE] if model.config.can_generate and format == "paddle" else []
    probes = synthetic_rows(model.assets, _PROBE_LENGTHS + long, model.config.has_segments)
    probes = model.as_probes(probes)
    if not rows:
        return probes, [probes]
    with_images = _shortest_with_images(rows)
    if model.generates:
        ends = (ids[-_DECODER_TOKENS_CHECKED:] for ids in rows.rows("input_ids"))
        clipped = (np.resize(ids, max(2, len(ids))) for ids in ends)
        rows = Examples.of([{"input_ids": ids, "token_type_ids": 0 * ids} for ids in clipped])
        if FORMATS[format].holds_tensors and not model.assets.images:
            return probes, [Examples.joined([probes, rows])]  # Each batch reads every weight.
    return probes, [probes, rows, rows.take(np.arange(1)), *with_images]


def _shortest_with_images(rows: Examples) -> list[Examples]:
    """Whole, since the other rows are clipped and so lose their images."""
    found = np.flatnonzero(list(map(bool, image_refs_of(rows))))
    return [rows.take(found[[rows.lengths[found].argmin()]])] if len(found) else []


def _write(model: Model, manifest: Manifest, folder: Path, shard_gb: float, dtype: str) -> Manifest:
    manifest = replace(
        manifest, graph_weights=[], coded_layers={}, ranges={}, dev_fit=model.dev_fit
    )
    if manifest.format == "quantized":
        manifest = replace(
            model.described(manifest),
            base=None,
            model={**manifest.model, "lora": None},
            coded_layers=write_quantized(model, folder, int(shard_gb * 1e9)),
        )
    elif manifest.format == "peft":
        manifest = replace(manifest, base=model.base)
    else:
        merged = {**manifest.model, "lora": None, "quantization": None}
        manifest = replace(manifest, base=None, model=merged)
    if not FORMATS[manifest.format].streams:
        fill_all(model)
    if manifest.format == "paddle":
        manifest = replace(manifest, graph_weights=write_graph(model, folder / GRAPH_PREFIX))
    write_description(folder, manifest, model.config, model.assets)
    if manifest.format == "peft":
        write_peft(model, folder)
        # With a config.json, `transformers` would take the folder for a whole model.
        (folder / "config.json").rename(folder / "model_config.json")
    elif manifest.format == "onnx":
        write_onnx(model, folder / ONNX_FILE)
    elif manifest.format not in ("paddle", "quantized"):
        write_layout(model, folder, manifest, int(shard_gb * 1e9), dtype)
    return manifest
