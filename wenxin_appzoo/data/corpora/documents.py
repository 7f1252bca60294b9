"""From files of text to indexed files: as a stream, on several cores, and in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from wenxin_appzoo.common.errors import UserError, did_you_mean
from wenxin_appzoo.common.launch import is_first_rank
from wenxin_appzoo.common.text import BAD_BYTE, byte_fault, read_lines, require_whole_characters
from wenxin_appzoo.common.workers import map_in_parallel
from wenxin_appzoo.data.corpora.indexed import Documents, IndexedWriter
from wenxin_appzoo.data.corpora.long_texts import ids_of
from wenxin_appzoo.data.options import PretrainConfig, ReaderConfig
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.data.tables import Row, is_plain_text, read_objects
from wenxin_appzoo.data.tokenizers import Tokenizer

_CHUNK_CHARACTERS = 1 << 18
_ROW_CHARACTERS = 64  # What a row costs beyond its text, so that empty ones fill a chunk too.

Texts = list[list[str]]  # For each key, its sentences. A plain text is one.


class _Chunk(NamedTuple):
    rows: list[Texts]
    report: DataReport


@dataclass(frozen=True)
class Encoder:
    """Encodes as Megatron does: with the tokenizer's own special tokens, and then `end_id`."""

    tokenizer: Tokenizer
    end_id: int | None

    def __call__(self, chunk: _Chunk) -> tuple[list[Documents], DataReport]:
        encoded = [self._documents(column) for column in zip(*chunk.rows, strict=True)]
        report, unknown = chunk.report, self.tokenizer.unk_id
        for documents in encoded:
            report.tokens += len(documents.tokens)
            if unknown not in (None, self.tokenizer.eos_id, self.tokenizer.bos_id):
                report.unknown_tokens += int((documents.tokens == unknown).sum())
        return encoded, report

    def _documents(self, texts: Sequence[list[str]]) -> Documents:
        ids = iter(ids_of(list(chain.from_iterable(texts)), self.tokenizer))
        sequences, counts = [], []
        for sentences in texts:
            own = [sequence for sequence in islice(ids, len(sentences)) if sequence]
            if own and self.end_id is not None:
                own[-1].append(self.end_id)
            sequences += own
            counts.append(len(own))
        lengths = np.array(list(map(len, sequences)), np.int64)
        tokens = np.fromiter(chain.from_iterable(sequences), np.int32, int(lengths.sum()))
        return Documents(tokens, lengths, np.array(counts, np.int64))


def end_of_document(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise UserError(
            "The tokenizer has no eos_token to end a document with. Use a language model's "
            "tokenizer, or name the token in its tokenizer_config.json."
        )
    return tokenizer.eos_id


def write_indexed(
    files: Sequence[Path],
    config: PretrainConfig,
    prefixes: Mapping[str, Path],
    encoder: Encoder,
    *,
    workers: int | None = None,
    stop_at_bad: bool = False,
    max_rows: int | None = None,
) -> tuple[dict[str, IndexedWriter], DataReport]:
    """A pair of files for each key in `prefixes`. A bad row is left out of them all."""
    report, vocab_size = DataReport(), encoder.tokenizer.vocab_size
    with ExitStack() as stack:
        writers = {
            key: stack.enter_context(closing(IndexedWriter(prefix, vocab_size)))
            for key, prefix in prefixes.items()
        }
        # Also in a log file, since this may take hours.
        pace: dict[str, Any] = {"delay": 2, "mininterval": 2, "disable": not is_first_rank()}
        bar = stack.enter_context(tqdm(unit=" tokens", unit_scale=True, **pace))
        keys = list(prefixes)
        rows = ((path, row) for path in files for row in document_rows(path, config, keys))
        chunks = _chunks(islice(rows, max_rows), keys)
        for encoded, counted in map_in_parallel(encoder, chunks, workers):
            report.add(counted)
            if stop_at_bad and report.skipped:
                break
            for writer, documents in zip(writers.values(), encoded, strict=False):
                writer.add(documents)
            bar.set_postfix_str(f"{report.read} documents", refresh=False)
            bar.update(counted.tokens)
        for writer in writers.values():
            writer.finish()
    return writers, report


def texts_of(values: Mapping[str, Any], keys: Sequence[str]) -> Texts:
    """A ValueError makes it a bad row."""
    found = []
    for key in keys:
        if key not in values:
            known = f"the row has {', '.join(map(repr, values)):.120}"
            raise ValueError(
                f"there is no '{key}'; {known}.{did_you_mean(key, values)}".rstrip(".?")
            )
        sentences = values[key] if isinstance(values[key], list) else [values[key]]
        if not all(isinstance(sentence, str) for sentence in sentences):
            raise ValueError(f"'{key}' is {values[key]!r:.40}; give a text, or a list of texts")
        require_whole_characters("".join(sentences))
        found.append(sentences)
    return found


def _chunks(rows: Iterable[tuple[Path, Row]], keys: list[str]) -> Iterator[_Chunk]:
    chunk, size = _Chunk([], DataReport()), 0
    for path, row in rows:
        try:
            if row.fault:
                raise ValueError(row.fault)
            chunk.rows.append(texts := texts_of(row.cells, keys))
            chunk.report.used += 1
            size += sum(map(len, chain.from_iterable(texts)))
        except ValueError as error:
            chunk.report.skip(chunk.report.read, path, row.line, str(error), bad=True)
        chunk.report.read += 1
        size += _ROW_CHARACTERS
        if size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = _Chunk([], DataReport()), 0
    yield chunk


def document_rows(path: Path, config: PretrainConfig, keys: list[str]) -> Iterable[Row]:
    if not is_plain_text(path, config):
        return read_objects(path, config, known=keys)
    return plain_documents(path, config, keys[0], config.document == "file")


def plain_documents(path: Path, config: ReaderConfig, key: str, whole: bool) -> Iterable[Row]:
    """Each line of a `.txt` file, or the `whole` of it, as an object with that key."""
    lines = enumerate(read_lines(path, config.encoding, strict=False), start=1)
    kept = ((number, line) for number, line in lines if number > config.skip_lines)
    if whole:
        text = "\n".join(line for _, line in kept)
        if fault := byte_fault(text):
            return [
                Row(config.skip_lines + 1 + text.count("\n", 0, text.index(BAD_BYTE)), {}, fault)
            ]
        return [Row(1, {key: text})]
    return (Row(at, {key: line}, byte_fault(line)) for at, line in kept if line.strip())
