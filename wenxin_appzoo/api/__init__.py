"""train, evaluate, export, load: config to objects, in one explicit order.

Each function checks its config first, then opens data, and only then imports Paddle, so that a
mistake costs no wait. That is the reason for the imports inside functions in this package.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.common.config.sources import ConfigSource
from wenxin_appzoo.common.log import show_progress
from wenxin_appzoo.common.signals import stoppable
from wenxin_appzoo.config import load_config
from wenxin_appzoo.inference.options import SHARD_GB
from wenxin_appzoo.parallel.watchdog import watched

if TYPE_CHECKING:
    from wenxin_appzoo.data.tokenizers import Tokenizer
    from wenxin_appzoo.inference.inference import Inference

ModelName = str | os.PathLike[str]


@stoppable()
def train(
    config: ConfigSource, overrides: Sequence[str] = (), *, resume: bool = False
) -> dict[str, Any]:
    """Run a config, given as a path or a dict, and return what `summary.json` holds."""
    show_progress()
    checked = load_config(config, overrides, "train")
    from wenxin_appzoo.api.training import run_trainer

    return run_trainer(checked, resume=resume or checked.resumes_by_itself())


@stoppable()
def evaluate(config: ConfigSource, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Score a config's trained model. Returns the metrics under `dev` and `test`."""
    show_progress()
    checked = load_config(config, overrides, "eval")
    from wenxin_appzoo.api.training import run_trainer

    summary = run_trainer(checked, resume=False)
    return {phase: summary[phase] for phase in checked.phases()}


def check(config: ConfigSource, overrides: Sequence[str] = ()) -> str:
    """A description of a config's data, as its model would see it."""
    show_progress()
    checked = load_config(config, overrides, "check")
    from wenxin_appzoo.api.checking import check_data

    return check_data(checked)


def plan(
    config: ConfigSource, overrides: Sequence[str] = (), *, devices: int = 1, memory: float
) -> str:
    """A run's memory on each of `devices`, and a layout that fits in `memory` GB."""
    show_progress()
    checked = load_config(config, overrides, "plan")
    from wenxin_appzoo.api.planning import plan_memory

    return plan_memory(checked, devices, memory)


@stoppable()
def infer(
    config: ConfigSource, overrides: Sequence[str] = (), *, resume: bool = False
) -> Path | None:
    """Predict a config's `predict_reader`. Returns the output file, on the rank that wrote it.

    With `resume`, the rows that a stopped run had predicted are not predicted again.
    """
    show_progress()
    checked = load_config(config, overrides, "infer")
    from wenxin_appzoo.api.inferring import predict_file

    with watched(checked.trainer.parallel.timeout, resumable=True):
        return predict_file(checked, resume)


@stoppable()
def export(
    model: ModelName,
    to: ModelName,
    format: str | None = None,
    *,
    data: ModelName | None = None,
    max_shard_size: float = SHARD_GB,
    dtype: str = "auto",
) -> Path:
    """Write a trained model for deployment or other tools, checked on rows of `data`.

    `dtype` is `fp32`, `bf16` or `fp16`. `auto` is the run's `model.dtype`, or else fp32.
    The format `gguf` also has `q8_0`, `q4_k_m` and others, and falls back on `fp16`.
    """
    show_progress()
    from wenxin_appzoo.api.exporting import export_saved

    data_path = str(data) if data else None
    return export_saved(str(model), Path(to), format, data_path, max_shard_size, dtype)


@stoppable()
def load(model: ModelName, *, batch_size: int = 16, **options: Any) -> "Inference":
    """A model ready to `.predict` or `.generate`. `options` are keys of a config's `inference`."""
    show_progress()
    from wenxin_appzoo.api.prediction import prepare_model

    return prepare_model(os.fspath(model), batch_size, options).start()


def load_tokenizer(name: ModelName) -> "Tokenizer":
    """A model's tokenizer, without downloading or reading its weights."""
    show_progress()
    from wenxin_appzoo.checkpoints.saved import find_model
    from wenxin_appzoo.data.tokenizers import read_tokenizer

    saved = find_model(os.fspath(name), weights=False)
    is_its_file = saved.weights and saved.weights.suffix in (".txt", ".json", ".model")
    return read_tokenizer(saved.weights) if saved.weights and is_its_file else saved.tokenizer()
