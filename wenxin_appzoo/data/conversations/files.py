"""The rows of one entry of `data_path`, under the names that the formats know."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.data.columns import describe_columns
from wenxin_appzoo.data.conversations.keys import Json, Reading, flag_of, plain
from wenxin_appzoo.data.conversations.names import (
    DIALOGUE_KEYS,
    KNOWN_KEYS,
    PROMPT_KEYS,
    REPLY_KEYS,
    check_columns,
    renaming,
    with_usual_names,
)
from wenxin_appzoo.data.conversations.segments import (
    KNOWLEDGE,
    as_exchange,
    item_as_exchange,
    source_columns,
)
from wenxin_appzoo.data.conversations.turns import are_messages
from wenxin_appzoo.data.frames import Frame
from wenxin_appzoo.data.options import ConversationConfig, ConversationSource, Source, Tags
from wenxin_appzoo.data.tables import (
    Row,
    data_files,
    is_empty,
    is_table,
    read_objects,
    read_rows,
    structured,
    without_blanks,
)

_ROWS_SAMPLED = 20
_OPENINGS = (*DIALOGUE_KEYS, *PROMPT_KEYS, "chosen")
_OPENS_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*(['"])(role|from|content|value)\1:(?=.*?['"](user|human|assistant|gpt)['"])""",
    re.DOTALL,
)
_TEXT_AFTER_LIST = re.compile(r"\}\s*\]\s*[^\s,}\])]")


class SourceFiles:
    """`sources` are the source columns, and `replies` the parts that a row to train on needs."""

    def __init__(
        self,
        source: Source,
        config: ConversationConfig,
        sources: Sequence[str],
        replies: Sequence[str],
        where: str,
        predicting: bool,
    ) -> None:
        self._predicting = predicting  # Only then may an `answer` be a part of the prompt.
        own = source if isinstance(source, ConversationSource) else ConversationSource(path="")
        self._source, self._config, self._sources, self._replies = source, config, sources, replies
        self._tags = own.tags or config.tags or Tags()
        self._columns = config.columns
        if own.columns is not None:
            self._columns = {k: v for k, v in config.columns.items() if v is None} | own.columns
        check_columns(self._columns, f"{where}.{'data_path' if own.columns else 'columns'}")
        self._named = [column for column in self._columns.values() if column is not None]
        self._left_out = {plain(name) for name, column in self._columns.items() if column is None}
        self._known = {*KNOWN_KEYS, KNOWLEDGE, *sources, *map(plain, self._named)}

    def reading(self) -> Reading:
        return Reading(self._tags, self._left_out, "\n" * self._config.newline_before_input)

    def rows(self) -> Iterator[tuple[Path, Row]]:
        rows = ((path, row) for path in data_files(self._source.path) for row in self._rows(path))
        return islice(rows, self._source.max_rows)

    def item(self, values: Json) -> Json:
        """A row that a program passes."""
        return item_as_exchange(self._renamed(Row(0, values)).cells, self._sources)

    def found_sources(self) -> Iterator[tuple[str, ...]]:
        """The source columns that each table has by its own header."""
        for path in data_files(self._source.path):
            row = next(self._written(path), None) if is_table(path) and path.is_file() else None
            if row and (header := self._renamed(row).header):
                yield tuple(source_columns(path, header, (), self._predicting))

    def rows_in(self, frame: Frame) -> list[Row]:
        """Of a table that a program passes, as of a sheet."""
        folded = replace(frame, names=[name.strip().casefold() for name in frame.names])
        header, path = Row(0, folded.names), Path("table")
        if missing := [name for name in self._sources if name not in folded.names]:
            try:
                source_columns(path, header, self._sources, predicting=True)
            except UserError:
                raise UserError(
                    f"This table has no column '{missing[0]}', and the model's prompt is made of "
                    f"{', '.join(self._sources)}. Add it, or rename one."
                ) from None
        filled = ({k: v for k, v in row.items() if not is_empty(v)} for row in folded.dicts())
        rows = [Row(0, cells, header=header) for cells in filled]
        if not self._is_known(self._arranged(path, _filled_in(rows[0])).cells):
            raise frame.refusal("no known format has these columns.", ["instruction"])
        return [self._arranged(path, row) for row in rows]

    def _arranged(self, path: Path, row: Row) -> Row:
        row = replace(row, kept=row.original()) if self._predicting else row
        row = as_exchange(self._renamed(row), path, self._sources, self._predicting)
        return self._with_lists(row) if row.header else row

    def _rows(self, path: Path) -> Iterator[Row]:
        rows, arranged = self._written(path), partial(self._arranged, path)
        head = list(islice(rows, _ROWS_SAMPLED))
        if sound := [row for row in head if not row.fault]:
            self._check_header(path, sound[0])
            if not any(self._is_known(arranged(_filled_in(row)).cells) for row in sound):
                self._refuse(path, sound)
        return map(arranged, chain(head, rows))

    def _written(self, path: Path) -> Iterator[Row]:
        config = self._config
        numbered = bool(self._named) and all(isinstance(column, int) for column in self._named)
        if config.header is False or (config.header is None and numbered):
            rows = without_blanks(read_rows(path, config))
            first = next(rows, None)
            known = set() if config.header is False else KNOWN_KEYS
            if (
                first
                and isinstance(first.cells, list)
                and known.isdisjoint(map(plain, first.cells))
            ):
                return _by_number(first, rows, self._named)
        return read_objects(path, config, None if self._replies else "prompt", self._known)

    def _renamed(self, row: Row) -> Row:
        if not self._columns:
            return row
        names = row.header.cells if row.header else list(map(plain, row.cells))
        columns = {
            part: names[column - 1] if row.header and isinstance(column, int) else column
            for part, column in self._columns.items()
            if not isinstance(column, int) or column <= len(names)
        }
        new = renaming(columns, names)
        cells = {name: v for key, v in row.cells.items() for name in new.get(plain(key), [key])}
        header = row.header and replace(row.header, cells=[new.get(n, [n])[0] for n in names])
        return replace(row, cells=cells, header=header)

    def _with_lists(self, row: Row) -> Row:
        """What JSON would have given as a list or a flag, where a text has another meaning."""
        cells, fault = dict(row.cells), row.fault
        label = structured(cells.get("label"))
        if isinstance(label, list) and None not in map(flag_of, label):
            cells["label"] = label
        elif plain(label) in ("true", "false"):
            cells["label"] = flag_of(label)
        asked, replies = structured(cells.get("src")), structured(cells.get("tgt", []))
        if _are_texts(asked) and _are_texts(replies) and 0 <= len(asked) - len(replies) <= 1:
            cells |= {"src": asked, "tgt": replies} if asked else {}
        if not fault and with_usual_names(cells).keys().isdisjoint(_OPENINGS):
            fault = "the prompt's cell is empty; fill it in, or remove the row"
        if cut := [name for name, cell in cells.items() if name in KNOWN_KEYS and _is_cut(cell)]:
            fault = f"'{cut[0]}' is a list of messages that is cut short; use JSON Lines"
        return replace(row, cells=cells, fault=fault)

    def _is_known(self, cells: Json) -> bool:
        names = with_usual_names({plain(key): True for key in cells}).keys()
        if names & {*DIALOGUE_KEYS, "chosen"}:
            return True
        answered = not self._replies or names & {*REPLY_KEYS, "rejected"}
        return bool(names & set(PROMPT_KEYS) and answered)

    def _check_header(self, path: Path, row: Row) -> None:
        """An empty cell cannot be told from a misspelled name, but the header can."""
        if row.header is None:
            return
        names = row.header.cells
        columns = {p: c for p, c in self._columns.items() if c is not None}
        missing = {
            part: column
            for part, column in columns.items()
            if (column > len(names) if isinstance(column, int) else plain(column) not in names)
        }
        for part, column in missing.items() if len(missing) < len(columns) else ():
            # LLaMA-Factory's defaults name `input`, which a table need not have.
            optional = plain(column) == "input" or (not self._replies and part in REPLY_KEYS)
            if not optional:
                raise UserError(
                    f"{path}:{row.header.line}: config.columns puts '{part}' in the column "
                    f"{column!r}, but there are only {', '.join(names):.200}."
                    f"{did_you_mean(str(column), names)}"
                )

    def _refuse(self, path: Path, rows: list[Row]) -> None:
        if self._config.skip_bad_rows and self._replies and not rows[0].header:
            return  # JSON's later rows may have other keys.
        first = rows[0]
        samples = [{_number_or_name(k, row): v for k, v in row.cells.items()} for row in rows]
        parts, found = self._guess(samples[0])
        hint = ""
        if first.header and first.header.line:
            hint = (
                f" If line {first.header.line} is data, set config.header to false. For a prompt "
                "of several columns, set config.source_columns."
            )
        raise UserError(
            f"{path}:{first.line}: no known format has these columns.{hint}\n"
            + describe_columns(samples, parts, found)
        )

    def _guess(self, sample: dict[Any, Any]) -> tuple[list[str], Json]:
        """The parts to ask for, and the columns that are likely to hold some."""
        first = {name: structured(cell) for name, cell in sample.items()}
        dialogues = [name for name, cell in first.items() if are_messages(cell, self._tags)]
        if dialogues and len(self._replies) < 2:
            return ["messages"], {"messages": dialogues[0]}
        if len(dialogues) == 2 and len(first[dialogues[0]]) > 1:  # Two whole conversations.
            return [*self._replies], dict(zip(self._replies, dialogues, strict=True))
        found: Json = {}
        for name in reversed(first):
            (usual,) = with_usual_names({plain(name): True})
            found |= {"instruction": name} if usual in PROMPT_KEYS else {}
            found |= {"output": name} if usual in REPLY_KEYS else {}
        return ["instruction", *self._replies], found


def _by_number(first: Row, rows: Iterator[Row], used: Collection[str | int]) -> Iterator[Row]:
    """A table without a header gets one of numbers, on line 0."""
    header = Row(0, [str(number) for number in range(1, len(first.cells) + 1)])
    titles = [f"column_{number}" for number in header.cells]
    for row in chain([first], rows):
        faults = (why for index, why in row.cell_faults.items() if index + 1 in used)
        fault = row.fault or next(faults, None)
        if row.width > len(header.cells):
            fault = f"more columns than the first row's {len(header.cells)}"
        cells = {n: cell for n, cell in zip(header.cells, row.cells, strict=False) if cell.strip()}
        yield replace(row, cells=cells, fault=fault, header=header, kept=row.original(titles))


def _filled_in(row: Row) -> Row:
    """With all the columns of its table, as an empty cell is left out."""
    return replace(row, cells=dict.fromkeys(row.header.cells, "?")) if row.header else row


def _number_or_name(key: str, row: Row) -> str | int:
    return int(key) if row.header and not row.header.line else key


def _is_cut(cell: object) -> bool:
    """Excel keeps 32,767 characters of a cell, and NumPy prints `...` in a long array."""
    if not isinstance(cell, str) or not _OPENS_MESSAGES.match(cell):
        return False
    return structured(cell) is cell and not _TEXT_AFTER_LIST.search(cell)


def _are_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
