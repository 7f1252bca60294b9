"""Rows of one text or a pair, with one label."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import FIELDS
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.cache import cached_json
from wenxin_appzoo.data.classification_files import ClassificationFiles
from wenxin_appzoo.data.columns import count_texts
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.field_files import usual_fields
from wenxin_appzoo.data.field_items import texts_in, with_field_names
from wenxin_appzoo.data.fields import Field, LabelField, MultiLabelField, TextField
from wenxin_appzoo.data.frames import Frame
from wenxin_appzoo.data.label_cells import is_dash, listed
from wenxin_appzoo.data.label_map import read_label_map
from wenxin_appzoo.data.label_survey import report_balance, survey_labels, warn_of_gaps
from wenxin_appzoo.data.labels import Labels, is_number
from wenxin_appzoo.data.options import ClassificationReaderOptions, FieldOptions
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.data.tables import Row, is_empty
from wenxin_appzoo.data.tokenizers import truncate_pair

_COUNTS = {1: "one", 2: "two", 3: "three"}


class ClassificationReader(Reader):
    Options = ClassificationReaderOptions
    text_counts: tuple[int, ...] = (1, 2)
    label_field: type[LabelField] = LabelField

    def __init__(self, options: ClassificationReaderOptions, name: str) -> None:
        super().__init__(options, name)
        self.config = options.config
        self._files = ClassificationFiles(options, self.predicting, self.usual_fields)

    @cached_property
    def fields(self) -> dict[str, Field]:
        labels = [name for name, field in self._fields.items() if isinstance(field, LabelField)]
        if self.needs_label and labels == ["label"]:
            several = isinstance(self._fields["label"], MultiLabelField)
            labeled = several == (self.label_field is MultiLabelField) or self.predicting
        else:
            labeled = not labels and (self.predicting or not self.needs_label)
        repeats_a_name = len(self._fields) < len(self._files.fields)
        if repeats_a_name or len(self.texts) not in self.text_counts or not labeled:
            needed = " or ".join(_COUNTS[count] for count in self.text_counts) + " TextFields"
            if self.text_counts[0] != 3:
                needed += f" and one {self.label_field.__name__} called 'label'"
            raise UserError(f"dataset_reader.{self.name}.fields needs {needed}, and no name twice.")
        return self._fields

    @cached_property
    def texts(self) -> dict[str, TextField]:
        named = {name: f for name, f in self._fields.items() if isinstance(f, TextField)}
        is_usual = set(named) <= {"text_a", "text_b", "text_c"}
        return dict(sorted(named.items())) if is_usual else named

    @property
    def text_count(self) -> int | None:
        """Another tool's classifier does not say whether it takes pairs."""
        return len(self.texts) if self.options.fields or 1 not in self.text_counts else None

    @property
    def needs_label(self) -> bool:
        return True

    def usual_fields(self, first: Row | None) -> list[FieldOptions]:
        """For a file with that first row, where the config states none."""
        return usual_fields(count_texts(first, self.config) if first else 1)

    def records(self) -> Iterator[Record]:
        return self._files.records()

    def record_of(self, item: Any) -> Record:
        if isinstance(item, Mapping):
            return Record({name: item[name] for name in self.fields if name in item})
        texts = list(item) if isinstance(item, list | tuple) else [item]
        if len(texts) != len(self.texts) or not all(isinstance(text, str) for text in texts):
            wanted = "one text" if len(self.texts) == 1 else "a pair of texts"
            return Record({}, fault=f"this model takes {wanted}")
        return Record(dict(zip(self.texts, texts, strict=True)))

    def items_in(self, frame: Frame) -> Sequence[Any]:
        return texts_in(frame, self._files)

    def is_one_row(self, lists: Mapping[str, Any]) -> bool:
        """Only a user's Field may take a list."""
        return any(type(field) is not TextField for field in self.texts.values())

    def encode_items(self, items: Sequence[Any], assets: Assets) -> Examples:
        items = with_field_names(items, self, self._files)
        if self.text_count:
            return super().encode_items(items, assets)
        first = items[0]
        pair = "text_b" in first if isinstance(first, Mapping) else type(first) in (list, tuple)
        fields = [*usual_fields(texts=1 + pair)[:-1], self.usual_fields(None)[-1]]
        reader = type(self)(replace(self.options, fields=fields), self.name)  # As the items show.
        reader.report = self.report
        return reader.encode_items(items, assets)

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        for name in self.texts:
            if name not in record.values:
                raise ValueError(f"'{name}' is missing")
            if not self.predicting and is_empty(record.values[name]):
                raise ValueError(f"'{name}' is empty")
        fields = {k: f for k, f in self.fields.items() if k in self.texts or not self.predicting}
        if self.predicting and not self._files.has_header(record):
            self._check_guessed_columns(record.values, assets.labels)
        row = {name: field.parse(record.values[name], assets) for name, field in fields.items()}
        for name, field in self.texts.items():
            if isinstance(row[name], str):
                row[name] = field.ends(row[name], self._limit(assets), assets)
        return row

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        columns = {
            name: self.fields[name].encode([row[name] for row in rows], assets) for name in rows[0]
        }
        limit = self._limit(assets)
        examples = []
        for values in zip(*columns.values(), strict=True):
            example = dict(zip(columns, values, strict=True))
            texts = [example.pop(name) for name in self.texts]
            examples.append(example | self.join(texts, limit, assets))
        return examples

    def join(self, texts: Sequence[list[int]], limit: int, assets: Assets) -> dict[str, Any]:
        """A row's tokens, from those of each of its texts."""
        kept = self.truncate(list(self.texts.values()), texts, limit, assets)
        ids, types = assets.tokenizer.wrap(*kept)
        example = {"input_ids": ids or [assets.tokenizer.pad_id], "token_type_ids": types or [0]}
        return self.apply_overflow(example, kept != list(texts), limit)

    def load(self, assets: Assets) -> Examples:
        self.check_length(assets, self._stated_max_seq_len)
        examples = super().load(assets)
        if self.name == "train_reader" and self.needs_label:
            rows = Counter(chain.from_iterable(self.answers(examples, assets)))
            report_balance(assets.labels, [rows[name] for name in assets.labels.names])
        return examples

    def answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        for label in examples["label"].tolist() if "label" in examples.names else ():
            yield [assets.labels.names[label]]

    def find_labels(self, count: int | None, trained: Labels) -> Labels:
        if self.config.label_map is not None:
            labels = read_label_map(self.config.label_map)
        elif trained:
            labels = trained
        else:
            key = self.cache_key("labels", count)
            labels = Labels(tuple(cached_json(key, lambda: self.survey(count).names)))
            warn_of_gaps(labels)
        if len(labels) < 2:
            raise UserError(
                f"{self.config.data_path}: found {len(labels)} class(es) ({labels}), but a "
                "classifier needs two. List them in config.label_map, or check the label column."
                f"\n{self._files.describe(self._files.paths[0])}"
            )
        return labels

    def survey(self, count: int | None) -> Labels:
        return survey_labels(self._files, self.config, count)

    def is_label(self, cell: str, labels: Labels) -> bool:
        return is_number(cell) or is_dash(cell) or all(n in labels for n in listed(cell) or [cell])

    def parts(self) -> list[object]:
        return [self, *self.fields.values()]

    def settings(self) -> dict[str, Any]:
        fields = [asdict(field.options) for field in self.fields.values()]
        return {**super().settings(), "fields": fields}

    @property
    def max_seq_len(self) -> int:
        return self._stated_max_seq_len or super().max_seq_len

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return {spec.name: FIELDS.find(spec.type)(spec) for spec in self._files.fields}

    @cached_property
    def _stated_max_seq_len(self) -> int | None:
        own_limits = [field.options.max_seq_len for field in self.texts.values()]
        return self.config.max_seq_len or (max(own_limits) if all(own_limits) else None)

    @staticmethod
    def truncate(
        fields: Sequence[TextField], texts: Sequence[list[int]], limit: int, assets: Assets
    ) -> list[list[int]]:
        """So that the texts fit into one sequence."""
        tokenizer = assets.tokenizer
        budgets = [
            min(len(ids), (field.options.max_seq_len or limit) - tokenizer.special_count(False))
            for field, ids in zip(fields, texts, strict=True)
        ]
        room = limit - tokenizer.special_count(pair=len(texts) == 2)
        if len(texts) == 2:
            budgets = list(truncate_pair(range(budgets[0]), range(budgets[1]), room))
        return [
            field.truncate(ids, min(budget, room))
            for field, ids, budget in zip(fields, texts, budgets, strict=True)
        ]

    def _limit(self, assets: Assets) -> int:
        return min(self.max_seq_len, assets.max_positions)

    def _check_guessed_columns(self, values: dict[str, Any], labels: Labels) -> None:
        """Without a header, a text with its label and a pair of texts look alike."""
        if self.texts.keys() <= self.config.columns.keys():
            return
        example = json.dumps({name: number for number, name in enumerate(self.texts, 1)})
        remedy = f"give the number of each text's column in config.columns, as in {example}"
        if "label" in values:
            cell = values["label"].strip()
            if cell and not self.is_label(cell, labels):
                raise ValueError(f"{cell[:40]!r} is in the label column, but is no label; {remedy}")
        elif values.get("text_b", "") in labels and not self.config.columns:
            raise ValueError(f"the second text is a label, but the model takes pairs; {remedy}")
