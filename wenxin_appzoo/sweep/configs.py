"""From one setting of the grid, the config that trains on all the data, and those of its trials."""

import math
import os
from dataclasses import asdict
from pathlib import Path

from wenxin_appzoo.common.config.block import Block, ConfigError, Origin, adopt
from wenxin_appzoo.common.log import log
from wenxin_appzoo.config import translate_config
from wenxin_appzoo.config.checks import data_paths
from wenxin_appzoo.config.defaults import expand_home
from wenxin_appzoo.data.options import Fold
from wenxin_appzoo.data.tables import data_exists

_NEED_DEV_DATA = ("is_eval_dev", "best_metric", "early_stopping_patience")


def translated(stated: Block, folded: bool) -> Block:
    """In our spelling. Folds replace the dev data, so there it may be a mere placeholder."""
    stated = adopt(stated, stated.origin)
    readers = stated.peek("dataset_reader")
    if folded and isinstance(readers.get("dev_reader"), Block):
        config = readers["dev_reader"].open("config")
        config["data_path"] = config.get("data_path") or os.devnull
    return translate_config(stated, ())


def whole_config(setting: Block, folded: bool) -> Block:
    """What the winner trains with."""
    config = adopt(setting, setting.origin)
    if not folded:
        return config
    rows = config.peek("dataset_reader").peek("train_reader").peek("config")
    rows.pop("fold", None)
    dev, train = (_places(config, name) for name in ("dev_reader", "train_reader"))
    dev.discard(Path(os.devnull).resolve())
    if dev and dev.isdisjoint(train) and all(data_exists(str(path)) for path in dev):
        log.info("Trials are scored on their held-out folds; only the winner uses the dev data.")
        return config
    if "validation_split" in rows:
        config.peek("dataset_reader").peek("dev_reader").peek("config").pop("data_path", None)
        return config
    if dev:
        log.info("dev_reader's data is absent or is the training data, so the winner has none.")
    if "early_stopping_patience" in config.peek("trainer"):
        log.warning("The winner will have no dev data of its own, so it will not stop early.")
    config.peek("dataset_reader").pop("dev_reader", None)
    for key in _NEED_DEV_DATA:
        config.peek("trainer").pop(key, None)
    return config


def trial_config(
    setting: Block, fold: Fold | None, asked_at: Origin, folder: Path, keep_models: bool
) -> Block:
    config = adopt(setting, setting.origin)
    readers, trainer = config.open("dataset_reader"), config.open("trainer")
    _refuse_unsuited(trainer)
    for name in ("test_reader", "predict_reader"):
        readers.pop(name, None)
    for key in ("is_eval_dev", "resume", "allow_changes"):
        trainer.pop(key, None)
    trainer.update(output_path=str(folder), is_eval_test=False, keep_best=True)
    if "run_name" in trainer:
        trainer["run_name"] = f"{trainer['run_name']} ({folder})"
    if not keep_models:
        trainer.update(save_inference_model=False, save_total_limit=1)
    if fold:
        train = readers.open("train_reader").open("config")
        train.pop("validation_split", None)
        train.put("fold", adopt(asdict(fold), asked_at), asked_at)
        # The held-out rows lie in the training files, so only train_reader knows their layout.
        dev = readers.peek("dev_reader").peek("config")
        readers.pop("dev_reader", None)
        for key in ("batch_size", "in_tokens"):
            dev.move(key, readers.open("dev_reader").open("config"))
    return config


def _places(config: Block, reader: str) -> set[Path]:
    expanded = adopt(config, config.origin)
    expand_home(expanded)
    return {Path(path).resolve() for path, _ in data_paths(expanded, reader)}


def _refuse_unsuited(trainer: Block) -> None:
    parallel = trainer.peek("parallel")
    ranks = math.prod(parallel.get(key, 1) for key in ("dp_size", "tp_size", "cp_size", "pp_size"))
    ranks = max(ranks, parallel.get("ep_size", 1))
    if trainer.get("is_do_train") is False:
        raise ConfigError([(trainer.where("is_do_train"), "a sweep trains. Remove this key.")])
    if "load_checkpoint" in trainer:
        why = "continues one run with its own settings. To start trials there, use load_parameters."
        raise ConfigError([(trainer.where("load_checkpoint"), why)])
    if ranks > 1:
        why = f"needs {ranks} ranks, but each trial runs in one process. Add trainer.parallel=null."
        raise ConfigError([(trainer.where("parallel"), why)])
