"""What a run starts from: its weights, tokenizer, classes and readers. None of it needs Paddle."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from wenxin_appzoo.api.prediction import prepare_model
from wenxin_appzoo.checkpoints.integrity import (
    Damaged,
    require_whole,
    to_describe,
    to_load,
    to_resume,
)
from wenxin_appzoo.checkpoints.pieces import open_saved
from wenxin_appzoo.checkpoints.run_layout import (
    CHECKPOINTS,
    STATE_FILE,
    chosen_in_run,
    first_whole,
    saved_steps,
)
from wenxin_appzoo.checkpoints.saved import SavedModel, find_base, find_model
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.launch import is_first_rank
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import MODELS, READERS
from wenxin_appzoo.config import Config
from wenxin_appzoo.config.sections import UNUSED_READER_KEYS
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.data.tokenizers import TokenizerChoice
from wenxin_appzoo.inference.formats import FORMATS, Candidate
from wenxin_appzoo.models.end_token import warn_of_untrained_end
from wenxin_appzoo.models.model_options import Inputs, ModelOptions, check_weights


def resolved_config(config: Config, inputs: Inputs) -> dict[str, Any]:
    """The config with every default filled in."""
    readers: dict[str, dict[str, Any]] = {}
    for reader in inputs.readers.values():
        unused = UNUSED_READER_KEYS[reader.name]
        used = {k: v for k, v in asdict(reader.options.config).items() if k not in unused}
        if reader.name != "train_reader" and _is_share_of(readers.get("train_reader"), used):
            del used["data_path"], used["split"]  # So they follow a change to the train split.
        # A ranker's settings have the fields that it predicts with, and not its own.
        stated = list(map(asdict, getattr(reader.options, "fields", ())))
        own = {"fields": stated} if stated else {}
        readers[reader.name] = {**reader.settings(), **own, "config": used}
    switches = {f"is_eval_{phase}": phase in config.phases() for phase in ("dev", "test")}
    return {
        "imports": config.imports,
        "dataset_reader": readers,
        "model": asdict(inputs.model),
        "trainer": asdict(config.trainer) | switches,
    }


def _is_share_of(train: dict[str, Any] | None, config: dict[str, Any]) -> bool:
    if train is None or not config.get("split"):
        return False
    return all(train["config"].get(key) == config[key] for key in ("data_path", "split"))


def find_inputs(config: Config, resume: bool, *, weights: bool = True) -> Inputs:
    """Without `weights`, none are downloaded."""
    resumed = _checkpoint_to_resume(config, resume, weights)
    trained_weights = resumed or _trained_weights(config, weights)
    trained = trained_weights is not None
    saved = (
        _open_trained(config, trained_weights, weights)
        if trained_weights
        else _open_pretrained(config, weights)
    )
    model = config.model(saved.described.model if trained else None)
    model = model.validate(config, saved, trained)
    check_weights(model, config, saved, trained, bool(resumed))
    _check_export_format(config, model, saved, trained)
    open_model = partial(prepare_model, weights=weights)
    readers = _open_readers(config, saved if trained else None, model.inherited_reader(saved))
    if not readers:
        if not saved.manifest:
            raise config.error(
                "dataset_reader.train_reader", "is needed to describe these weights."
            )
        assets = _exportable(config, saved.assets(None, model.add_tokens or ()))
        return Inputs(saved, trained, resumed, model, assets, {}, {}, open_model)

    for reader in readers.values():
        _check_reader_type(config, model, reader)
    first, *others = readers.values()
    assets = _exportable(config, saved.assets(first.options.config, model.add_tokens or ()))
    assets = replace(assets, labels=_find_labels(config, model, first, saved, trained))
    for reader in others:
        _check_agreement(config, first, reader, saved, assets)
    if model.lora and model.learns_replies and config.trainer.is_do_train and is_first_rank():
        warn_of_untrained_end(model.lora, saved, assets)
    extra = model.extra_readers(config, first) if config.trainer.is_do_train else {}
    return Inputs(saved, trained, resumed, model, assets, readers, extra, open_model)


def _checkpoint_to_resume(config: Config, resume: bool, weights: bool) -> Path | None:
    """The run sets aside all that is newer, and so any damaged checkpoint that is passed over."""
    trainer, require = config.trainer, partial(_require_resumable, weights=weights)
    if resume and trainer.is_do_train:
        if checkpoints := saved_steps(Path(trainer.output_path), CHECKPOINTS):
            try:
                return first_whole(reversed(checkpoints.values()), require)
            except Damaged as error:
                raise Damaged(
                    f"{error} To start afresh, set another trainer.output_path."
                ) from None
        log.warning(f"{trainer.output_path} has no checkpoint to resume; starting from the top.")
    if not trainer.load_checkpoint or not trainer.is_do_train:
        return None
    if checkpoints := saved_steps(Path(trainer.load_checkpoint), CHECKPOINTS):
        return first_whole(reversed(checkpoints.values()), require)
    folder = find_model(trainer.load_checkpoint, weights=weights).folder
    if not (folder / STATE_FILE).is_file():
        raise config.error(
            "trainer.load_checkpoint",
            f"{folder} has no {STATE_FILE}, so its run cannot be continued. To start a new one "
            "from its weights, use load_parameters.",
        )
    require(folder)
    return folder


def _require_resumable(checkpoint: Path, weights: bool) -> None:
    try:
        require_whole(checkpoint, to_resume if weights else to_describe)
        # Without checksums, this still finds a copy that was cut short.
        read_json(checkpoint / STATE_FILE)
        for name in ("model", "optimizer"):
            open_saved(checkpoint / f"{name}.safetensors")
    except UserError as error:
        raise Damaged(str(error)) from None


def _trained_weights(config: Config, weights: bool) -> str | Path | None:
    trainer = config.trainer
    stated = trainer.load_parameters or trainer.load_checkpoint
    if stated or trainer.is_do_train:
        return stated
    needs = to_load if weights else to_describe
    if own := chosen_in_run(Path(trainer.output_path), prefer_export=False, needs=needs):
        return own
    raise config.error(
        "trainer.output_path",
        f"'{trainer.output_path}' holds no checkpoint. Train first, or name a model to score in "
        "trainer.load_parameters.",
    )


def _open_trained(config: Config, name: str | Path, weights: bool) -> SavedModel:
    config_path = config.get("model.config_path")
    saved = find_model(name, weights=weights, any_family=bool(config_path))
    if saved.manifest:
        if config_path:
            log.info(f"model.config_path has no effect: {saved.folder} describes itself.")
        return saved
    is_untyped = saved.config_path and not (config_path or config.get("model.type"))
    # The config of a fine-tuned model may still name the head that it was pretrained with.
    if is_untyped and MODELS.options_of(saved.described.model["type"]).pretrains:
        config_path = saved.config_path
    pretrained = config.get("model.pretrained")
    if pretrained and not config_path and not saved.config_path:  # As with Wenxin's checkpoints.
        config_path = find_model(pretrained, weights=False).config_path
    return saved.described_by(config_path and Path(config_path))


def _open_pretrained(config: Config, weights: bool) -> SavedModel:
    pretrained, config_path = config.get("model.pretrained"), config.get("model.config_path")
    if pretrained:
        saved = find_model(pretrained, weights=weights, any_family=bool(config_path))
        return saved.described_by(config_path and Path(config_path))
    if not config_path:
        return config.model().starting_point(config)
    return SavedModel(Path(config_path).parent, None, stated_config=Path(config_path))


def _check_export_format(
    config: Config, model: ModelOptions, saved: SavedModel, trained: bool
) -> None:
    if not (format := config.trainer.export_format):
        return
    base = find_base(saved, weights=False) if trained and saved.base else saved
    adapted = base if model.lora else None
    candidate = Candidate(saved.network, adapted, vars(model), model.generates)
    if why := FORMATS[format].why_not(candidate):
        raise config.error("trainer.export_format", why)


def _exportable(config: Config, assets: Assets) -> Assets:
    format = config.trainer.export_format
    if why := format and FORMATS[format].why_not_with(assets):
        raise config.error("trainer.export_format", why)
    return assets


def _check_reader_type(config: Config, model: ModelOptions, reader: Reader) -> None:
    """SFT on preference rows would run, and learn the rejected answers too."""
    own, wanted = (_nearest_built_in(name) for name in (reader.options.type, model.reader_type))
    if own and wanted and own != wanted:
        message = f"a {own} does not suit the model type {model.type}. Use {model.reader_type}."
        raise config.error(f"dataset_reader.{reader.name}.type", message)


def _nearest_built_in(reader_type: str) -> str | None:
    built_in = {READERS.find(name): name for name in READERS.names if READERS.is_built_in(name)}
    return next((built_in[cls] for cls in READERS.find(reader_type).mro() if cls in built_in), None)


def _open_readers(
    config: Config, trained: SavedModel | None, inherited: dict[str, Any] | None
) -> dict[str, Reader]:
    phases = config.phases()
    described = trained is not None and trained.manifest is not None
    # Without training, its data may still name the classes or lend rows to check an export on.
    wanted = not phases or not described
    if wanted and "train" not in phases and config.get("dataset_reader.train_reader"):
        phases = ["train", *phases]
    readers: dict[str, Reader] = {}
    settings = trained.described.reader if trained else inherited
    for phase in phases:
        stated = config.get(f"dataset_reader.{phase}_reader.type")
        if inherited and settings and stated and _nearest_built_in(stated) == inherited["type"]:
            settings = settings | {"type": stated}  # A user's subclass inherits as much.
        options = config.reader(f"{phase}_reader", settings)
        readers[phase] = READERS.find(options.type)(options, f"{phase}_reader")
        if phase == phases[0] and (phase == "train" or not described):
            settings = readers[phase].settings()
    return readers


def _find_labels(
    config: Config, model: ModelOptions, reader: Reader, saved: SavedModel, trained: bool
) -> Labels:
    count, known = getattr(model, "num_labels", None), saved.labels if trained else Labels(())
    labels = reader.find_labels(count, known)
    remedy = "To train a new head on these weights, name them in model.pretrained."
    if known and labels != known:
        raise UserError(
            f"{saved.folder} was trained for the classes {known}, not {labels}. {remedy}"
        )
    if count not in (None, len(labels)):
        message = f"is {count}, but there are {len(labels)} classes ({labels})."
        raise config.error("model.num_labels", f"{message} {remedy}" if known else message)
    return labels


def _check_agreement(
    config: Config, first: Reader, reader: Reader, saved: SavedModel, assets: Assets
) -> None:
    """A score means nothing if its rows were encoded differently."""
    own, lead = reader.options.config, first.options.config
    prefix = f"dataset_reader.{reader.name}.config"
    ours, theirs = (vars(TokenizerChoice.of(each)) for each in (own, lead))
    key = next((key for key in ours if ours[key] != theirs[key]), None)
    if (
        key
        and len({saved.tokenizer(TokenizerChoice(**it)).fingerprint for it in (ours, theirs)}) > 1
    ):
        raise config.error(f"{prefix}.{key}", f"gives another tokenizer than {first.name}'s.")
    if getattr(own, "chat_template", None) != getattr(lead, "chat_template", None):
        raise config.error(f"{prefix}.chat_template", f"differs from {first.name}'s.")
    if reader.find_labels(None, assets.labels) != assets.labels:
        raise config.error(f"{prefix}.label_map", f"gives other classes than {assets.labels}.")
