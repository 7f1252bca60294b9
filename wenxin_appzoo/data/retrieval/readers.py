"""Readers for embedding models and rerankers, which train on the same files."""

import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, ClassVar, NamedTuple

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.column_names import is_known_name, plain
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.field_files import FieldFiles, usual_fields
from wenxin_appzoo.data.field_items import texts_in, with_field_names
from wenxin_appzoo.data.fields import TextField
from wenxin_appzoo.data.frames import Frame
from wenxin_appzoo.data.labels import is_number
from wenxin_appzoo.data.options import ColumnsReaderOptions, FieldOptions, TextFieldOptions
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.data.retrieval.files import (
    CORPUS_COLUMN,
    DOCUMENT_NAMES,
    POSITIVE_NAMES,
    QUERY_NAMES,
    RetrievalFiles,
)
from wenxin_appzoo.data.retrieval.options import EmbeddingReaderOptions, RerankerReaderOptions
from wenxin_appzoo.data.retrieval.prompts import ROLES, prompt_named
from wenxin_appzoo.data.retrieval.rows import (
    IN_PROMPT,
    NEGATIVE,
    QUERY,
    Group,
    WithCorpus,
    identity,
    identity_column,
    is_scored,
)
from wenxin_appzoo.data.tables import Row, is_empty
from wenxin_appzoo.data.tokenizers import truncate_pair

_SECOND_NAMES = f"{DOCUMENT_NAMES}|{POSITIVE_NAMES}"
_TEXT = TextField(TextFieldOptions(type="TextField", name="text"))


class Encoded(NamedTuple):
    """One sequence."""

    ids: list[int]
    types: list[int]
    is_cut: bool


class RetrievalReader(Reader):
    """Subclasses give `encode`. It gets a `Group` for each row, or to predict a list of texts."""

    texts_to_predict: ClassVar[dict[str, str]]  # With a pattern of other names for its column.

    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self.config = options.config

    @property
    def text_count(self) -> int:
        return len(self.texts_to_predict)

    def records(self) -> Iterator[Record]:
        return (self._texts if self.predicting else self._groups).records()

    def record_of(self, item: Any) -> Record:
        if isinstance(item, Mapping):
            return Record(dict(item))
        texts = list(item) if isinstance(item, list | tuple) else [item]
        if len(texts) != self.text_count or not all(isinstance(text, str) for text in texts):
            wanted = "one text" if self.text_count == 1 else "a query and a document"
            return Record({}, fault=f"this model takes {wanted}")
        return Record(dict(zip(self.texts_to_predict, texts, strict=True)))

    def items_in(self, frame: Frame) -> Sequence[Any]:
        return texts_in(frame, self._texts)

    def is_one_row(self, lists: Mapping[str, Any]) -> bool:
        return False

    def encode_items(self, items: Sequence[Any], assets: Assets) -> Examples:
        return super().encode_items(with_field_names(items, self, self._texts), assets)

    def parse(self, record: Record, assets: Assets) -> Any:
        if self.predicting:
            if missing := [name for name in self.texts_to_predict if name not in record.values]:
                raise ValueError(f"'{missing[0]}' is missing")
            texts = (_TEXT.parse(record.values[name], assets) for name in self.texts_to_predict)
            return [self._bounded(text, assets) for text in texts]
        group = Group.of(record.values, self._groups.are_scored)
        self.report.note_unused(record.values["unused"])
        wanted = set(map(identity, group.positives))
        negatives = [text for text in group.negatives if identity(text) not in wanted]
        if len(negatives) < len(group.negatives):
            self._doubt("list a positive among their negatives, where it is left out", record)
        if len(negatives) > (most := self.config.max_negatives) and self.name == "train_reader":
            self._doubt(f"have more negatives than config.max_negatives, {most}", record)
            del negatives[most:]
        query, *positives = (self._bounded(it, assets) for it in (group.query, *group.positives))
        return Group(query, positives, [self._bounded(it, assets) for it in negatives], group.score)

    def load(self, assets: Assets) -> Examples:
        self.check_length(assets)
        return super().load(assets)

    def groups(self) -> Iterator[Group]:
        """After `load`, its rows with their texts whole."""
        return (Group.of(it.values, self._groups.are_scored) for it in self.used_records())

    def full_answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        return ([f"{score:g}"] for score in (examples["score"] if is_scored(examples) else ()))

    def limit(self, assets: Assets) -> int:
        return min(self.max_seq_len, assets.max_positions)

    def _example(self, sequences: list[Encoded], limit: int, **columns: Any) -> dict[str, Any]:
        example = {
            "input_ids": list(chain.from_iterable(it.ids for it in sequences)),
            "token_type_ids": list(chain.from_iterable(it.types for it in sequences)),
            "sequence_lengths": [len(it.ids) for it in sequences],
            **{name: value for name, value in columns.items() if value is not None},
        }
        return self.apply_overflow(example, any(it.is_cut for it in sequences), limit)

    def _tokenized(self, texts: list[str], assets: Assets) -> list[list[int]]:
        return assets.tokenizer.ids(
            [it.lower() for it in texts] if self.config.lower_texts else texts
        )

    def _bounded(self, text: str, assets: Assets) -> str:
        return _TEXT.ends(text, self.limit(assets), assets)

    def _doubt(self, reason: str, record: Record) -> None:
        self.report.note_doubt(reason, record.path, record.line)

    def _fold_key(self, record: Record) -> dict[str, Any]:
        """A query's rows stay on one side."""
        return {"query": "".join(map(str, record.values.get("query", ())))}

    @cached_property
    def _groups(self) -> RetrievalFiles:
        return RetrievalFiles(self.config)

    @cached_property
    def _texts(self) -> FieldFiles:
        return FieldFiles(ColumnsReaderOptions(type="", config=self.config), True, self._fields)

    def _fields(self, first: Row | None) -> list[FieldOptions]:
        names = [str(cell) for cell in first.cells] if first else []

        has_usual_name = self.text_count == 1 and any(map(is_known_name, names))

        def field(name: str, pattern: str) -> FieldOptions:
            others = [it for it in names if re.fullmatch(pattern, plain(it))]
            alias = others[0] if len(others) == 1 and not has_usual_name else None
            return TextFieldOptions(type="TextField", name=name, alias=alias)

        fields = [field(*named) for named in self.texts_to_predict.items()]
        is_score = len(names) == 3 and is_number(names[2].strip().replace(".", "", 1))
        return fields + usual_fields(2)[2:] * (is_score and self.text_count == 2)


class RerankerReader(RetrievalReader):
    """A sequence for each document, with its query."""

    Options = RerankerReaderOptions
    texts_to_predict: ClassVar = {"text_a": QUERY_NAMES, "text_b": _SECOND_NAMES}

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        tokenizer, limit = assets.tokenizer, self.limit(assets)

        def pair(query: list[int], document: list[int]) -> Encoded:
            a, b = truncate_pair(query, document, limit - tokenizer.special_count(pair=True))
            if len(query) <= len(document):  # `tokenizers` leaves the longer one the odd token.
                a, b = sorted((a, b))
            ids, types = tokenizer.wrap(query[:a], document[:b])
            return Encoded(ids, types, a < len(query) or b < len(document))

        texts = [row if self.predicting else [row.query, *row.documents] for row in rows]
        tokens, examples = iter(self._tokenized(list(chain.from_iterable(texts)), assets)), []
        for row, own in zip(rows, texts, strict=True):
            query, *documents = islice(tokens, len(own))
            columns = {}
            if not self.predicting:
                columns = {
                    "roles": row.roles,
                    "identities": identity_column(own),
                    "score": row.score,
                }
            examples.append(self._example([pair(query, it) for it in documents], limit, **columns))
        return examples


class EmbeddingReader(RetrievalReader):
    """A sequence for each text, behind its prompt."""

    Options = EmbeddingReaderOptions
    texts_to_predict: ClassVar = {"text_a": f"{QUERY_NAMES}|{_SECOND_NAMES}"}

    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self._prompt = self.prompt_named(None)

    def prompt_named(self, name: str | None) -> str:
        return prompt_named(name, self.config.prompts, self.config.prompt_name)

    def prompted(self, prompt: str) -> "EmbeddingReader":
        """A reader that puts this in front of the texts to predict."""
        reader = copy(self)
        reader._prompt = prompt
        return reader

    def encode_items(self, items: Sequence[Any], assets: Assets) -> Examples:
        """An item may also be the ids of this model's own tokenizer."""
        if not all(isinstance(it, list) and set(map(type, it)) == {int} for it in items):
            return super().encode_items(items, assets)
        if self._prompt:
            raise UserError("Item 0: a prompt cannot be put before token ids. Send texts.")
        limit, tokenizer, rows = self.limit(assets), assets.tokenizer, []
        before = _opening(assets)
        after = tokenizer.special_count(pair=False) - before
        for index, ids in enumerate(items):
            inner = ids[before : len(ids) - after]
            is_own = inner != ids == tokenizer.wrap(inner)[0]
            if not (is_own and 0 <= min(ids) <= max(ids) < tokenizer.vocab_size):
                raise UserError(
                    f"Item {index}: these ids are not this model's, between its special tokens. "
                    "Send texts; with LangChain, set check_embedding_ctx_length=False."
                )
            rows.append(self._example([self._sequence(inner, 0, limit, assets)], limit))
        return Examples.of(rows)

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        limit, prompted = self.limit(assets), list(map(self._with_prompts, rows))
        pairs = list(chain.from_iterable(prompted))
        tokens = self._tokenized([prompt + text for prompt, text in pairs], assets)
        lengths = {prompt: self._prompt_length(prompt, assets) for prompt in dict(pairs)}
        sequences = (
            self._sequence(ids, lengths[prompt], limit, assets)
            for (prompt, _), ids in zip(pairs, tokens, strict=True)
        )
        return [
            self._example(list(islice(sequences, len(own))), limit, **self._columns(row))
            for row, own in zip(rows, prompted, strict=True)
        ]

    def load(self, assets: Assets) -> Examples:
        examples = super().load(assets)
        if not self.config.corpus_path or self.name not in ("dev_reader", "test_reader"):
            return examples
        if is_scored(examples):
            raise UserError(f"{self.name}: scored pairs are not searched for. Remove corpus_path.")
        return WithCorpus(examples, CorpusReader.beside(self, self.config.corpus_path).load(assets))

    def _with_prompts(self, row: Any) -> list[tuple[str, str]]:
        if self.predicting:
            return [(self._prompt, row[0])]
        is_symmetric = row.score is not None
        first, second = (self._prompt if is_symmetric else self.prompt_named(it) for it in ROLES)
        return [(first, row.query), *((second, text) for text in row.documents)]

    def _columns(self, row: Any) -> dict[str, Any]:
        if self.predicting:
            return {}
        known = identity_column([row.query, *row.documents])
        return {"roles": [QUERY, *row.roles], "identities": known, "score": row.score}

    def _prompt_length(self, prompt: str, assets: Assets) -> int:
        """With the special tokens before it, as sentence-transformers counts."""
        return _opening(assets) + len(self._tokenized([prompt], assets)[0]) if prompt else 0

    @staticmethod
    def _sequence(tokens: list[int], prompt: int, limit: int, assets: Assets) -> Encoded:
        room = limit - assets.tokenizer.special_count(pair=False)
        ids = assets.tokenizer.wrap(tokens[:room])[0] or [assets.tokenizer.pad_id]
        types = [IN_PROMPT] * prompt + [0] * len(ids)
        return Encoded(ids, types[: len(ids)], len(tokens) > room)


class CorpusReader(EmbeddingReader):
    """Documents alone, which are read as texts to predict are."""

    @classmethod
    def beside(cls, reader: EmbeddingReader, path: str) -> "CorpusReader":
        kept = ("max_seq_len", "lower_texts", "prompts", "prompt_name")
        keys = {key: getattr(reader.config, key) for key in kept}
        column = {name: it for name, it in reader.config.columns.items() if name == CORPUS_COLUMN}
        config = type(reader.config)(data_path=path, columns=column, **keys)
        corpus = cls(replace(reader.options, config=config), "corpus")
        corpus._prompt = reader.prompt_named("document")
        return corpus

    @property
    def predicting(self) -> bool:
        return True

    def documents(self) -> Iterator[str]:
        """After `load`."""
        cells = (record.values["text_a"] for record in self.used_records())
        return (str(cell) for cell in cells if not is_empty(cell))

    def _columns(self, row: Any) -> dict[str, Any]:
        return {"roles": [NEGATIVE], "identities": identity_column(row)}


def _opening(assets: Assets) -> int:
    """How many special tokens precede a text."""
    return assets.tokenizer.wrap([-1])[0].index(-1)
