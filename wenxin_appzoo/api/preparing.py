"""A run's data, and what it refuses before its first step. `wenxin check` does the same."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from wenxin_appzoo.checkpoints.run_layout import STATE_FILE
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.extras import TRACKERS, install_command, is_installed
from wenxin_appzoo.common.files import read_json, why_unwritable
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import CALLBACKS
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.labels import UnknownLabels
from wenxin_appzoo.data.mixing import dataset_losses
from wenxin_appzoo.models.metric_names import metric_names, require_metric
from wenxin_appzoo.models.model_options import Inputs, has_user_code
from wenxin_appzoo.parallel.layout import settled
from wenxin_appzoo.parallel.options import Parallel
from wenxin_appzoo.reports.sections import SECTIONS

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model


def check_settings(config: Config) -> None:
    """What needs neither data nor weights."""
    trainer = config.trainer
    if trainer.writes and (why := why_unwritable(Path(trainer.output_path))):
        raise config.error("trainer.output_path", f"{why} Choose another folder.")
    types = [callback.type for callback in trainer.callbacks]
    if odd := [name for name in types if CALLBACKS.is_built_in(name) or types.count(name) > 1]:
        raise UserError(
            f"trainer.callbacks: {odd[0]} is listed twice, or is built in and so runs wherever it "
            "applies. Remove it. trainer.report_to chooses the loggers."
        )
    if trainer.is_do_train:
        _check_loggers(config)


def layout_of(config: Config, inputs: Inputs) -> Parallel:
    """A run that does not train may be started on fewer ranks than its config trains on."""
    ranks, network = launched_processes(), inputs.model.configure_network(inputs.saved.network)
    stated = settled(config.trainer.parallel, network)[0]  # What the network rules out is reported.
    if not stated.strict and stated.cp_size > 1 and _began_without_cp(config, inputs, ranks):
        config.note_unused({"trainer.parallel.cp_size": "the resumed run has no ranks to spare"})
        stated = replace(stated, cp_size=1)
    layout, unused = settled(stated, network, ranks)
    if ranks % layout.replica_size or ranks % (layout.ep_size * layout.pp_size):
        tp_size = 1 if ranks % layout.tp_size else layout.tp_size
        effect = "only its tp_size applies" if tp_size > 1 else "each holds the whole model"
        log.info(f"trainer.parallel does not fit these processes, so {effect}.")
        return Parallel(tp_size=tp_size)
    config.note_unused({f"trainer.parallel.{key}": why for key, why in unused.items()})
    return layout


def _began_without_cp(config: Config, inputs: Inputs, ranks: int) -> bool:
    """A release that ignored ERNIEKit's key made replicas of those ranks."""
    if not (inputs.resumed and config.trainer.is_do_train):
        return False
    trainer, batch_size = config.trainer, inputs.readers["train"].options.config.batch_size
    replicas = ranks // (trainer.parallel.tp_size * trainer.parallel.pp_size)
    began = read_json(inputs.resumed / STATE_FILE)["course"].get("global batch size")
    return began == batch_size * trainer.gradient_accumulation_steps * replicas


def _check_loggers(config: Config) -> None:
    key, names = "trainer.event_files", config.trainer.event_files
    for name in TRACKERS:
        if name in names and not is_installed(name):
            raise config.error(key, f"{name} is not installed. Run: {install_command(name)}.")
    if (
        "swanlab" in names
        and config.trainer.swanlab.mode == "local"
        and not is_installed("swanboard")
    ):
        remedy = 'Run: pip install "swanlab[dashboard]", or choose offline.'
        raise config.error("trainer.swanlab.mode", f"local needs swanboard. {remedy}")
    if config.get(key) and "visualdl" in names and not is_installed("visualdl"):
        log.warning(
            "VisualDL is not installed, so TensorBoard's files are written in its place. For its "
            f"own, run: {install_command('visualdl')}."
        )


def load_data(config: Config, inputs: Inputs) -> dict[str, Examples]:
    """By phase."""
    model, trainer = inputs.model, config.trainer
    if model.lora and not (inputs.trained or model.pretrained):
        raise UserError("model.lora needs weights to adapt. Name them in model.pretrained.")
    try:
        data = {phase: inputs.readers[phase].load(inputs.assets) for phase in config.phases()}
    except UnknownLabels as error:
        raise UserError(f"{error} {_how_to_add_classes(config, inputs)}") from None
    for examples in data.values():
        inputs.assets.require_fit(examples)
    model.check_data(config, inputs, data)
    if trainer.best_metric and "train" in data and not has_own_metrics(config, inputs):
        network = model.configure_network(inputs.saved.network)
        names = metric_names(model, network, inputs.assets.labels, data["dev"])
        scored = [it.metric for it in (*model.reward_scorers, *trainer.scorers)]
        names += [*scored, "truncated"] if scored else []
        if model.on_policy:
            names = ["reward", *scored, "truncated"]
        else:
            names += dataset_losses(data["dev"], inputs.readers["dev"].options.config).values()
        require_metric(trainer.best_metric, names)
    return data


def has_own_metrics(config: Config, inputs: Inputs) -> bool:
    """A user's class shows its metrics only when it runs."""
    return has_user_code(inputs.model, config.trainer.type) or bool(config.trainer.callbacks)


def check_model(model: "Model") -> None:
    if unknown := set(model.report_sections) - SECTIONS.keys():
        raise UserError(f"report_sections: '{min(unknown)}' is not one of: {', '.join(SECTIONS)}.")


def _how_to_add_classes(config: Config, inputs: Inputs) -> str:
    trainer, folder = config.trainer, inputs.saved.folder
    count = ", and remove model.num_labels" * bool(config.get("model.num_labels"))
    if not (inputs.trained and inputs.saved.labels):
        return f"To add a class, list them all in train_reader's config.label_map{count}."
    loads = [f"trainer.{k}" for k in ("load_parameters", "load_checkpoint") if getattr(trainer, k)]
    instead = f", remove {loads[0]}" if loads and trainer.is_do_train else ""
    return (
        f"The classes of {folder} are fixed. To train a new head for others, name that folder in "
        f"model.pretrained{instead}{count}."
    )
