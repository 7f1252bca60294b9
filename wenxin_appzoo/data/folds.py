"""Dealing a reader's rows into folds, for cross-validation."""

import heapq
import json
from hashlib import blake2b
from typing import TYPE_CHECKING

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.examples import Examples

if TYPE_CHECKING:
    from wenxin_appzoo.data.reader import Reader, Record


def rows_of_fold(reader: "Reader") -> np.ndarray:
    """For each record, whether it is this reader's: training has all but the held-out fold.

    Records are dealt as written, the skipped ones too, so that trials with other tokenizers or
    lengths are scored on the same rows.
    """
    config = reader.options.config
    digests = b"".join(_digest(reader, record) for record in reader.records())
    # The order of seeded digests is the shuffle, and does not depend on that of the file.
    _, group, sizes = np.unique(
        np.frombuffer(digests, "<u8"), return_inverse=True, return_counts=True
    )
    if len(sizes) < config.fold.count:
        raise UserError(
            f"{', '.join(config.paths())}: {len(sizes)} different row(s) cannot fill "
            f"{config.fold.count} folds. Ask for fewer folds, or add data."
        )
    held_out = _deal(sizes, config.fold.count)[group] == config.fold.held_out
    return ~held_out if reader.name == "train_reader" else held_out


def take_fold(reader: "Reader", examples: Examples, own: np.ndarray) -> Examples:
    """The examples of the records in `own`. The reader's report is narrowed to them."""
    config, report = reader.options.config, reader.report
    own = np.delete(own, [row["row"] for row in report.skipped_rows])
    if len(own) != len(examples):
        raise UserError(
            f"{reader.name} made {len(examples)} examples of {len(own)} rows, but folds need one "
            "for each row. Use a dev_reader with data of its own."
        )
    which = f"fold {config.fold.held_out} of {config.fold.count}"
    if not own.any():
        raise UserError(
            f"{', '.join(config.paths())}: {which} leaves {reader.name} only skipped rows. Ask "
            "for fewer folds, or correct those rows."
        )
    taken = examples.take(np.flatnonzero(own))
    log.info(f"{reader.name}: with {which} held out, it has {len(taken)} of those rows.")
    report.narrow(len(taken), len(taken["input_ids"]))
    return taken


def _digest(reader: "Reader", record: "Record") -> bytes:
    """Equal for rows with the same texts, though an id or a label may differ."""
    texts = [name for name in getattr(reader, "texts", ()) if name in record.values]
    names = texts or record.values.keys() - set(reader.report.unused_keys)
    content = [reader.options.config.fold.seed, {str(name): record.values[name] for name in names}]
    text = json.dumps(content, sort_keys=True, default=_plain)
    return blake2b(text.encode(), digest_size=8).digest()


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray) else str(value)  # `str` abridges arrays.


def _deal(sizes: np.ndarray, count: int) -> np.ndarray:
    """Each group's fold, from 1. The largest go first, each to the fold with the fewest rows."""
    folds = np.empty(len(sizes), np.int64)
    filled = [(0, number) for number in range(1, count + 1)]
    for group in np.argsort(-sizes, kind="stable").tolist():
        rows, number = filled[0]
        folds[group] = number
        heapq.heapreplace(filled, (rows + int(sizes[group]), number))
    return folds
