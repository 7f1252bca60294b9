"""Opening a trained model, to predict with it or to export it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wenxin_appzoo.checkpoints.run_layout import RESOLVED_CONFIG
from wenxin_appzoo.checkpoints.saved import SavedModel, find_base, find_model
from wenxin_appzoo.common.config.options import build
from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import INFERENCES, READERS
from wenxin_appzoo.common.runtime import load_paddle, set_up_device
from wenxin_appzoo.config import Config, load_config
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import ReaderOptions
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.data.tables import data_exists
from wenxin_appzoo.inference.formats import obstacle_to
from wenxin_appzoo.inference.options import EXPORT_FORMATS
from wenxin_appzoo.inference.output_files import is_taken

if TYPE_CHECKING:
    from wenxin_appzoo.inference.inference import Inference


@dataclass(frozen=True)
class Prediction:
    options: Any
    saved: SavedModel
    assets: Assets
    reader: Reader

    def start(self) -> "Inference":
        device = set_up_device(self.options.PADDLE_PLACE_TYPE, self.options.thread_num)
        inference = INFERENCES.find(self.options.type)
        return inference(self.options, self.saved, self.assets, self.reader, device)


def prepare_prediction(config: Config, *, weights: bool = True) -> Prediction:
    name = config.get("inference.inference_model_path") or config.trainer.output_path
    saved = find_trained(name, to_run=True, weights=weights)
    _require_own_types(config, saved)
    options = config.reader("predict_reader", saved.described.reader)
    reader = READERS.find(options.type)(options, "predict_reader")
    assets = saved.assets(options.config)
    if reader.find_labels(None, assets.labels) != assets.labels:
        key = "dataset_reader.predict_reader.config.label_map"
        raise config.error(key, f"differs from the model's classes ({assets.labels}). Remove it.")
    inference = config.inference(saved.described.inference)
    if inference.generates not in (None, saved.network.kind == "decoder"):
        raise config.error("inference.type", f"does not fit the {saved.network.kind} in {name}.")
    return Prediction(inference, saved, assets, reader)


def _require_own_types(config: Config, saved: SavedModel) -> None:
    """Another task's Reader or Inference would run, and give nonsense."""
    described = saved.described
    for key, registry, own in (
        ("dataset_reader.predict_reader.type", READERS, described.reader["type"]),
        ("inference.type", INFERENCES, described.inference["type"]),
    ):
        stated = config.get(key)
        built_in = stated and registry.is_built_in(stated) and registry.is_built_in(own)
        if built_in and stated != own and saved.network.kind != "decoder":
            message = f"does not fit the {saved.network.kind} in {saved.folder}. Use {own}."
            raise config.error(key, message)


def prepare_model(
    name: str, batch_size: int, options: dict[str, Any], *, weights: bool = True
) -> Prediction:
    """For items that a program will pass. `options` are keys of a config's `inference`."""
    reader = {"config": {"data_path": os.devnull, "batch_size": batch_size}}
    config = {
        "dataset_reader": {"predict_reader": reader},
        "inference": {**options, "inference_model_path": name},
    }
    return prepare_prediction(load_config(config, (), "infer"), weights=weights)


def predict_file(config: Config) -> Path | None:
    """Under fleetrun, each rank holds the whole model and predicts its share of the rows."""
    prediction = prepare_prediction(config)
    reader, output = prediction.reader, Path(prediction.options.output_path)
    if is_taken(output, config.own_files()):
        message = "is a folder or an input, or belongs to a run. Name a new file."
        raise config.error("inference.output_path", message)
    second = getattr(prediction.options, "output_server_path", None)
    if second and Path(second).resolve() in {path.resolve() for path in config.own_files()}:
        raise config.error("inference.output_server_path", "is an input. Name a new file.")
    examples = reader.load(prediction.assets)
    inference = prediction.start()
    from wenxin_appzoo.parallel.ranks import join_ranks

    ranks = join_ranks(load_paddle().get_device().partition(":")[0], None)
    rows = np.arange(ranks.rank, len(examples), ranks.size)
    shares = ranks.gather(inference.run(examples.take(rows), ranks.first) if len(rows) else [])
    if not ranks.first:
        return None
    in_order = [shares[row % ranks.size][row // ranks.size] for row in range(len(examples))]
    inference.write(reader.records(), in_order)
    log.info(f"Wrote {len(examples)} predictions to {output}.")
    return output


def export_saved(
    name: str, target: Path, format: str | None, data_path: str | None, shard_gb: float
) -> Path:
    if format is not None and format not in EXPORT_FORMATS:
        hint = did_you_mean(format, EXPORT_FORMATS)
        raise UserError(f"'{format}' is not one of: {', '.join(EXPORT_FORMATS)}.{hint}")
    saved = find_trained(name, to_run=False)
    base = find_base(saved) if saved.base else None
    if format and (why := obstacle_to(format, saved.network, base, saved.described.model)):
        raise UserError(why)
    assets = saved.assets()
    rows = _rows_to_check(saved, assets, data_path)
    set_up_device(None)
    from wenxin_appzoo.inference.export import export_model
    from wenxin_appzoo.models.loading import load_trained

    model = load_trained(saved, assets, merged=False, to_save=True)
    manifest = replace(saved.described, format=format or model.usual_format)
    export_model(model, manifest, target, rows, shard_gb)
    return target


def find_trained(name: str, *, to_run: bool, weights: bool = True) -> SavedModel:
    saved = find_model(name, to_run=to_run, weights=weights)
    if saved.manifest is None and saved.network.kind == "encoder" and not saved.labels:
        raise UserError(f"{name} has no trained classification head. Fine-tune it first.")
    return saved


def _rows_to_check(saved: SavedModel, assets: Assets, data_path: str | None) -> Examples | None:
    """Rows of `data_path`, or else of the run's training data while that is still there."""
    block, resolved = saved.described.reader, saved.folder.parent.parent / RESOLVED_CONFIG
    if data_path:
        block = {**block, "config": {**block.get("config", {}), "data_path": data_path}}
    elif saved.manifest and resolved.is_file():
        block = read_json(resolved)["dataset_reader"].get("train_reader", {})
    if "data_path" not in block.get("config", {}):
        return None
    options = build(ReaderOptions, block)
    if not data_path and not all(map(data_exists, options.config.paths())):
        return None
    role = "predict_reader" if data_path else "train_reader"
    return READERS.find(options.type)(options, role).sample(assets)
