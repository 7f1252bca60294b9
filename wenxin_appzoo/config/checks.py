"""Faults that lie between keys, or in what a command needs, and so escape the schema."""

import math
from pathlib import Path

from wenxin_appzoo.common.config.block import Block, Findings, Origin
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.data.tables import data_exists


def phases_of(block: Block) -> list[str]:
    """Those of `train`, `dev` and `test` that run."""
    trainer, readers = block.peek("trainer"), block.peek("dataset_reader")
    scored = [p for p in ("dev", "test") if trainer.get(f"is_eval_{p}", f"{p}_reader" in readers)]
    return ["train", *scored] if trainer.get("is_do_train", True) else scored


def only_predicts(block: Block) -> bool:
    return list(block.peek("dataset_reader")) == ["predict_reader"]


def data_paths(block: Block, name: str) -> list[tuple[str, Origin]]:
    config = block.peek("dataset_reader").peek(name).peek("config")
    stated = config.get("data_path")
    entries = stated if isinstance(stated, list) else [stated]
    paths = [entry.get("path") if isinstance(entry, Block) else entry for entry in entries]
    return [(path, config.where("data_path")) for path in paths if isinstance(path, str)]


def check_for_training(block: Block, findings: Findings) -> None:
    trainer, model, phases = block.peek("trainer"), block.peek("model"), phases_of(block)
    for phase in phases:
        _check_reader(block, f"{phase}_reader", findings)
    if not phases and not trainer.get("save_inference_model"):
        findings.error(block.origin, "nothing to do: add a dev_reader or test_reader to evaluate.")
    if "load_parameters" in trainer and "load_checkpoint" in trainer:
        findings.error(trainer.where("load_checkpoint"), "set this or load_parameters, not both.")
    if "dev" not in phases and ("train" in phases or trainer.get("save_inference_model")):
        _refuse_dev_fit(model, findings)
    if "train" not in phases:
        return
    loads = {"load_parameters", "load_checkpoint"} & trainer.keys()
    named = loads or {"pretrained", "config_path"} & model.keys()
    kind = model.get("type", MODELS.default)
    if not (named or findings.errors) and MODELS.options_of(kind).needs_weights:
        findings.error(model.origin, "name the model to start from in 'pretrained'.")
    for key in ("early_stopping_patience", "best_metric", "greater_is_better"):
        if key in trainer and "dev" not in phases:
            findings.error(trainer.where(key), "this needs a dev_reader, with is_eval_dev on.")
        elif key in trainer and trainer.get("keep_best") is False:
            findings.error(trainer.where(key), "this needs keep_best, which is off.")


def check_launch(block: Block, findings: Findings) -> None:
    parallel, launched = block.peek("trainer").peek("parallel"), launched_processes()
    if "train" not in phases_of(block) or findings.errors:
        return
    keys, is_strict = ("dp_size", "tp_size", "cp_size", "pp_size"), parallel.get("strict", True)
    sizes = {key: parallel[key] for key in keys if key in parallel}
    if not is_strict and launched % math.prod(sizes.values()):
        sizes.pop("cp_size", None)
    needed = math.prod(sizes.values())
    if launched != needed and ("dp_size" in sizes or launched % needed):
        stated = " x ".join(f"{key} {size}" for key, size in sizes.items())
        findings.error(
            parallel.where(next(iter(sizes))),
            f"{stated} needs {needed} ranks, but {launched} process(es) were started. Launch with "
            f"`fleetrun --nproc_per_node {needed}`, or take the layout that `wenxin plan --devices "
            f"{launched}` proposes.",
        )
    elif is_strict and (stage := launched // parallel.get("pp_size", 1)) % parallel.get(
        "ep_size", 1
    ):
        size = parallel["ep_size"]
        findings.error(
            parallel.where("ep_size"),
            f"{size} does not divide the {stage} rank(s) of a stage. Launch "
            f"{launched // stage * math.lcm(stage, size)} ranks, or use {math.gcd(stage, size)}.",
        )


def check_for_inference(block: Block, findings: Findings) -> None:
    _check_reader(block, "predict_reader", findings)
    inference = block.peek("inference")
    if "inference_model_path" not in inference and "trainer" not in block and not findings.errors:
        findings.error(inference.origin, "name the model in 'inference_model_path'.")


def check_for_planning(block: Block, findings: Findings) -> None:
    """The data need not exist yet."""
    if "train_reader" not in block.peek("dataset_reader") or "train" not in phases_of(block):
        findings.error(block.origin, "a plan is for training: it needs a train_reader in use.")


def _refuse_dev_fit(model: Block, findings: Findings) -> None:
    if (kind := model.get("type", MODELS.default)) not in MODELS.names:
        return
    for key in filter(model.get, MODELS.options_of(kind).dev_fit_keys):
        findings.error(
            model.where(key),
            "this is fitted on dev data. Set validation_split to 0.1 in train_reader's config, or "
            "add a dev_reader; and leave is_eval_dev on.",
        )


def _check_fold(reader: Block, findings: Findings) -> None:
    fold = reader.peek("config").peek("fold")
    count, held_out = fold.get("count"), fold.get("held_out")
    if isinstance(count, int) and isinstance(held_out, int) and held_out > count:
        findings.error(fold.where("held_out"), f"must be at most the count of folds, {count}.")
    if fold and reader.get("type") == "PretrainReader":
        message = "a corpus's rows run across documents, so it has no folds. Use config.split."
        findings.error(fold.origin, message)


def _check_validation_split(reader: Block, findings: Findings) -> None:
    config = reader.peek("config")
    if not isinstance(size := config.get("validation_split"), int | float):
        return
    origin = config.where("validation_split")
    if size > 1 and size % 1:
        findings.error(origin, "must be a share below 1, or a whole number of rows.")
    elif "fold" in config:
        findings.error(origin, "set this or fold, not both.")
    elif reader.get("type") == "PretrainReader":
        findings.error(origin, "a corpus is split by documents. Use config.split, as in [99, 1].")


def _check_reader(block: Block, name: str, findings: Findings) -> None:
    readers = block.peek("dataset_reader")
    if name not in readers:
        findings.error(readers.origin, f"the key '{name}' is missing.")
    _check_fold(readers.peek(name), findings)
    if readers.peek(name).get("type") == "PretrainReader":
        reason = "a long document goes on in the next row"
        findings.ignore(readers.peek(name).peek("config"), "overflow", reason)
    _check_validation_split(readers.peek(name), findings)
    for path, origin in data_paths(block, name):
        if not data_exists(path):
            findings.error(
                origin, f"'{path}' does not exist. Relative paths start at {Path.cwd()}."
            )
