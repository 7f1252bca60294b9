"""Documents, split into rows with fixed masks. To predict, texts with masks of their own."""

import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.classless import ClasslessReader
from wenxin_appzoo.data.corpora.documents import plain_documents
from wenxin_appzoo.data.examples import MOST_SEQUENCES, Examples
from wenxin_appzoo.data.field_files import FieldFiles, usual_fields
from wenxin_appzoo.data.masking import masks
from wenxin_appzoo.data.masking.options import MaskingReaderOptions
from wenxin_appzoo.data.options import FieldOptions
from wenxin_appzoo.data.reader import NothingToLearn, Record
from wenxin_appzoo.data.spans.sequences import Span, characters_of, lay_out
from wenxin_appzoo.data.spans.words import require_readable
from wenxin_appzoo.data.tables import Row, is_plain_text, read_objects

# A book is tokenized in pieces, which end with a line, a sentence or a word if they can.
_PIECE = re.compile(r"(?s).{1,65536}\Z|.{32768,65535}[\n。]|.{32768,65535}\s|.{65536}")
_COLUMNS = ("input_ids", "token_type_ids", "words", "masked_ids", "mask_count", "sequence_lengths")
_LETTER = re.compile(r"[^\W_]")


class _Files(FieldFiles):
    def _rows(self, path: Path, one_column: bool) -> Iterator[Row]:
        """In a `.txt` file, a tab or a comma is part of the text."""
        config: Any = self._config
        if not is_plain_text(path, config) or config.columns or config.delimiter or config.header:
            if config.document == "file" and is_plain_text(path, config):
                raise UserError(
                    f"{path}: a file that is one document has no columns. Remove config.document, "
                    "or else columns, delimiter and header."
                )
            return super()._rows(path, one_column)
        if self._predicting:
            return read_objects(path, config, "text")
        return iter(plain_documents(path, config, "text", config.document == "file"))


class MaskingReader(ClasslessReader):
    """A document is encoded, counted and held out whole. Then each of its sequences is a row."""

    Options = MaskingReaderOptions  # type: ignore[assignment]
    files, splits_texts, text_counts = _Files, True, (1,)
    _row_counts: Any = repeat(1)  # Of each document.

    def usual_fields(self, first: Row | None) -> list[FieldOptions]:
        return usual_fields(texts=1)[:1]

    def parse(self, record: Record, assets: Assets) -> Any:
        text = self.whole_text(record, next(iter(self.texts)), assets)
        pattern = masks.mask_pattern(assets.tokenizer)
        if self.predicting:
            require_readable(text)
            if not pattern.search(text):
                raise ValueError(f"the text has no {masks.MASK}; write one for each token to fill")
            return text
        text = pattern.sub(" ", text)  # What it hides is not known.
        if not _LETTER.search(text):
            raise NothingToLearn("the text has no word")
        return text

    def encode(self, rows: Sequence[Any], assets: Assets) -> list[dict[str, Any]]:
        return [(self._to_fill if self.predicting else self._masked)(it, assets) for it in rows]

    def load(self, assets: Assets) -> Examples:
        documents = super().load(assets)
        if self.predicting:
            return documents
        self._row_counts, rows = documents.sequence_counts, documents.by_sequence()
        log.info(f"{self.name}: its {len(documents)} document(s) make {len(rows)} row(s).")
        if self.config.overflow != "truncate":
            log.warning(f"{self.name}: overflow has no effect, as a long document is split.")
        return rows

    def sample(self, assets: Assets, count: int = 8) -> Examples:
        rows = super().sample(assets, count)
        return rows if self.predicting else rows.by_sequence().shortened(len(rows))

    def used_records(self) -> Iterator[Record]:
        return chain.from_iterable(map(repeat, super().used_records(), self._row_counts))

    def _to_fill(self, text: str, assets: Assets) -> dict[str, Any]:
        tokenizer, limit = assets.tokenizer, self._limit(assets)
        spelled = text.replace(masks.MASK, masks.mask_token(tokenizer)[0])
        ids, spans = _tokens(spelled, assets)
        row = lay_out(spelled, ids, spans, limit, assets) | {"characters": characters_of(text)}
        is_cut = len(row.pop("places")) < len(ids)
        return self.apply_overflow(row, is_cut, limit * MOST_SEQUENCES)

    def _masked(self, text: str, assets: Assets) -> dict[str, Any]:
        """Its masks depend on its tokens alone. Training draws others."""
        mask_id, rows = masks.mask_token(assets.tokenizer)[1], []
        pieces = (self._sequences(piece[0], assets) for piece in _PIECE.finditer(text))
        for ids, words in chain.from_iterable(pieces):
            count = max(1, round(self.config.mlm_probability * np.count_nonzero(words)))
            places = masks.choose_masks(words, count, np.random.RandomState(zlib.crc32(ids.data)))
            hidden = np.full_like(ids, -1)
            hidden[places], ids[places] = ids[places], mask_id
            rows.append((ids, 0 * ids, words, hidden, [count], [len(ids)]))
        return dict(zip(_COLUMNS, map(np.concatenate, zip(*rows, strict=True)), strict=True))

    def _sequences(self, text: str, assets: Assets) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids of each, and their places in words."""
        ids, spans = _tokens(text, assets)
        if not ids:
            return
        row = lay_out(text, ids, spans, self._limit(assets), assets, most=len(ids))
        wrapped = np.array(row["input_ids"], np.int32)
        words, cuts = np.full_like(wrapped, masks.SPECIAL), np.cumsum(row["sequence_lengths"])[:-1]
        whole = self.config.whole_word_mask
        words[row["places"]] = masks.word_places(text, spans) if whole else masks.BEGINS
        yield from zip(np.split(wrapped, cuts), np.split(words, cuts), strict=True)


def _tokens(text: str, assets: Assets) -> tuple[list[int], list[Span]]:
    encoded = assets.tokenizer(text, add_special_tokens=False, return_offsets=True)
    return encoded["input_ids"], encoded["offset_mapping"]
