"""Rows of two texts, joined or apart, and rows that rank two texts against a query."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.classification import ClassificationReader
from wenxin_appzoo.data.field_files import usual_fields
from wenxin_appzoo.data.label_map import read_label_map
from wenxin_appzoo.data.labels import Labels, numbered_labels
from wenxin_appzoo.data.options import FieldOptions, TextFieldOptions
from wenxin_appzoo.data.reader import Record
from wenxin_appzoo.data.tables import Row

_TRIPLE = {"text_a": "query", "text_b": "positive", "text_c": "negative"}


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
        names_three = first is not None and any(n in first.cells for n in ("text_c", "negative"))
        if self.name == "train_reader" or (names_three and not self.predicting):
            return [TextFieldOptions(type="TextField", name=n, alias=a) for n, a in _TRIPLE.items()]
        return usual_fields(texts=2)

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        row = super().parse(record, assets)
        if len(self.texts) == 3 and self.predicting:
            raise ValueError("prediction takes pairs; give predict_reader two text fields")
        if len(self.texts) == 3 and str(record.values[list(self.texts)[2]]) in assets.labels:
            raise ValueError(
                "the third text is a label, but a query, a better and a worse text are expected. "
                "Labelled pairs train the type TowerMatching, and score this one where "
                f"{self.name}.fields lists two texts and a label"
            )
        return row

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
