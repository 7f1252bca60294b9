"""Questions from tables and JSON, which are known for multiple choice by their columns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from string import ascii_uppercase as LETTERS
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.text import require_whole_characters
from wenxin_appzoo.data.labels import label_key
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.data.tables import (
    Row,
    data_files,
    is_empty,
    read_rows,
    structured,
    without_blanks,
)

SPLIT = re.compile(r"(?:^|[-_.])(test|val|valid|validation|dev|train)(-[0-9]{5}-of-[0-9]{5})?$")
_OTHER_NAMES = {"问题": "question", "题目": "question", "答案": "answer", "options": "choices"}
_WITHOUT_HEADER = ("question", "a", "b", "c", "d", "answer")  # MMLU's own files.
_PASSAGES = ("context", "passage", "article", "材料")
_ROWS_SAMPLED = 8


@dataclass(frozen=True)
class Question:
    text: str
    choices: tuple[str, ...]
    answer: int
    subject: str  # As in the name of a published file. It may be empty.
    has_id: bool  # As C-Eval's have.
    path: Path
    line: int


def is_multiple_choice(path: Path, config: ReaderConfig) -> bool:
    return _rows(path, config) is not None


def read_questions(
    config: ReaderConfig, name: str = "dev_reader"
) -> tuple[list[Question], DataReport]:
    """Of a file, or of a folder with a file for each subject."""
    questions, report = [], DataReport()
    for path in data_files(config.data_path):
        if (rows := _rows(path, config)) is None:
            raise UserError(
                f"{path}:1: these are no multiple-choice questions. They need the columns "
                "question, A, B, ... and answer; or question, choices and answer."
            )
        for row in rows:
            try:
                questions.append(_question(row, path))
            except ValueError as error:
                report.skip(report.read, path, row.line, str(error), bad=True)
            report.read += 1
    report.used = len(questions)
    report.check_rows(name, config, predicting=False)
    return questions, report


def stem_of(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _subject_of(path: Path) -> str:
    """`anatomy.csv`, `anatomy_test.csv`, or a hub's `anatomy/test-00000-of-00001.parquet`."""
    if not (split := SPLIT.search(stem := stem_of(path))):
        return stem
    return stem[: split.start()] or (path.absolute().parent.name if split[2] else "")


def _rows(path: Path, config: ReaderConfig) -> Iterator[Row] | None:
    """With cells by their usual names. None for a file of another kind."""
    rows = without_blanks(read_rows(path, config))
    head = list(islice(rows, _ROWS_SAMPLED))
    if objects := [row.cells for row in head if isinstance(row.cells, dict) and row.cells]:
        if not any(_are_its_columns(list(map(_name, cells))) for cells in objects):
            return None
        return (
            Row(row.line, {_name(key): it for key, it in dict(row.cells).items()}, row.fault)
            for row in chain(head, rows)
        )
    for at, row in enumerate(head):
        if _are_its_columns(names := list(map(_name, row.cells))):
            if twice := [it for it in (*_WITHOUT_HEADER, "choices") if names.count(it) > 1]:
                raise UserError(f"{path}:{row.line}: two columns are '{twice[0]}'. Rename one.")
            return (_under(names, it) for it in chain(head[at + 1 :], rows))
    wide = [row for row in head if isinstance(row.cells, list) and row.width > 1]
    lettered = [row.width == 6 and _name(row.cells[5]) in _WITHOUT_HEADER[1:5] for row in wide]
    if 2 * sum(lettered) <= len(lettered):
        return None
    return (_under(_WITHOUT_HEADER, row) for row in chain(head, rows))


def _name(cell: Any) -> str:
    name = label_key(str(cell)).strip()
    return _OTHER_NAMES.get(name, name)


def _are_its_columns(names: Sequence[str]) -> bool:
    return "question" in names and ("choices" in names or {"a", "b"} <= set(names))


def _under(names: Sequence[str], row: Row) -> Row:
    used = {"question", "choices", "answer", *_PASSAGES, *LETTERS.lower()}
    faults = (why for at, why in row.cell_faults.items() if used.intersection(names[at : at + 1]))
    fault = row.fault or next(faults, None)
    if row.width > len(names):
        fault = fault or f"more than {len(names)} columns; put a cell with a separator in quotes"
    return Row(row.line, dict(zip(names, row.cells, strict=False)), fault)


def _question(row: Row, path: Path) -> Question:
    if row.fault:
        raise ValueError(row.fault)
    cells = row.cells
    if is_empty(cells.get("question")):
        raise ValueError("the question is empty; fill it in, or remove the row")
    text, choices = _text(cells["question"]).strip(), _choices(cells)
    passages = (_text(cells[it]).strip() for it in _PASSAGES if not is_empty(cells.get(it)))
    text = "\n".join([*passages, text])
    subject = _subject_of(path) if is_empty(cells.get("subject")) else _text(cells["subject"])
    answer = _answer(cells, choices)
    return Question(text, choices, answer, subject.strip(), "id" in cells, path, row.line)


def _choices(cells: Mapping[str, Any]) -> tuple[str, ...]:
    if "choices" in cells:
        if not isinstance(listed := structured(cells["choices"]), list):
            raise ValueError(f"'choices' is {listed!r:.40}; give a list of texts")
        listed = list(listed)
    else:
        listed = [cells[it] for it in takewhile(cells.__contains__, LETTERS.lower())]
    while listed and is_empty(listed[-1]):  # Some questions have fewer than others.
        listed.pop()
    if not 2 <= len(listed) <= len(LETTERS):
        raise ValueError(f"there are {len(listed)} choices; give from 2 to {len(LETTERS)}")
    if empty := [letter for letter, it in zip(LETTERS, listed, strict=False) if is_empty(it)]:
        raise ValueError(f"choice {empty[0]} is empty; fill it in")
    return tuple(map(_text, listed))


def _answer(cells: Mapping[str, Any], choices: Sequence[str]) -> int:
    """Under lettered columns a number is refused, since it may count from 0 or from 1."""
    if is_empty(stated := cells.get("answer")):
        raise ValueError("there is no answer; use a split that has them, such as C-Eval's val")
    count = len(choices)
    said, letters = label_key(str(stated)).strip().upper(), list(LETTERS[:count])
    if said in letters:
        return letters.index(said)
    places = list(map(str, range(count))) if "choices" in cells else []
    if (place := said.removesuffix(".0")) in places:
        if isinstance(stated, str) and place in choices and choices[int(place)] != place:
            raise ValueError(f"the answer {place!r} is both a choice and a place; give its letter")
        return int(place)
    or_place = f", or a place in 'choices' from 0 to {count - 1}" * bool(places)
    raise ValueError(
        f"the answer is {stated!r:.40}; give one letter from A to {letters[-1]}{or_place}"
    )


def _text(cell: Any) -> str:
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"{cell!r:.40} is no text; give a question or a choice as one")
    require_whole_characters(text := str(cell))
    return text
