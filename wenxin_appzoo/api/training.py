"""A training, evaluation or conversion run, from checked config to files."""

from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.exporting import export_run
from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.api.out_of_memory import with_advice_on_memory
from wenxin_appzoo.api.preparing import check_model, check_settings, layout_of, load_data
from wenxin_appzoo.api.reporting import report_inputs, report_results
from wenxin_appzoo.api.scoring import load_prompts
from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.run_layout import claimed
from wenxin_appzoo.common.device_memory import explained
from wenxin_appzoo.common.launch import is_first_rank
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import TRAINERS, user_types
from wenxin_appzoo.common.runtime import load_paddle, set_up_device
from wenxin_appzoo.common.signals import stoppable
from wenxin_appzoo.common.threads import only_run, turn
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.models.model_options import Inputs, has_user_code
from wenxin_appzoo.parallel.watchdog import watched

if TYPE_CHECKING:
    from wenxin_appzoo.parallel.ranks import Ranks
    from wenxin_appzoo.training.trainer import Trainer

Data = dict[str, Examples]  # By phase.


@stoppable()
def run_trainer(config: Config, *, resume: bool) -> dict[str, Any]:
    options = config.trainer
    # An evaluation only adds a folder of its own, so it may look at a live run.
    writes = options.writes and is_first_rank()
    with only_run(), watched(options.parallel.timeout, resumable=options.is_do_train):
        check_settings(config)
        with claimed(Path(options.output_path)) if writes else nullcontext():
            return with_advice_on_memory(lambda: _run(config, resume, options.exports), config)


def _run(config: Config, resume: bool, exports: bool) -> dict[str, Any]:
    inputs = find_inputs(config, resume)
    data = load_data(config, inputs)
    inputs = replace(inputs, model=inputs.model.fit_to_data(config, data))
    return _run_on(data, load_prompts(config, inputs, data), config, inputs, exports)


@turn()
def _run_on(
    data: Data, prompts: Data, config: Config, inputs: Inputs, exports: bool
) -> dict[str, Any]:
    if "train" in data:
        data["train"] = inputs.model.prepare_data(config, inputs)(data["train"])
    trainer = build_trainer(config, inputs, data, prompts)
    if config.trainer.is_do_train:
        summary = _train(trainer, config, inputs)
    else:
        summary = _evaluate(trainer, config, inputs) if data else {}
    if exports:
        with explained("in the export", "Use `wenxin export`, with PADDLE_PLACE_TYPE=cpu."):
            export_run(trainer, inputs)
    return summary


def build_trainer(
    config: Config, inputs: Inputs, data: Data, prompts: Data, ranks: "Ranks | None" = None
) -> "Trainer":
    options, saved = config.trainer, inputs.saved
    layout = layout_of(config, inputs)
    device = set_up_device(options.PADDLE_PLACE_TYPE, options.thread_num)
    from wenxin_appzoo.models.loading import build_model
    from wenxin_appzoo.models.precision import training_precision
    from wenxin_appzoo.parallel.ranks import join_ranks
    from wenxin_appzoo.training.job import Job
    from wenxin_appzoo.training.state import State

    ranks = ranks or join_ranks(device, layout)
    state = State.of(inputs.resumed if options.is_do_train else saved.folder)
    user_code = has_user_code(inputs.model, options.type)
    precision = training_precision(
        options.precision, device, state.precision if state else None, user_code
    )
    log.info(f"Running on {device} in {precision}, in {ranks.size} process(es).")
    load_paddle().seed(options.random_seed)
    model, parallel = build_model(
        inputs.model,
        saved,
        inputs.assets,
        ranks,
        new_head=not inputs.trained,
        precision=precision,
        trainer=options.type,
        has_callbacks=bool(options.callbacks),
    )
    check_model(model)
    earlier = saved.manifest if inputs.trained else None
    reader = earlier.reader if earlier and "train" not in data else inputs.first_reader.settings()
    manifest = Manifest(
        step=earlier.step if earlier else 0,
        model=model.settings(),
        reader=reader,
        inference={"type": model.inference_type},
        generates=model.generates,
        labels=list(inputs.assets.labels.names),
        base=model.base,
    )
    named = manifest.model, reader, manifest.inference, model.config.to_json()["model_type"]
    manifest = replace(manifest, user_types=user_types(named))
    batching = {phase: inputs.readers[phase].options.config for phase in data}
    return TRAINERS.find(options.type)(
        options, Job(model, manifest, data, batching, parallel, device, options, prompts)
    )


def _train(trainer: "Trainer", config: Config, inputs: Inputs) -> dict[str, Any]:
    from wenxin_appzoo.training.saving import require_same_step, require_shared_folder

    trainer.prepare(inputs.resumed)
    require_same_step(trainer.state.step, trainer.ranks)
    # Also a barrier: all ranks have read their weights, which may be about to move.
    require_shared_folder(trainer.folder.path, trainer.ranks)
    folder = trainer.folder
    if trainer.ranks.is_main:
        if inputs.resumed:
            folder.resume(inputs.resumed, trainer.state)
            folder.prune(trainer.state, config.trainer.save_total_limit)
        else:
            folder.start()
        report_inputs(folder.path, config, inputs)
    trainer.train()
    return report_results(trainer, inputs, folder.path if trainer.ranks.is_main else None)


def _evaluate(trainer: "Trainer", config: Config, inputs: Inputs) -> dict[str, Any]:
    from wenxin_appzoo.training.monitor import Monitor

    trainer.prepare_callbacks(inputs.saved.folder, None, 0)
    place = trainer.folder.place_for_evaluation() if trainer.ranks.is_main else None
    if place:
        report_inputs(place, config, inputs)
    with closing(Monitor(place, trainer.callbacks.values(), 0, 0)) as monitor:
        trainer.evaluate(monitor)
    return report_results(trainer, inputs, place)
