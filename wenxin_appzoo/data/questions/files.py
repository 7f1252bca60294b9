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
from wenxin_appzoo.data.columns import Columns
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
    "answer_start": ("answer_start", "start", "答案位置", "起始位置"),
    "id": ("id", "query_id", "qid"),
}
_LEVELS = ("data", "paragraphs", "qas")
_NESTED = re.compile(rf'\s*[\[{{].*?"({"|".join(_LEVELS)})"\s*:\s*\[', re.DOTALL)
_QUESTION = re.compile(r'"(?:question|query_text)"\s*:')
_NEXT_VALUE = re.compile(r"\S")
_CHARACTERS_SAMPLED = 1 << 16
_LONGEST_LINE = 1 << 30  # SQuAD 2 is one line of 42 million characters.


class QuestionFiles(FieldFiles):
    def _rows(self, path: Path, one_column: bool) -> Iterator[Row]:
        text = None if is_arrow(path) or is_table(path) else _nested_text(path, self._config)
        return super()._rows(path, one_column) if text is None else _nested_rows(path, text)

    def _find(self, first: Row, fields: Sequence[FieldOptions], config: ColumnsConfig) -> Columns:
        """A column that is stated leaves the others to their usual names."""
        names = {it.name: (it.alias or it.name, *_NAMES.get(it.name, ())) for it in fields}
        free = [cell for cell in first.cells if cell not in config.columns.values()]
        found = {} if config.header is False else _named(free, names)
        return super()._find(first, fields, replace(config, columns=found | config.columns))

    def _record(self, path: Path, row: Row, columns: Columns) -> Record:
        cells = row.cells
        if isinstance(cells, list):
            cells = dict(zip(columns.header or (), cells, strict=False))
        elif cells.get("is_impossible") is True and "answers" in columns.places:
            row = replace(row, cells=cells | {columns.places["answers"]: []})
        record = super()._record(path, row, columns)
        others = {name: cells[key] for name, key in _named(list(cells), _OPTIONAL).items()}
        return replace(record, values=others | record.values)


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


def _nested_rows(path: Path, text: str) -> Iterator[Row]:
    """Each question with the keys of its paragraph and article, at the line that asks it."""
    keys, decoder = _QUESTION.finditer(text), json.JSONDecoder(strict=False)
    line, counted, end = 1, 0, 0
    while start := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            where = f"{path}:{getattr(error, 'lineno', line)}"
            reason = getattr(error, "msg", "nested too deeply")
            raise UserError(f"{where}: this is not JSON ({reason}). Correct it.") from None
        for cells in _flattened(value, {}):
            if cells.keys() & {"question", "query_text"} and (key := next(keys, None)):
                line, counted = line + text.count("\n", counted, key.start()), key.start()
            yield Row(line, cells, None if cells else "not a JSON object with keys")


def _flattened(value: Any, above: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _flattened(item, above)
    elif not isinstance(value, dict):
        yield {}
    elif "question" not in value and (
        level := next((key for key in _LEVELS if isinstance(value.get(key), list)), None)
    ):
        own = {key: cell for key, cell in value.items() if key not in (level, "version")}
        yield from _flattened(value[level], above | own)
    else:
        yield above | value
