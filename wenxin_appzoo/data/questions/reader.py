"""A question, its passage, and the answers that the passage holds."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.classless import ClasslessReader
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import FieldOptions, TextFieldOptions
from wenxin_appzoo.data.questions.answers import find_answers, is_chinese
from wenxin_appzoo.data.questions.files import QuestionFiles
from wenxin_appzoo.data.questions.options import QuestionReaderOptions
from wenxin_appzoo.data.questions.windows import answer_places, lay_out_windows
from wenxin_appzoo.data.reader import NothingToLearn, Record
from wenxin_appzoo.data.spans.sequences import Span, characters_of, texts_of
from wenxin_appzoo.data.spans.words import require_readable
from wenxin_appzoo.data.tables import Row, is_empty

_TEXTS = ("question", "context")
_OUT_OF_REACH = (
    "have an answer that no window holds whole, so it cannot be learned or found; raise "
    "config.max_seq_len, doc_stride or max_windows"
)


class _Question(NamedTuple):
    question: str
    context: str
    answers: list[Span]
    record: Record


class QuestionReader(ClasslessReader):
    Options = QuestionReaderOptions  # type: ignore[assignment]
    files, splits_texts, text_counts = QuestionFiles, True, (2,)

    def __init__(self, options: QuestionReaderOptions, name: str) -> None:
        super().__init__(options, name)
        names = {field.name for field in options.fields}
        if names and not names >= {*_TEXTS, *["answers"] * (not self.predicting)}:
            raise UserError(f"dataset_reader.{name}.fields needs question, context and answers.")

    @property
    def most_sequences(self) -> int:
        return max(self.config.max_windows, super().most_sequences)

    def usual_fields(self, first: Row | None) -> list[FieldOptions]:
        texts = [TextFieldOptions(type="TextField", name=name) for name in _TEXTS]
        return [*texts, FieldOptions(type="UnusedField", name="answers")]  # `parse` reads it.

    def record_of(self, item: Any) -> Record:
        """A pair has the question first, whatever the order of a file's columns."""
        if isinstance(item, list | tuple) and [*map(type, item)] == [str, str]:
            return Record(dict(zip(_TEXTS, item, strict=True)))
        record = super().record_of(item)
        return (
            Record({}, fault="give a pair: the question, and its passage")
            if record.fault
            else record
        )

    def parse(self, record: Record, assets: Assets) -> Any:
        if not self.predicting and is_empty(record.values["question"]):  # As some are in CMRC.
            raise NothingToLearn("the question is empty")
        doubts: set[str] = set()
        try:
            question, context = (self.whole_text(record, name, assets) for name in _TEXTS)
            for text in (question, context):
                require_readable(text)
            stated = [] if self.predicting else record.values["answers"]
            answers = find_answers(context, stated, record.values.get("answer_start"), doubts)
        except ValueError as error:
            name = record.values.get("id")  # All of a file may be on one line.
            raise ValueError(f"in {name!r:.40}, {error}" if name else error) from None
        for doubt in sorted(doubts):
            self.report.note_doubt(doubt, record.path, record.line)
        return _Question(question, context, answers, record)

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        tokenizer, limit, examples = assets.tokenizer, self._limit(assets), []
        room, shared = limit - tokenizer.special_count(pair=True), self._shared_tokens(assets)
        longest = min(self.config.max_question_len, (room - shared) // 2)
        contexts = list(dict.fromkeys(row.context for row in rows))
        encoded = tokenizer(contexts, add_special_tokens=False, return_offsets=True)
        offsets = (np.array(it, np.int32).reshape(-1, 2) for it in encoded["offset_mapping"])
        passages = dict(zip(contexts, zip(encoded["input_ids"], offsets, strict=True), strict=True))
        for row, whole in zip(rows, tokenizer.ids([row.question for row in rows]), strict=True):
            question, (ids, spans) = whole[:longest], passages[row.context]
            size = room - len(question)
            starts = range(0, max(len(ids) - shared, 1), size - shared)[: self.config.max_windows]
            windows = [range(start, min(start + size, len(ids))) for start in starts]
            example = lay_out_windows(question, ids, windows, tokenizer)
            example["characters"] = characters_of(row.context)
            example["token_spans"] = spans[: windows[-1].stop].ravel()
            example |= {} if self.predicting else self._targets(row, example["windows"], spans)
            if windows[-1].stop < len(ids):
                examples.append(self.apply_overflow(example, True, limit * len(windows)))
            else:
                examples.append(self.apply_overflow(example, question != whole, longest))
        return examples

    def full_answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        return iter(()) if self.predicting else stated_answers(examples)

    def _targets(self, row: _Question, windows: list[int], spans: np.ndarray) -> dict[str, Any]:
        places = answer_places(windows, spans, row.answers[0] if row.answers else None)
        if row.answers and not any(places):
            self.report.note_doubt(_OUT_OF_REACH, row.record.path, row.record.line)
        return {
            "answer_places": places,
            "answer_spans": list(chain.from_iterable(dict.fromkeys(row.answers))),
            "is_chinese": int(is_chinese(row.question)),
        }

    def _shared_tokens(self, assets: Assets) -> int:
        limit, stated = self._limit(assets), self.config.doc_stride
        shared = limit // 4 if stated is None else stated
        if shared + 2 > limit - assets.tokenizer.special_count(pair=True):
            raise UserError(
                f"{self.name}: windows of {limit} tokens cannot share {shared} and hold a question "
                "too. Lower config.doc_stride, or raise max_seq_len."
            )
        return shared

    def _fold_key(self, record: Record) -> dict[str, Any]:
        """A passage's questions are held out together."""
        return {"context": record.values.get("context")}


def stated_answers(batch: Examples) -> Iterator[list[str]]:
    for text, spans in zip(texts_of(batch), batch.each("answer_spans"), strict=True):
        yield [text[start:end] for start, end in spans.reshape(-1, 2)]
