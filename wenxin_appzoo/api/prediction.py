"""Opening a trained model, and the rows that it is to predict."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.checkpoints.saved import SavedModel, find_model
from wenxin_appzoo.common.device_memory import TO_LOAD, explained
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import why_unwritable
from wenxin_appzoo.common.registry import INFERENCES, READERS
from wenxin_appzoo.common.runtime import set_up_device
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.config import Config, load_config
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.inference.options import InferenceOptions
from wenxin_appzoo.inference.output_files import is_taken, require_writable

if TYPE_CHECKING:
    from wenxin_appzoo.inference.inference import Inference

_LONGEST_NAME = 240  # A file system takes 255 bytes, and the files beside it add a suffix.


@dataclass(frozen=True)
class Prediction:
    options: Any  # Of its Inference.
    saved: SavedModel
    assets: Assets
    reader: Reader
    tp_size: int | None = None  # Set if all the ranks of a job predict together.

    @turn()
    @explained("while loading the model", TO_LOAD)
    def start(self) -> "Inference":
        device = set_up_device(self.options.PADDLE_PLACE_TYPE, self.options.thread_num)
        inference = INFERENCES.find(self.options.type)
        arguments = self.options, self.saved, self.assets, self.reader, device
        if self.tp_size is None:
            return inference(*arguments)
        from wenxin_appzoo.inference.splitting import join_to_predict

        ranks = join_to_predict(self.tp_size, self.options, self.saved, device)
        return inference.on_ranks(ranks, *arguments)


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
    if inference.generates not in (None, saved.generates):
        raise config.error("inference.type", f"does not fit the {saved.network.kind} in {name}.")
    inference.validate(saved, assets, reader)
    return Prediction(inference, saved, inference.adjust(assets), reader)


def _require_own_types(config: Config, saved: SavedModel) -> None:
    """Another task's Reader or Inference would run, and give nonsense."""
    described = saved.described
    for key, registry, own in (
        ("dataset_reader.predict_reader.type", READERS, described.reader["type"]),
        ("inference.type", INFERENCES, described.inference["type"]),
    ):
        stated = config.get(key)
        built_in = stated and registry.is_built_in(stated) and registry.is_built_in(own)
        if built_in and stated != own and not saved.generates:
            message = f"does not fit the {saved.network.kind} in {saved.folder}. Use {own}."
            raise config.error(key, message)


def prepare_model(
    name: str,
    batch_size: int,
    options: dict[str, Any],
    *,
    reader: Mapping[str, Any] | None = None,
    weights: bool = True,
) -> Prediction:
    """For items that a program will pass. The keys are of `inference` and of a reader's config."""
    reading = {**(reader or {}), "data_path": os.devnull, "batch_size": batch_size}
    config = {
        "dataset_reader": {"predict_reader": {"config": reading}},
        "inference": {**options, "inference_model_path": name},
    }
    return prepare_prediction(load_config(config, (), "infer"), weights=weights)


def load_items(config: Config, prediction: Prediction) -> Examples:
    """The rows to predict, unless `infer` must refuse them. `wenxin check` does the same."""
    check_output(config, prediction.options)
    prediction.assets.require_fit(examples := prediction.reader.load(prediction.assets))
    options = prediction.options
    require_writable(Path(options.output_path), prediction.reader, options.own_suffixes)
    return examples


def check_output(config: Config, options: Any = InferenceOptions) -> None:
    output = Path(config.get("inference.output_path") or options.output_path)
    _check_path(config, "inference.output_path", output, options.own_suffixes)
    if is_taken(output, config.own_files()):
        message = "is a folder or an input, or belongs to a run. Name a new file."
        raise config.error("inference.output_path", message)
    if second := config.get("inference.output_server_path"):
        _check_path(config, "inference.output_server_path", Path(second))
        if Path(second).resolve() in {path.resolve() for path in config.own_files()}:
            raise config.error("inference.output_server_path", "is an input. Name a new file.")


def _check_path(config: Config, key: str, path: Path, own: tuple[str, ...] = ()) -> None:
    if len(os.fsencode(path.name)) > _LONGEST_NAME:
        raise config.error(key, f"has a name of more than {_LONGEST_NAME} bytes. Shorten it.")
    if why := why_unwritable(path.parent):
        raise config.error(key, f"{why} Choose another place.")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise config.error(key, "is a device or a pipe, which would be replaced. Name a file.")
    require_writable(path, own=own)


def find_trained(name: str, *, to_run: bool, weights: bool = True) -> SavedModel:
    saved = find_model(name, to_run=to_run, weights=weights)
    if not (saved.manifest or saved.recognized or saved.generates or saved.labels):
        raise UserError(f"{name} has no trained head. Fine-tune it first.")
    return saved
