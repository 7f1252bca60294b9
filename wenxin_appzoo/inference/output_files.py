"""A file of predictions, a row for each input row, in the form that its name asks for."""

import csv
import json
from collections.abc import Callable, Collection, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.run_layout import belongs_to_run
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.extras import install_command
from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.inference.tables import write_table
from wenxin_appzoo.inference.tables.xlsx import TooLarge, require_fit

Prediction = dict[str, Any]
_ONE_LINE = str.maketrans("\t\n\r", "   ")
_ALWAYS_TABLES = (".xlsx", ".parquet")
_NOT_WRITTEN = {
    **dict.fromkeys((".xls", ".xlsm", ".xlsb", ".ods", ".et", ".numbers"), ".xlsx"),
    **dict.fromkeys((".arrow", ".feather", ".pq", ".pkl", ".pickle", ".npy", ".npz"), ".parquet"),
    **dict.fromkeys((".gz", ".zip", ".bz2", ".xz", ".zst", ".7z"), ".csv"),
}


def is_table(path: Path, layout: str | None) -> bool:
    return layout == "table" or path.suffix.lower() in _ALWAYS_TABLES


def is_text_file(path: Path, layout: str | None) -> bool:
    return not is_table(path, layout) and path.suffix.lower() not in (".jsonl", ".json", ".csv")


def repeats_rows(path: Path, layout: str | None) -> bool:
    """Otherwise only its place pairs a prediction with its row."""
    return is_table(path, layout) or path.suffix.lower() not in (".jsonl", ".json", ".npy")


def is_taken(path: Path, others: Iterable[str | Path]) -> bool:
    """Whether it is a folder, a file that a run keeps, one of `others`, or in one of them."""
    path, taken = path.resolve(), {Path(other).resolve() for other in others}
    return path.is_dir() or path in taken or path.parent in taken or belongs_to_run(path)


def require_writable(path: Path, reader: Reader | None = None, own: Collection[str] = ()) -> None:
    """Refuse a format that is not written, or with `reader`, one that cannot hold its rows.

    `own` are the suffixes that the Inference writes by itself.
    """
    suffix = path.suffix.lower()
    if suffix not in own and (other := _NOT_WRITTEN.get(suffix)):
        raise UserError(f"{path}: {suffix} files are not written. End the name with {other}.")
    if suffix == ".parquet" and not find_spec("pyarrow"):
        raise UserError(
            f"{path}: Parquet files need pyarrow. Install with: {install_command('parquet')}."
        )
    if suffix == ".xlsx" and reader:
        try:
            require_fit(reader.used_records())
        except TooLarge as error:
            raise UserError(
                f"{path} cannot be written: {error}. End the name with .csv or .parquet."
            ) from None


def write_predictions(
    path: Path, rows: Iterable[tuple[Record, Prediction]], as_text: Callable[[Prediction], str]
) -> None:
    """In the layout that a file has unless `inference.layout` is set."""
    if is_table(path, None):
        write_table(path, rows)
        return
    suffix = path.suffix.lower()
    with atomic_text(path) as file:
        table = csv.writer(file)
        for index, (record, prediction) in enumerate(rows):
            if suffix in (".jsonl", ".json"):
                print(json.dumps(prediction, ensure_ascii=False), file=file)
            elif suffix == ".csv":
                if index == 0:
                    file.write("\ufeff")  # Or Excel takes it for the local code page.
                    inputs = (f"input_{number}" for number in range(1, len(record.cells) + 1))
                    table.writerow([*prediction, *inputs])
                table.writerow(map(_as_cell, [*prediction.values(), *record.cells]))
            else:
                cells = [str(_flat(cell)).translate(_ONE_LINE) for cell in record.cells]
                print(*cells, as_text(prediction), sep="\t", file=file)


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _as_cell(value: Any) -> Any:
    """A spreadsheet would run a text that begins like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else _flat(value)
