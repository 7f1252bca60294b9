"""Rows of two texts, joined or apart, and rows that rank two texts against a query."""

import re
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, islice
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.classification import ClassificationReader
from wenxin_appzoo.data.columns import has_name, names_labels
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.field_files import usual_fields
from wenxin_appzoo.data.label_map import read_label_map
from wenxin_appzoo.data.labels import Labels, numbered_labels
from wenxin_appzoo.data.options import FieldOptions, TextFieldOptions
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.data.tables import Row

_TRIPLE = {"text_a": "query", "text_b": "positive", "text_c": "negative"}
_SCORE = re.compile(r"-?[0-9.]+")
_ROWS_SAMPLED, _ENOUGH_ROWS = 1000, 20


class PairReader(ClassificationReader):
    """Two texts in one sequence, where each can attend to the other."""

    text_counts: tuple[int, ...] = (2,)

    def usual_fields(self, first: Row | None) -> list[FieldOptions]:
        return usual_fields(texts=2)


class TowerReader(PairReader):
    """Each text is a sequence of its own, with the whole of `max_seq_len`."""

    def join(self, texts: Sequence[list[int]], limit: int, assets: Assets) -> dict[str, Any]:
        fields, tokenizer = self.texts.values(), assets.tokenizer
        kept = [
            self.truncate([f], [ids], limit, assets)[0]
            for f, ids in zip(fields, texts, strict=True)
        ]
        self.report.truncated += kept != list(texts)
        sequences = [tokenizer.wrap(ids)[0] or [tokenizer.pad_id] for ids in kept]
        ids = list(chain.from_iterable(sequences))
        lengths = list(map(len, sequences))
        return {"input_ids": ids, "token_type_ids": [0] * len(ids), "sequence_lengths": lengths}


class RankingReader(TowerReader):
    """Trains on a query, a better and a worse text. Scores on those, or on labelled pairs."""

    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self.text_counts = (3,) if name == "train_reader" else (2, 3)

    @property
    def needs_label(self) -> bool:
        return len(self.texts) == 2

    def usual_fields(self, first: Row | None) -> list[FieldOptions]:
        names_three = first is not None and any(has_name(first, n) for n in ("text_c", "negative"))
        of_training_files = self.name == "train_reader" or self.config.fold
        if (of_training_files or names_three) and not self.predicting:
            return [TextFieldOptions(type="TextField", name=n, alias=a) for n, a in _TRIPLE.items()]
        return usual_fields(texts=2)

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        row = super().parse(record, assets)
        if len(self.texts) == 3 and self.predicting:
            raise ValueError("prediction takes pairs; give predict_reader two text fields")
        if len(self.texts) == 3 and str(record.values[list(self.texts)[2]]) in assets.labels:
            raise ValueError(f"the third text is a label, {self._expectation}")
        return row

    def load(self, assets: Assets) -> Examples:
        examples = super().load(assets)
        if len(self.texts) == 3:
            third = self.texts[list(self.texts)[2]].options
            sample = islice(self.used_records(), _ROWS_SAMPLED)
            cells = [str(record.values[third.name]).strip() for record in sample]
            few = len(cells) >= _ENOUGH_ROWS and len(set(cells)) <= 3
            scores = third.need_convert and all(map(_SCORE.fullmatch, cells))
            if few or scores or names_labels(third.alias or ""):
                raise UserError(
                    f"{self.config.data_path}: the third column holds labels, such as "
                    f"{cells[0][:40]!r}, {self._expectation}."
                )
        return examples

    @property
    def _expectation(self) -> str:
        return (
            "but a query, a better and a worse text are expected. Labelled pairs train the type "
            f"TowerMatching, and score this one where {self.name}.fields lists two texts and a label"
        )

    def find_labels(self, count: int | None, trained: Labels) -> Labels:
        if self.config.label_map is None:
            return trained or numbered_labels(2)
        if len(labels := read_label_map(self.config.label_map)) != 2:
            raise UserError(f"{self.name}: config.label_map needs two names: no match, then match.")
        return labels

    def settings(self) -> dict[str, Any]:
        """What scores and predicts has pairs, though training had triples."""
        pair = [*(text.options for text in self.texts.values())][:2]
        stated = [*pair, usual_fields(texts=2)[-1]] if self.options.fields else []
        return super().settings() | {"fields": list(map(asdict, stated))}
