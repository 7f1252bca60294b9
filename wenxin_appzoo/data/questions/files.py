"""Files of questions: tables, flat JSON, and SQuAD's articles of paragraphs of questions."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.text import read_lines
from wenxin_appzoo.data.column_names import plain
from wenxin_appzoo.data.columns import Columns, UnknownColumns
from wenxin_appzoo.data.field_files import FieldFiles
from wenxin_appzoo.data.options import ColumnsConfig, FieldOptions
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.data.tables import Row, is_arrow, is_table

_NAMES = {
    "question": ("question", "query", "query_text", "text_a", "问题", "问句", "提问"),
    "context": (
        *("context", "passage", "paragraph", "context_text", "document", "text_b", "text"),
        *("文章", "段落", "篇章", "上下文", "原文", "文本", "材料", "正文", "内容"),
    ),
    "answers": ("answers", "answer", "answer_text", "答案", "回答"),
}
# A row may have these too.
_OPTIONAL = {
    "answer_start": ("answer_start", "答案位置", "起始位置"),
    "is_impossible": ("is_impossible",),
    "id": ("id", "query_id", "qid"),
}
_YES = ("true", "1", "1.0", "yes", "是")
_LEVELS = ("data", "paragraphs", "qas")
_NESTED = re.compile(rf'\s*[\[{{].*?"({"|".join(_LEVELS)})"\s*:\s*\[', re.DOTALL)
_NEXT_VALUE = re.compile(r"\S")
_CHARACTERS_SAMPLED = 1 << 16
_LONGEST_LINE = 1 << 30  # SQuAD 2 is one line of 42 million characters.


class QuestionFiles(FieldFiles):
    def _rows(self, path: Path, one_column: bool) -> Iterator[Row]:
        text = None if is_arrow(path) or is_table(path) else _nested_text(path, self._config)
        if text is None:
            return map(_with_answers, super()._rows(path, one_column))
        asking = {*_NAMES["question"], str(self._config.columns.get("question", "question"))}
        return map(_with_answers, _nested_rows(path, text, asking))

    def _find(self, first: Row, fields: Sequence[FieldOptions], config: ColumnsConfig) -> Columns:
        """A column that is stated leaves the others to their usual names."""
        names = {it.name: (it.alias or it.name, *_NAMES.get(it.name, ())) for it in fields}
        free = [cell for cell in first.cells if cell not in config.columns.values()]
        found = {} if config.header is False else _named(free, names)
        stated = {name: it for name, it in config.columns.items() if name not in _OPTIONAL}
        columns = super()._find(first, fields, replace(config, columns=found | stated))
        header = [] if self._predicting else columns.header or []
        others = _named(header, self._optional)
        for name in config.columns.keys() - stated.keys() - others.keys():
            raise UnknownColumns(f"no column '{config.columns[name]}' for {name}.", columns.places)
        if isinstance(first.cells, list):
            others = {name: header.index(key) for name, key in others.items()}
        return replace(columns, places=columns.places | others)

    def _record(self, path: Path, row: Row, columns: Columns) -> Record:
        if self._predicting:
            return super()._record(path, row, columns)
        others = {}
        if isinstance(cells := row.cells, dict):  # Each has keys of its own.
            others = {name: cells[key] for name, key in _named(list(cells), self._optional).items()}
            needed = {name: key for name, key in columns.places.items() if name not in _OPTIONAL}
            columns = replace(columns, places=needed)
        record = super()._record(path, row, columns)
        values = others | record.values
        return replace(
            record, values=values | {"answers": []} if _is_impossible(values) else values
        )

    @property
    def _optional(self) -> dict[str, tuple[str, ...]]:
        stated = self._config.columns
        return {k: (str(stated[k]),) if k in stated else names for k, names in _OPTIONAL.items()}


def _is_impossible(values: dict[str, Any]) -> bool:
    return str(values.get("is_impossible")).strip().lower() in _YES


def _with_answers(row: Row) -> Row:
    """A question that has no answer may lack the key."""
    is_bare = isinstance(row.cells, dict) and not row.cells.keys() & set(_NAMES["answers"])
    return (
        replace(row, cells=row.cells | {"answers": []})
        if is_bare and _is_impossible(row.cells)
        else row
    )


def _named(keys: Sequence[str], names: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    """For each field, the key that has the first of its names."""
    have = {plain(key): key for key in reversed(keys)}
    found = {
        field: [have[it] for it in map(plain, own) if it in have] for field, own in names.items()
    }
    return {field: own[0] for field, own in found.items() if own}


def _nested_text(path: Path, config: ColumnsConfig) -> str | None:
    numbered = enumerate(read_lines(path, config.encoding, strict=False, longest=_LONGEST_LINE))
    lines, head = (line * (at >= config.skip_lines) + "\n" for at, line in numbered), ""
    while len(head) < _CHARACTERS_SAMPLED and (line := next(lines, None)):
        head += line
    return "".join(chain([head], lines)) if _NESTED.match(head, 0, _CHARACTERS_SAMPLED) else None


def _nested_rows(path: Path, text: str, asking: set[str]) -> Iterator[Row]:
    """Each question with the keys of its paragraph and article, at the line that asks it.

    An object with one of the keys `asking` is a question, whatever else it holds.
    """
    keys = re.finditer(rf'"({"|".join(map(re.escape, asking))})"\s*:', text)
    decoder = json.JSONDecoder(strict=False)
    line, counted, end = 1, 0, 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            where = f"{path}:{getattr(error, 'lineno', line)}"
            reason = getattr(error, "msg", "nested too deeply")
            raise UserError(f"{where}: this is not JSON ({reason}). Correct it.") from None
        for cells in _flattened(value, {}, asking):
            if cells.keys() & asking and (key := next(keys, None)):
                line, counted = line + text.count("\n", counted, key.start()), key.start()
            yield Row(line, cells, None if cells else "not a JSON object with keys")


def _flattened(value: Any, above: dict[str, Any], asking: set[str]) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _flattened(item, above, asking)
    elif not isinstance(value, dict):
        yield {}
    elif not value.keys() & asking and (
        level := next((key for key in _LEVELS if isinstance(value.get(key), list)), None)
    ):
        own = {key: cell for key, cell in value.items() if key not in (level, "version")}
        yield from _flattened(value[level], above | own, asking)
    else:
        yield above | value
