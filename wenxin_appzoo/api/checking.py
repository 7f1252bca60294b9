"""All that a config's run would do before its first step, but for loading weights."""

import math
import os
from importlib.metadata import packages_distributions
from pathlib import Path

from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.api.prediction import check_output, load_items, prepare_prediction
from wenxin_appzoo.api.preparing import check_model, check_settings, has_own_metrics, load_data
from wenxin_appzoo.api.scoring import load_prompts
from wenxin_appzoo.checkpoints.run_layout import STATE_FILE
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.checkpoints.weights import find_tensors
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import INFERENCES, MODELS, READERS
from wenxin_appzoo.common.runtime import load_paddle, set_up_device
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.config import Config
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.tables import data_exists
from wenxin_appzoo.inference.options import check_num_labels
from wenxin_appzoo.inference.output_files import require_writable
from wenxin_appzoo.models.model_options import Inputs
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.reports.data_check import Split, describe


def check_data(config: Config) -> str:
    if config.only_predicts:
        prediction = prepare_prediction(config, weights=False)
        split = Split(prediction.reader, load_items(config, prediction))
        _check_device(prediction.options.PADDLE_PLACE_TYPE)
        return describe({"predict_reader": split}, prediction.assets)

    check_settings(config)
    inputs = find_inputs(config, resume=config.resumes_by_itself(), weights=False)
    data = load_data(config, inputs)
    load_prompts(config, inputs, data)
    if "train" in data:
        inputs.model.prepare_data(config, inputs)
    _check_tensors(inputs.saved, inputs.model.configure_network(inputs.saved.network))
    _check_device(config.trainer.PADDLE_PLACE_TYPE, config.trainer.precision)
    only_scores = inputs.model.generates and not config.trainer.is_do_train
    if inputs.resumed or only_scores or not MODELS.is_built_in(inputs.model.type):
        _check_with_model(config, inputs, data)
    if config.trainer.best_metric and has_own_metrics(config, inputs):
        log.info("With classes of your own, trainer.best_metric is checked as the run starts.")

    data |= {
        phase: it.load(inputs.assets) for phase, it in inputs.readers.items() if phase not in data
    }
    splits = {
        it.name: Split(it, data[phase].from_data_path) for phase, it in inputs.readers.items()
    }
    splits |= _rows_to_predict(config, inputs)
    splits |= {name: Split(it, it.load(inputs.assets)) for name, it in inputs.extra_readers.items()}
    return describe(splits, inputs.assets)


def _rows_to_predict(config: Config, inputs: Inputs) -> dict[str, Split]:
    """For the model that is yet to be trained."""
    if not (config.get("dataset_reader.predict_reader") and inputs.readers):
        return {}
    options = config.reader("predict_reader", inputs.first_reader.settings())
    if missing := [path for path in options.config.paths() if not data_exists(path)]:
        log.warning(f"predict_reader is not checked: {missing[0]} does not exist.")
        return {}
    inference = INFERENCES.options_of(inputs.model.inference_type or INFERENCES.default)
    check_output(config, inference)
    check_num_labels(config.get("inference.num_labels"), inputs.assets.labels, "the model")
    reader = READERS.find(options.type)(options, "predict_reader")
    inputs.assets.require_fit(examples := reader.load(inputs.assets))
    output = Path(config.get("inference.output_path") or "")
    require_writable(output, reader, inference.own_suffixes)
    return {reader.name: Split(reader, examples)}


def _check_tensors(saved: SavedModel, network: Network) -> None:
    """Another tool's file that is at hand must have every tensor. Only vectors are read."""
    if saved.manifest or saved.base or saved.hub_name or saved.weights is None:
        return
    if saved.weights.is_dir() and not any(map(_may_be_weights, saved.weights.iterdir())):
        log.warning(f"{saved.weights} seems to hold no weights, and a run will need them.")
        return
    stored = saved.network.params.items()
    shapes = {name: spec.shape for name, spec in stored if name in network.params}
    loaders = find_tensors(shapes, saved.tensors().as_stored(), network.namings, saved.weights)
    for name in (name for name, shape in shapes.items() if len(shape) == 1):
        loaders[name]()


def _may_be_weights(path: Path) -> bool:
    return path.suffix in (".safetensors", ".pdparams", ".bin") or path.name == "params"


def _check_device(stated: str | None, precision: str = "auto") -> None:
    """Only Paddle knows its devices. A build for the CPU takes `gpu` as `cpu`."""
    device = stated or os.environ.get("PADDLE_PLACE_TYPE") or "cpu"
    if device == "gpu" and "paddlepaddle-gpu" not in packages_distributions().get("paddle", ()):
        return
    if device != "cpu":
        with turn():
            device = set_up_device(device)
        from wenxin_appzoo.models.precision import training_precision

        training_precision(precision, device)


@turn()
def _check_with_model(config: Config, inputs: Inputs, data: dict[str, Examples]) -> None:
    """What only the Model's class can say. It is built without memory."""
    options, trainer = inputs.model, config.trainer
    with load_paddle().LazyGuard():
        network = options.configure_network(inputs.saved.network)
        model = MODELS.find(options.type)(options, network, inputs.assets)
    from wenxin_appzoo.parallel.pipeline import require_stages
    from wenxin_appzoo.training.callbacks.reference import saved_scores
    from wenxin_appzoo.training.job import limit_evaluation
    from wenxin_appzoo.training.plans import plan_updates
    from wenxin_appzoo.training.signature import best_metric_of, resume_signature
    from wenxin_appzoo.training.state import State

    check_model(model)
    if trainer.parallel.pp_size > 1 and trainer.is_do_train:
        require_stages(model)
    batching = {phase: inputs.readers[phase].options.config for phase in data}
    data, plan, steps = limit_evaluation(data, batching, trainer.max_eval_batches), None, 0
    if inputs.resumed:
        plan, steps = plan_updates(
            trainer, data["train"], batching["train"], _replicas(config), options.updates_per_batch
        )
        fingerprints = {phase: examples.fingerprint() for phase, examples in data.items()}
        metric = best_metric_of(trainer, model, data)
        course = resume_signature(trainer, model, plan, steps, fingerprints, metric)
        if course.get("teacher") or not MODELS.is_built_in(options.type):
            del course["training data"], course["number of steps"]  # `prepare_data` decides them.
        try:
            state = State.read(inputs.resumed / STATE_FILE)
            state.continued(course, inputs.resumed, trainer.allow_changes)
        except UserError as error:
            ranks = " For a run under fleetrun, give this check trainer.parallel.dp_size."
            raise UserError(f"{error}{ranks * ('global batch size' in str(error))}") from None
    folder = inputs.resumed if trainer.is_do_train else inputs.saved.folder
    if folder and model.needs_reference:
        for phase, examples in data.items():
            saved_scores(folder, phase, examples, plan, steps)


def _replicas(config: Config) -> int:
    layout = config.trainer.parallel
    return layout.dp_size or math.ceil(launched_processes() / layout.replica_size)
