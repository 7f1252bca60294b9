"""The Reader of plain text. For generation it reads texts to continue, or conversations."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.cache import cached, content_digest, key_of
from wenxin_appzoo.data.conversations.readers import SftReader
from wenxin_appzoo.data.corpora.documents import Encoder, end_of_document, texts_of, write_indexed
from wenxin_appzoo.data.corpora.indexed import IndexedFile, indexed_prefixes, open_indexed
from wenxin_appzoo.data.corpora.origin import check_origin
from wenxin_appzoo.data.corpora.windows import Stretch, Windows
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.frames import Frame
from wenxin_appzoo.data.mixing import check_mixture, check_weights
from wenxin_appzoo.data.options import (
    ConversationConfig,
    PretrainConfig,
    PretrainReaderOptions,
    SftReaderOptions,
    Source,
)
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.data.tables import data_files, read_objects
from wenxin_appzoo.data.tokenizers import Tokenizer

_SHARES = ("train_reader", "dev_reader", "test_reader")
_READING_KEYS = ("document", "encoding", "delimiter", "sheet", "skip_lines")


class PretrainReader(Reader):
    Options = PretrainReaderOptions

    def __init__(self, options: Any, name: str) -> None:
        super().__init__(options, name)
        self.config: PretrainConfig = options.config
        check_weights(self.config, name)
        if self.config.split and not any(self.config.split):
            raise UserError(f"dataset_reader.{name}.config.split: make a share more than 0.")
        chat = ConversationConfig(data_path=[], max_seq_len=self.config.max_seq_len)
        self._chat = SftReader(SftReaderOptions(config=chat), name)

    def load(self, assets: Assets) -> Examples:
        if self.predicting:
            return super().load(assets)
        config, tokenizer, self.report = self.config, assets.tokenizer, DataReport()
        stretches = [
            Stretch(file, self._share_of(file, count), number)
            for number, source in enumerate(config.sources())
            for file, count in self._open(source, tokenizer)
        ]
        self.report.check_rows(self.name, config, self.predicting)
        self.report.check_vocabulary(self.name)
        self.check_length(assets)
        if config.overflow != "truncate":
            log.warning(
                f"{self.name}: overflow has no effect, as a document goes on in the next row."
            )
        length = min(config.row_limit, assets.max_positions)
        windows = Windows(stretches, length, config.isolate_documents, tokenizer.vocab_size)
        documents = sum(len(stretch.documents) for stretch in stretches)
        tokens = sum(len(stretch.tokens) for stretch in stretches)
        if not windows:
            remedy = "Raise its share in config.split." if config.split else "Add some."
            raise UserError(f"{', '.join(config.paths())}: no text for {self.name}. {remedy}")
        log.info(f"{self.name}: {documents} documents, {tokens} tokens, {len(windows)} rows.")
        self.report.narrow(documents, tokens)
        if self.name == "train_reader":
            check_mixture(windows, config)
        return windows

    def sample(self, assets: Assets, count: int = 8) -> Examples:
        if self.predicting and not indexed_prefixes(self.config.paths()[0]):
            return super().sample(assets, count)
        windows = type(self)(self.options, "train_reader").load(assets)
        return windows.take(np.arange(min(count, len(windows))))

    def records(self) -> Iterator[Record]:
        for source in self.config.sources():
            yield from islice(self._prompts(source), source.max_rows)

    def record_of(self, item: Any) -> Record:
        if isinstance(item, str):
            return Record({self.config.text_key: item})
        return self._chat.record_of(item)

    def items_in(self, frame: Frame) -> Sequence[Any]:
        names = [name.strip().casefold() for name in frame.names]
        key = next((key for key in (self.config.text_key, "prompt") if key in names), None)
        if key is None:
            return self._chat.items_in(frame)
        return frame.select({self.config.text_key: names.index(key)})

    def is_one_row(self, lists: Mapping[str, Any]) -> bool:
        """A text may be given as a list of its sentences."""
        is_text = {self.config.text_key, "prompt"} & lists.keys()
        return bool(is_text) or self._chat.is_one_row(lists)

    def parse(self, record: Record, assets: Assets) -> dict[str, Any]:
        """A text is continued as it is. Only a conversation goes through the chat template."""
        key = self.config.text_key if self.config.text_key in record.values else "prompt"
        if key not in record.values:
            return self._chat.parse(record, assets)
        text = "".join(texts_of(record.values, [key])[0])
        (ids,) = assets.tokenizer.ids([text], special=True)
        if ids[-1:] == [assets.tokenizer.eos_id] != assets.tokenizer.ids([text])[0][-1:]:
            ids.pop()  # The tokenizer has closed a text that is to go on.
        limit = min(self.config.max_seq_len or assets.max_positions, assets.max_positions)
        if not text.strip() or len(ids) >= limit:
            raise ValueError(f"the text takes {len(ids)} tokens; give from 1 to {limit - 1}")
        return {"input_ids": ids}

    def input_texts(self, record: Record) -> list[str]:
        return ["".join(texts_of(record.values, [self.config.text_key])[0])]

    def reference(self, record: Record) -> str | None:
        is_text = {self.config.text_key, "prompt"} & record.values.keys()
        return None if is_text else self._chat.reference(record)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        del settings["config"]["max_seq_len"]  # A model trained on short rows takes long prompts.
        return settings

    def _prompts(self, source: Source) -> Iterator[Record]:
        if indexed_prefixes(source.path):
            raise UserError(f"{source.path} is tokenized. Give the prompts as text.")
        key = self.config.text_key_of(source)
        for path in data_files(source.path):
            for row in read_objects(path, self.config, key, [key]):
                values = row.cells | (
                    {self.config.text_key: row.cells[key]} if key in row.cells else {}
                )
                cells = [row.cells.get(key, "")]
                yield Record(values, path, row.line, cells, row.fault, original=row.original())

    def _open(self, source: Source, tokenizer: Tokenizer) -> Iterator[tuple[IndexedFile, int]]:
        """Each file, and how many of its documents are used."""
        if not (prefixes := indexed_prefixes(source.path)):
            file = self._encode(source, tokenizer)
            yield file, len(file)
            return
        if Path(source.path).is_dir():
            log.info(f"{source.path}: reading {', '.join(Path(p).name for p in prefixes)}.")
        files = open_indexed(prefixes)
        left = source.max_rows or sum(map(len, files))
        for file in files:
            check_origin(file, tokenizer)
            count = min(len(file), left)
            left -= count
            self.report.add(DataReport(read=count, used=count, tokens=file.start_of(count)))
            yield file, count

    def _encode(self, source: Source, tokenizer: Tokenizer) -> IndexedFile:
        """Once for every split and row length."""
        config, encoder = self.config, Encoder(tokenizer, end_of_document(tokenizer))
        paths, text_key = data_files(source.path), config.text_key_of(source)

        def write(folder: Path) -> None:
            prefixes = {text_key: folder / "text"}
            _, report = write_indexed(paths, config, prefixes, encoder, max_rows=source.max_rows)
            report.write(folder)

        def read(folder: Path) -> tuple[IndexedFile, DataReport]:
            return IndexedFile(folder / "text"), DataReport.read_from(folder)

        content = [(str(path), content_digest(path)) for path in paths]
        reading = [text_key, source.max_rows, *(getattr(config, key) for key in _READING_KEYS)]
        key = key_of(["corpus", content, reading, tokenizer.fingerprint, encoder.end_id])
        file, report = cached(key, write, read)
        self.report.add(report)
        return file

    def _share_of(self, file: IndexedFile, count: int) -> range:
        if not self.config.split:
            return range(count)
        bounds = np.cumsum([0, *self.config.split, 0])
        index = _SHARES.index(self.name)
        return range(
            *(file.document_at(at, count) for at in bounds[index : index + 2] / bounds[-1])
        )
