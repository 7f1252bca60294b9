"""Auditing a config's data: rows that repeat or leak between splits, and likely wrong labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wenxin_appzoo.api.inputs import find_inputs
from wenxin_appzoo.api.preparing import check_settings, load_data
from wenxin_appzoo.auditing.cautions import cautions, more_training
from wenxin_appzoo.auditing.files import FOLDER, NAMES, RANKING, labels_of, write_rows
from wenxin_appzoo.auditing.folds import plan_folds, read_folds
from wenxin_appzoo.auditing.ranking import rank
from wenxin_appzoo.auditing.repeats import list_repeats
from wenxin_appzoo.checkpoints.run_layout import claimed
from wenxin_appzoo.common.config.sources import ConfigSource
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log, show_progress
from wenxin_appzoo.common.signals import stoppable
from wenxin_appzoo.config import Config, load_config
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.output_files import is_taken
from wenxin_appzoo.models.choices import Choices
from wenxin_appzoo.reports.data_check import Split

_ROWS_IN_SUMMARY = 10


@stoppable()
def audit(
    config: ConfigSource,
    overrides: Sequence[str] = (),
    *,
    folds: int | None = None,
    train: bool = True,
) -> dict[str, Any]:
    """Write `audit.csv` and the lists of repeated rows to `output_path`, and return a summary.

    Without `train`, or for a task whose labels cannot be ranked, only the lists are written.
    """
    show_progress()
    if launched_processes() > 1:
        raise UserError("An audit trains its folds one by one. Start it without fleetrun.")
    grid = read_folds(config, overrides, folds)
    whole = load_config(grid.config, (), "check")
    _check(whole)
    inputs, run = find_inputs(whole, resume=False, weights=False), Path(whole.trainer.output_path)
    data = load_data(whole, inputs)
    splits = {phase: Split(inputs.readers[phase], it.from_data_path) for phase, it in data.items()}
    with claimed(run / FOLDER):
        summary: dict[str, Any] = {"lists": list_repeats(splits, inputs.assets, run), "notes": []}
        choices = inputs.model.choices
        if choices is None or not _names_classes(splits["train"], choices, inputs.assets):
            note = (
                f"The labels of this {inputs.model.type} are not ranked, so there is no {RANKING}. "
                "That needs a class for each row, label or word, which the Reader's `answers` name."
            )
            return summary | {"notes": [note]}
        if not train:
            return summary
        planned = plan_folds(grid, run / FOLDER, inputs)
        notes = list(cautions(whole, inputs, planned))
        for note in notes:  # Now, while the user can still save the wait.
            log.warning(note)
        ranking = rank(planned, choices, inputs.assets, more_training(whole, inputs))
        write_rows(run / RANKING, list(ranking.rows[0]), ranking.rows)
    if not inputs.first_reader.unchanged():
        notes.append("The data has changed meanwhile. Lines and labels are as they were before.")
    return summary | {
        "ranking": str(run / RANKING),
        "rows": len(ranking.rows),
        "folds": len(planned),
        "accuracy": ranking.accuracy,
        "likely_wrong": None if ranking.weakness else ranking.likely_wrong,
        "first_rows": ranking.rows[:_ROWS_IN_SUMMARY],
        "notes": notes + [ranking.weakness] * bool(ranking.weakness),
    }


def _check(config: Config) -> None:
    if config.only_predicts or "train" not in config.phases():
        message = "an audit is of training data. Name a config that trains on it."
        raise config.error("dataset_reader.train_reader", message)
    check_settings(config)
    for path in (Path(config.trainer.output_path, name) for name in NAMES):
        if is_taken(path, config.own_files()):
            message = f"{path} would be written among the data. Choose another folder."
            raise config.error("trainer.output_path", message)


def _names_classes(split: Split, choices: Choices, assets: Assets) -> bool:
    """A user's Model may derive from a classifier, and learn something else."""
    examples = split.examples
    has_ids = choices.column in examples.names and examples[choices.column].dtype.kind == "i"
    return has_ids and next(labels_of(split.reader, examples, assets), None) is not None
