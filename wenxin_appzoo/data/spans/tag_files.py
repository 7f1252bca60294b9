"""Files of tagged words: a sentence a row, with or without its number, or CoNLL's word a line."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.text import read_lines
from wenxin_appzoo.data.field_files import FieldFiles
from wenxin_appzoo.data.fields import ITEM_SEPARATOR
from wenxin_appzoo.data.spans.entities import looks_like_tag
from wenxin_appzoo.data.tables import Row

_COLUMNS = {"text_a": ("tokens", "words"), "label": ("tags", "ner_tags")}
_WORD_AND_TAG = re.compile(r"(\t| +|.+?(?=[ \t]))(?:.*?)[ \t]+([^ \t]+)[ \t]*")
_TABLES = (".csv", ".xlsx", ".xlsm", ".json", ".jsonl")
_LINES_SAMPLED = 200


class TagFiles(FieldFiles):
    def _open(self, path: Path) -> tuple[Row | None, Iterator[Row]]:
        if not self._has_a_word_a_line(path):
            return super()._open(path)
        return next((row for row in self._sentences(path) if not row.fault), None), self._sentences(
            path
        )

    def _likely_columns(self, first: Row) -> dict[str, Any]:
        found = {f: n for f, names in _COLUMNS.items() for n in names if n in first.cells}
        if found or isinstance(first.cells, dict) or len(self._stated) > 2:
            return found
        numbered = first.cells[0].strip().isdecimal()
        if numbered and first.width == 3:
            return {"text_a": 2, "label": 3}
        return {"text_a": 2} if numbered and first.width == 2 and self._predicting else {}

    def _has_a_word_a_line(self, path: Path) -> bool:
        if set(map(str.lower, path.suffixes)) & set(_TABLES) or self._config.columns:
            return False
        sample = [line for _, line in islice(self._lines(path), _LINES_SAMPLED) if line.strip()]
        tags = [line.rstrip().rpartition("\t" if "\t" in line else " ")[2] for line in sample]
        tagged = sum(
            looks_like_tag(tag) and not re.search(f"[ {ITEM_SEPARATOR}]", tag) for tag in tags
        )
        return tagged > 0.8 * len(sample) or (
            path.suffix == ".conll" and not any(ITEM_SEPARATOR in line for line in sample)
        )

    def _sentences(self, path: Path) -> Iterator[Row]:
        lines = ((n, line) for n, line in self._lines(path) if not line.startswith("-DOCSTART-"))
        for filled, group in groupby(lines, lambda numbered: bool(numbered[1].strip())):
            if filled:
                yield _sentence(list(group))

    def _lines(self, path: Path) -> Iterator[tuple[int, str]]:
        numbered = enumerate(read_lines(path, self._config.encoding), start=1)
        return islice(numbered, self._config.skip_lines, None)


def _sentence(lines: list[tuple[int, str]]) -> Row:
    words, tags = [], []
    for number, line in lines:
        if not (match := _WORD_AND_TAG.fullmatch(line)):
            return Row(
                number, {}, "expected a word and its tag, with a blank line after a sentence"
            )
        words.append(match[1])
        tags.append(match[2])
    return Row(lines[0][0], {"tokens": words, "tags": tags})
