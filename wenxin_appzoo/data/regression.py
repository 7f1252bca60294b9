"""Rows of one text or a pair, with a number."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.classless import ClasslessReader
from wenxin_appzoo.data.column_names import Holds, holds, plain
from wenxin_appzoo.data.columns import count_texts, is_header
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.field_files import FieldFiles, usual_fields
from wenxin_appzoo.data.fields import NumberField
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.options import (
    ColumnsConfig,
    ColumnsReaderOptions,
    FieldOptions,
    NumberFieldOptions,
)
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.data.tables import Row

_TARGET = re.compile("labels?|score|target|标签|分数|得分|目标值?")
_LESS_LIKELY = re.compile(r"\w+_score|y|value|similarity|分值|相似度")
_NUMBER = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", re.IGNORECASE)
_LARGEST = 1e30  # A row holds it in fp32.


class _Files(FieldFiles):
    def _label_column(self, first: Row) -> str | None:
        return _number_column(first, self._config)


class RegressionReader(ClasslessReader):
    Options = ColumnsReaderOptions  # type: ignore[assignment]
    files = _Files

    def usual_fields(self, first: Row | None) -> list[FieldOptions]:
        config, texts = self.config, 1
        if first:
            number = _number_column(first, config)
            columns = ({"label": number} if number else {}) | config.columns
            texts = count_texts(first, replace(config, columns=columns))
        return [*usual_fields(texts)[:-1], NumberFieldOptions(type="NumberField", name="label")]

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        if self.predicting:
            return super().parse(record, assets)
        if not isinstance(self.fields.get("label"), NumberField):
            raise UserError(
                f"dataset_reader.{self.name}.fields needs a NumberField called 'label'."
            )
        cell = record.values["label"]
        try:
            row = super().parse(record, assets)
        except ValueError as error:
            if record.line > 1 or self._files.has_header(record):
                raise
            raise ValueError(f"{error}; if this is a header, set config.header to true") from None
        if isinstance(cell, bool) or abs(row["label"]) > _LARGEST:
            raise ValueError(f"'label' is {cell!r:.40}, not a number of at most {_LARGEST:g}")
        return row | {"label": float(row["label"])}

    def full_answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        return ([f"{number:.7g}"] for number in (() if self.predicting else examples["label"]))

    def is_label(self, cell: str, labels: Labels) -> bool:
        return _NUMBER.fullmatch(cell) is not None


def _number_column(first: Row, config: ColumnsConfig) -> str | None:
    """The one that is named as a target, or else as some number, such as a price."""
    if config.header is False or not (config.header or is_header(first, [], config)):
        return None
    kinds = (
        [name for name in first.cells if _TARGET.fullmatch(plain(name))],
        [name for name in first.cells if holds(name) is Holds.NUMBER],
        [name for name in first.cells if _LESS_LIKELY.fullmatch(plain(name))],
    )
    found = next(filter(None, kinds), [])
    return found[0] if len(found) == 1 else None
