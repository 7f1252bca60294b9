"""A Reader turns files into examples, and accounts for every row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import READERS, Registrable
from wenxin_appzoo.common.spool import Spool
from wenxin_appzoo.common.workers import map_in_parallel
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.cache import cached, content_digest, key_of
from wenxin_appzoo.data.changes import FileWatch
from wenxin_appzoo.data.examples import MOST_SEQUENCES, Examples, TemporaryExamples, write_examples
from wenxin_appzoo.data.folds import as_encoded, classes_in, held_out_rows, take_fold
from wenxin_appzoo.data.frames import Frame
from wenxin_appzoo.data.labels import Labels
from wenxin_appzoo.data.options import BATCHING_KEYS, LOCAL_KEYS, ReaderOptions
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.data.tables import Original, data_files

USUAL_MAX_SEQ_LEN = 512
_CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 1 << 20  # A tokenizer takes over a hundred bytes for each.
_CHUNK_ROWS_WITH_IMAGES = 32  # Each may hold megabytes, and takes long to check.
_TOO_LONG = "too long"  # In an example that is not to be used: the limit that it exceeds.


class NothingToLearn(ValueError):
    """From `parse`: the row is valid but of no use. It is skipped even without `skip_bad_rows`."""


@dataclass(frozen=True)
class Record:
    """One row of data. `cells` is the row as written, which Wenxin's predictions repeat."""

    values: dict[str, Any]
    path: Path | str = ""
    line: int = 0
    cells: Sequence[Any] = ()
    fault: str | None = None
    source: int = 0  # Which entry of `data_path` it came from.
    is_bad: bool = True  # With a `fault`. Else the row is valid, but has nothing to learn.
    doubt: str | None = None  # For the report, if the row is used.
    original: Original | None = None  # Of a row to predict, with its columns' names.

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"

    def require_sound(self) -> None:
        if self.fault:
            raise (ValueError if self.is_bad else NothingToLearn)(self.fault)


class Reader(Registrable):
    """Subclasses give `records`, `parse` and `encode`. `name` is the key in `dataset_reader`."""

    registry = READERS
    Options: ClassVar[type] = ReaderOptions

    def __init__(self, options: Any, name: str) -> None:
        self.options = options
        self.name = name
        self.report = DataReport()
        self._watch = FileWatch(options.config.paths(), only_data=is_built_in(self.records))
        self._as_loaded: Spool[Record] | None = None
        self._other_folds: set[int] = set()

    @staticmethod
    def record(values: dict[str, Any], path: Path | str, line: int) -> Record:
        """What `records` yields, for a subclass outside this package."""
        return Record(values, path, line, list(values.values()))

    @property
    def predicting(self) -> bool:
        return self.name == "predict_reader"

    @property
    def max_seq_len(self) -> int:
        return self.options.config.max_seq_len or USUAL_MAX_SEQ_LEN

    @property
    def text_count(self) -> int | None:
        """The texts in an item to predict, if that is fixed."""
        return 1

    @property
    def most_sequences(self) -> int:
        """In one row."""
        return MOST_SEQUENCES

    def records(self) -> Iterator[Record]:
        """The rows of `config.data_path`. This is called more than once."""
        raise NotImplementedError

    def record_of(self, item: Any) -> Record:
        """The record for one item that a program passes to `predict`."""
        try:
            return Record(dict(item))
        except (TypeError, ValueError):
            return Record({}, fault="give a row as a dict")

    def items_in(self, frame: Frame) -> Sequence[Any]:
        """The items for `record_of`, of a table that a program passes."""
        return frame.dicts()

    def is_one_row(self, lists: Mapping[str, Any]) -> bool:
        """Whether a dict whose values are all lists is one item, and not a table's columns."""
        return True

    def encode_items(self, items: Sequence[Any], assets: Assets) -> Examples:
        """Like `load`, for items in memory."""
        rows = []
        for index, item in enumerate(items):
            try:
                rows.append(self._parse_valid(self.record_of(item), assets))
            except ValueError as error:
                raise UserError(f"Item {index}: {error}.") from None
        examples = self.encode(rows, assets)
        for index, example in enumerate(examples):
            if _TOO_LONG in example:
                raise UserError(f"Item {index}: {self._why_too_long(example, assets)}.")
        return Examples.of(examples)

    def parse(self, record: Record, assets: Assets) -> Any:
        """Check one record. A ValueError makes it a bad row."""
        raise NotImplementedError

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        """For each parsed row `input_ids`, `token_type_ids`, and whatever its Model reads."""
        return list(rows)

    def apply_overflow(
        self, example: dict[str, Any], truncated: bool, limit: int
    ) -> dict[str, Any]:
        """What `parse` or `encode` gives for a row that may have been cut to `limit` tokens.

        As `config.overflow` says, a cut row is counted, or marked to become a skipped or bad row.
        """
        if truncated and self.options.config.overflow != "truncate":
            return {**example, _TOO_LONG: limit}
        self.report.truncated += truncated
        return example

    def answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        """For each row, the names of its labels, entities or triples, if rows have such."""
        return iter(())

    def full_answers(self, examples: Examples, assets: Assets) -> Iterator[list[str]]:
        """As `answers`, with the words that each one is about."""
        return self.answers(examples, assets)

    def input_texts(self, record: Record) -> list[str]:
        """What a model is given of a row. A row of other data with the same is the same row."""
        return [str(value) for _, value in sorted(self._fold_key(record).items())]

    def check_length(self, assets: Assets, stated: int | None = None) -> None:
        if (stated := stated or self.options.config.max_seq_len or 0) > assets.max_positions:
            log.warning(
                f"{self.name}: max_seq_len is {stated}, but the model has only "
                f"{assets.max_positions} positions. Rows are cut there."
            )

    def find_labels(self, count: int | None, trained: Labels) -> Labels:
        """The classes, given `model.num_labels` and those of the weights being continued."""
        return trained

    def settings(self) -> dict[str, Any]:
        """The part of this reader's JSON that travels with a trained model."""
        settings = asdict(self.options)
        settings["config"] = {k: v for k, v in settings["config"].items() if k not in LOCAL_KEYS}
        return settings

    def sample(self, assets: Assets, count: int = 8) -> Examples:
        """The first few rows, without reading the rest."""
        examples, _ = self.encode_chunk(list(islice(self.records(), count)), assets)
        return examples or self.load(assets)

    def load(self, assets: Assets) -> Examples:
        """Every row, from the cache or else encoded into it, in parallel."""

        def encode_into(folder: Path) -> None:
            write_examples(folder, self._encode_all(assets, report := DataReport()))
            report.write(folder)

        def read_back(folder: Path) -> tuple[Examples, DataReport]:
            return Examples.open(folder), DataReport.read_from(folder)

        if self.predicting:
            self._as_loaded, report = Spool(), DataReport()
            parts = self._encode_all(assets, report, self._as_loaded)
            examples: Examples = TemporaryExamples(parts)
        else:
            key = self.cache_key("examples", assets.describe(), self.dependencies(assets))
            examples, report = cached(key, encode_into, read_back)
        self.report = report
        self.announce()
        if self.options.config.holds_out and not self.predicting:
            rows: Iterator[tuple[Mapping[str, Any], Any]]
            if (fold := self.options.config.fold) and fold.stratified and assets.labels:
                rows = as_encoded(examples, self.answers(examples, assets), self.report)
            else:
                rows = (
                    (self._fold_key(it), classes_in(it.values.get("label"), assets.labels))
                    for it in self._steady_records()
                )
            held_out = held_out_rows(rows, self.options.config)
            own = ~held_out if self.name == "train_reader" else held_out
            self._other_folds = {row for row, is_own in enumerate(own) if not is_own}
            return take_fold(examples, own, self.name, self.options.config, self.report)
        return examples

    def announce(self) -> None:
        """Log what became of all the rows, or stop the run if it must not go on."""
        self.report.announce(self.name, self.options.config, self.predicting)

    def encode_chunk(
        self, records: list[Record], assets: Assets
    ) -> tuple[Examples | None, DataReport]:
        report = self.report = DataReport(read=len(records))
        rows = {}
        for row, record in enumerate(records):
            try:
                rows[row] = self._parse_valid(record, assets)
            except ValueError as error:
                bad = not isinstance(error, NothingToLearn)
                report.skip(row, record.path, record.line, str(error), bad)
        encoded = self.encode(list(rows.values()), assets) if rows else []
        bad = self.options.config.overflow == "error" or self.predicting
        for row, example in zip(rows, encoded, strict=False):
            if _TOO_LONG in example:
                reason = self._why_too_long(example, assets)
                report.skip(row, records[row].path, records[row].line, reason, bad)
        report.skipped_rows.sort(key=itemgetter("row"))
        if not (encoded := [example for example in encoded if _TOO_LONG not in example]):
            return None, report
        examples = Examples.of(encoded)
        report.used, report.tokens = len(examples), len(examples["input_ids"])
        report.unknown_tokens = int((examples["input_ids"] == assets.tokenizer.unk_id).sum())
        return examples, report

    def unchanged(self) -> bool:
        """Whether the files are still those that `load` read, which may be hours ago."""
        return self._watch.unchanged()

    def changed_file(self) -> Path | None:
        return self._watch.changed_file()

    def used_records(self) -> Iterator[Record]:
        """After `load`, the record of each example, in order."""
        if self._as_loaded is not None:  # Rows to predict are read once, so that none can move.
            return iter(self._as_loaded)
        skipped = {row["row"] for row in self.report.skipped_rows} | self._other_folds
        return (record for row, record in enumerate(self._steady_records()) if row not in skipped)

    def cache_key(self, *purpose: Any) -> str | None:
        """Covers all that decides what is read. None for what must not be kept."""
        if self.predicting or not all(map(is_built_in, self.parts())):
            return None  # A user's class may depend on anything.
        options = asdict(self.options)
        options["config"] = {k: v for k, v in options["config"].items() if k not in BATCHING_KEYS}
        for key in ("fold", "validation_split"):  # All parts are taken from one encoding.
            del options["config"][key]
        return key_of([purpose, type(self).__name__, options, self._content])

    def dependencies(self, assets: Assets) -> Any:
        """For the cache's key: the state of other files that the rows name."""
        return None

    def parts(self) -> list[object]:
        """The registered objects that take part in encoding."""
        return [self]

    @cached_property
    def _content(self) -> list[tuple[str, str]]:
        paths = (path for stated in self.options.config.paths() for path in data_files(stated))
        return [(str(path), content_digest(path)) for path in paths]

    def _fold_key(self, record: Record) -> dict[str, Any]:
        """Equal for rows with the same texts, though an id or a label may differ."""
        texts = [name for name in getattr(self, "texts", ()) if name in record.values]
        names = texts or record.values.keys() - set(self.report.unused_keys)
        return {str(name): record.values[name] for name in names}

    def _encode_all(
        self, assets: Assets, report: DataReport, copy: Spool[Record] | None = None
    ) -> Iterator[Examples]:
        def chunks() -> Iterator[list[Record]]:
            size = _CHUNK_ROWS_WITH_IMAGES if assets.images else _CHUNK_ROWS
            for chunk in _chunks(self._steady_records(), size):
                if copy is not None:
                    copy.add(chunk)
                yield chunk

        for part, counted in map_in_parallel(partial(self.encode_chunk, assets=assets), chunks()):
            report.add(counted)
            yield from [part] if part else []

    def _steady_records(self) -> Iterator[Record]:
        return self._watch.steady(self.records, self.name)

    def _why_too_long(self, example: dict[str, Any], assets: Assets) -> str:
        limit, overflow = example[_TOO_LONG], self.options.config.overflow
        return (
            f"this does not fit into {limit} tokens, and config.overflow is '{overflow}'; to keep "
            "it, set that to 'truncate'" + ", or raise max_seq_len" * (limit < assets.max_positions)
        )

    def _parse_valid(self, record: Record, assets: Assets) -> Any:
        record.require_sound()
        parsed = self.parse(record, assets)
        if record.doubt:
            self.report.note_doubt(record.doubt, record.path, record.line)
        return parsed


def _chunks(records: Iterator[Record], size: int) -> Iterator[list[Record]]:
    """Of `size` rows, or fewer if their cells are long, used or not."""
    chunk, characters = [], 0
    for record in records:
        chunk.append(record)
        cells = chain(record.values.values(), record.original.cells if record.original else ())
        characters += sum(len(cell) for cell in cells if isinstance(cell, str | bytes))
        if len(chunk) == size or characters > _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def is_built_in(part: object) -> bool:
    """Of an object's class, or of a method."""
    return part.__module__.startswith("wenxin_appzoo.")
