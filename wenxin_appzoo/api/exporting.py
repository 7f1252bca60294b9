"""Which models to export, and on which rows to check them: on request, or as a run ends."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wenxin_appzoo.api.prediction import find_trained
from wenxin_appzoo.checkpoints.integrity import Damaged, require_whole
from wenxin_appzoo.checkpoints.run_layout import RESOLVED_CONFIG
from wenxin_appzoo.checkpoints.saved import SavedModel, find_base, find_model
from wenxin_appzoo.common.allocator import return_freed_memory
from wenxin_appzoo.common.config.options import build
from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.files import read_json, require_new_folder
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import READERS
from wenxin_appzoo.common.runtime import set_up_device
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import ReaderOptions
from wenxin_appzoo.data.tables import data_exists
from wenxin_appzoo.inference.formats import ALIASES, EXPORT_TYPES, FORMATS, Candidate
from wenxin_appzoo.inference.history import History
from wenxin_appzoo.inference.options import EXPORT_FORMATS
from wenxin_appzoo.models.model_options import Inputs

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model
    from wenxin_appzoo.training.trainer import Trainer

_CONVERTED_STEP = 1  # Where Wenxin's manual looks for a converted checkpoint.
_ROWS_CHECKED = 8


@turn()
def export_saved(
    name: str, target: Path, format: str | None, data_path: str | None, shard_gb: float, dtype: str
) -> Path:
    for value, choices in ((format, EXPORT_FORMATS), (dtype, EXPORT_TYPES)):
        if value is not None and value not in choices:
            hint = did_you_mean(value, choices)
            raise UserError(f"'{value}' is not one of: {', '.join(choices)}.{hint}")
    dtype = ALIASES.get(dtype, dtype)
    if why := format and FORMATS[format].why_not_in(dtype):
        raise UserError(why)
    require_new_folder(target)
    saved = find_trained(name, to_run=False)
    base = find_base(saved) if saved.base else None
    candidate = Candidate(saved.network, base, saved.described.model, saved.generates)
    if why := format and FORMATS[format].why_not(candidate):
        raise UserError(why)
    assets = saved.assets()
    if base and not assets.sampling:  # An earlier release did not save them with an adapter.
        assets = replace(assets, sampling=base.sampling)
    if why := format and FORMATS[format].why_not_with(assets):
        raise UserError(why)
    rows = _rows_from_files(saved, assets, data_path)
    set_up_device(None, streams=True)
    from wenxin_appzoo.inference.export import Request, export_model
    from wenxin_appzoo.models.loading import without_weights

    if format is None:
        format = without_weights(saved, assets).usual_format
        if why := FORMATS[format].why_not_in(dtype):
            raise UserError(why)
    with _on_host() if _merges(saved.described.model, format) else nullcontext():
        model, manifest = _load(saved, assets), replace(saved.described, format=format)
        export_model(model, manifest, Request(target, rows, History.of(saved), shard_gb, dtype))
    return target


def export_run(trainer: "Trainer", inputs: Inputs) -> None:
    """Each checkpoint that a run has kept, or without training the model that it was given.

    Every rank calls this, and the first exports.
    """
    from wenxin_appzoo.inference.export import Request, export_model

    format = trainer.options.export_format or trainer.model.usual_format
    folder, manifest = trainer.folder, replace(trainer.job.manifest, format=format)
    rows = _rows_of_run(trainer, inputs)
    split = trainer.ranks.splits_weights or trainer.parallel.rounds_weights
    # A GPU may have no room for what several held, or for the floats of what it held quantized.
    moves = split or (trainer.job.device != "cpu" and _merges(manifest.model, format))
    keeps_model = not moves and trainer.ranks.size == 1
    if trainer.options.is_do_train:
        _release_training(trainer, keeps_model)
    if not trainer.ranks.is_main:
        return
    with _on_host(trainer.options.thread_num) if moves else nullcontext():
        if not trainer.options.is_do_train:
            reloads = moves or format == "quantized"
            model = _load(inputs.saved, inputs.assets) if reloads else trainer.model
            model.dev_fit = trainer.model.dev_fit
            target = folder.export(_CONVERTED_STEP)
            folder.set_aside([target] if target.exists() else [])
            export_model(model, manifest, Request(target, rows, History.of(inputs.saved)))
            return
        for step, checkpoint in reversed(folder.checkpoints().items()):
            target = folder.export(step)
            if target.exists() and _is_whole(target, "It is exported again."):
                continue
            final, best = step == trainer.state.step, step == trainer.state.best_step
            if not final and not _is_whole(checkpoint, "It is not exported."):
                continue
            if final and keeps_model:
                model = trainer.model
            else:
                model = _load(find_model(checkpoint), inputs.assets)
            own = replace(manifest, step=step, final=final, best=best)
            folder.set_aside([target] if target.exists() else [])
            base = manifest.base["places"][0] if manifest.base else None
            export_model(model, own, Request(target, rows, History.of_run(folder.path, step, base)))


def _release_training(trainer: "Trainer", keeps_model: bool) -> None:
    """Exports need its memory, and the weights are saved."""
    from wenxin_appzoo.inference.export import release

    trainer.optimizer.release()
    if not keeps_model:
        release(trainer.model)
        return_freed_memory()
        trainer.ranks.stacked(0)  # The first rank waits for those that share its host.


def _is_whole(folder: Path, otherwise: str) -> bool:
    try:
        require_whole(folder)
    except Damaged as error:
        log.warning(f"{error} {otherwise}")
        return False
    return True


def _merges(model: Mapping[str, Any], format: str) -> bool:
    """Whether its export, or the check of that, turns adapters or codes into float weights."""
    return format != "quantized" and bool(model.get("lora") or model.get("quantization"))


@contextmanager
def _on_host(threads: int | None = None) -> Iterator[None]:
    with turn():  # A nested one, which puts the device back.
        set_up_device("cpu", threads, streams=True)
        yield


def _load(saved: SavedModel, assets: Assets) -> "Model":
    from wenxin_appzoo.models.loading import load_trained

    return load_trained(saved, assets, merged=False, to_save=True, filled=False, dtype="fp32")


def _rows_of_run(trainer: "Trainer", inputs: Inputs) -> Examples | None:
    if loaded := next(iter(trainer.job.data.values()), None):  # Its file may be gone by now.
        return loaded.take(np.arange(min(len(loaded), _ROWS_CHECKED)))
    return inputs.first_reader.sample(inputs.assets, _ROWS_CHECKED) if inputs.readers else None


def _rows_from_files(saved: SavedModel, assets: Assets, data_path: str | None) -> Examples | None:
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
