"""Encoded rows, stored flat: no padding and no object per row."""

import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.common.spool import append_to, unnamed_file

MOST_SEQUENCES = 8  # In one row, unless its Reader says otherwise.
_INDEX = "columns.json"
# Column names are part of the fingerprint, so a rename would stop saved runs from resuming.
_BYTES = ("pixels", "pictures", "picture_sources", "tools", "record_json", "record_place")
_NARROW = {"token_type_ids": np.int8, **dict.fromkeys(_BYTES, np.uint8)}
# A folder of images may move, and the rows of runs saved by the last release have no branches.
_NOT_CONTENT = {"picture_sources", "branches", "record_place", "dataset"}
_LONG_ROW = 4096


@dataclass(frozen=True)
class _Ragged:
    values: np.ndarray
    lengths: np.ndarray

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, rows: np.ndarray) -> "_Ragged":
        lengths = self.lengths[rows]
        if lengths.sum() > _LONG_ROW * len(rows):  # An index for each value would dwarf them.
            spans = zip(self.starts[rows], lengths, strict=True)
            return _Ragged(np.concatenate([self.values[a : a + n] for a, n in spans]), lengths)
        places = np.repeat(self.starts[rows], lengths) + positions(lengths)
        return _Ragged(self.values[places], lengths)


class Examples:
    """A dataset or a batch. `examples[name]` is that value of every row, end to end."""

    def __init__(self, columns: dict[str, _Ragged], fingerprint: str | None = None) -> None:
        self._columns, self._fingerprint = columns, fingerprint

    @classmethod
    def open(cls, folder: Path) -> "Examples":
        """What `write_examples` wrote, mapped into memory and not read."""
        index = read_json(folder / _INDEX)

        def column(number: int, dtype: str) -> _Ragged:
            values = mapped(folder / f"{number}.values", dtype)
            lengths = np.fromfile(folder / f"{number}.lengths", np.int64)
            if lengths.sum() != len(values) or len(lengths) != index["rows"]:
                raise ValueError(f"{folder} is damaged")
            return _Ragged(values, lengths)

        columns = {name: column(i, dtype) for i, (name, dtype) in enumerate(index["types"].items())}
        return cls(columns, index["fingerprint"])

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]]) -> "Examples":
        """From rows that hold, under each name, a number or a list of numbers."""
        columns = {}
        for name in rows[0]:
            cells = [row[name] if hasattr(row[name], "__len__") else (row[name],) for row in rows]
            arrays = all(isinstance(cell, np.ndarray) for cell in cells)
            values = np.concatenate(cells) if arrays else np.array(list(chain.from_iterable(cells)))
            is_float = values.dtype.kind == "f" and values.size
            narrow = values.astype(np.float32 if is_float else _NARROW.get(name, np.int32))
            columns[name] = _Ragged(narrow, np.array([len(cell) for cell in cells], np.int64))
        return cls(columns)

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        def column(name: str) -> _Ragged:
            lengths = [part._columns[name].lengths for part in parts]
            return _Ragged(np.concatenate([part[name] for part in parts]), np.concatenate(lengths))

        return cls({name: column(name) for name in parts[0].names})

    def __len__(self) -> int:
        return len(self.lengths) if self._columns else 0

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name].values

    @property
    def lengths(self) -> np.ndarray:
        """Tokens in each row."""
        return self._columns["input_ids"].lengths

    @property
    def type_ids(self) -> np.ndarray:
        """A decoder's rows need have none."""
        return self["token_type_ids"] if "token_type_ids" in self.names else 0 * self["input_ids"]

    @property
    def sequence_lengths(self) -> np.ndarray:
        """A row may hold several sequences, which do not see each other."""
        return self["sequence_lengths"] if "sequence_lengths" in self._columns else self.lengths

    @property
    def sequence_counts(self) -> np.ndarray:
        column = self._columns.get("sequence_lengths")
        return np.ones(len(self), np.int64) if column is None else column.lengths

    @property
    def datasets(self) -> np.ndarray:
        """For each row, the entry of `data_path` that it came from."""
        return self["dataset"] if "dataset" in self._columns else np.zeros(len(self), np.int32)

    def by_row(self, per_token: np.ndarray) -> list[np.ndarray]:
        return np.split(per_token, np.cumsum(self.lengths)[:-1])

    def rows(self, name: str) -> list[np.ndarray]:
        return list(self.each(name))

    def each(self, name: str) -> Iterator[np.ndarray]:
        column = self._columns[name]
        return (
            column.values[a : a + n] for a, n in zip(column.starts, column.lengths, strict=True)
        )

    def with_column(self, name: str, values: np.ndarray, mark: str | None = None) -> "Examples":
        """`values` has a row, or a number, for each example.

        `mark` stands for them in the fingerprint, where their last bits may differ between runs.
        """
        values = values.astype(np.int32) if values.dtype.kind == "i" else values
        column = _Ragged(values.ravel(), np.full(len(self), values.size // len(self)))
        fingerprint = mark and sha256(f"{self.fingerprint()}{mark}".encode()).hexdigest()[:16]
        return Examples({**self._columns, name: column}, fingerprint)

    def with_ragged(
        self, columns: Mapping[str, tuple[np.ndarray, np.ndarray]], fingerprint: str
    ) -> "Examples":
        """More columns, each as its values and how many each row has. Mapped ones are not read."""
        added = {name: _Ragged(*column) for name, column in columns.items()}
        return Examples(self._columns | added, fingerprint)

    def with_values(self, **values: np.ndarray) -> "Examples":
        """Other values in some columns, as many in each row as before."""
        changed = {name: _Ragged(it, self._columns[name].lengths) for name, it in values.items()}
        return Examples(self._columns | changed)

    def by_sequence(self) -> "Examples":
        """Each sequence as a row. A column must have a value for each token, or each sequence."""
        lengths, tokens = self.sequence_lengths.astype(np.int64), len(self["input_ids"])
        columns = {
            name: _Ragged(it.values, lengths if len(it.values) == tokens else np.ones_like(lengths))
            for name, it in self._columns.items()
        }
        return Examples(columns, self._fingerprint)

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples({name: column.take(rows) for name, column in self._columns.items()})

    def chunks(self, size: int) -> Iterator["Examples"]:
        """All rows in order, `size` at a time, without copying them."""
        starts = dict.fromkeys(self._columns, 0)
        for first in range(0, len(self), size):
            columns = {}
            for name, column in self._columns.items():
                lengths, start = column.lengths[first : first + size], starts[name]
                starts[name] += int(lengths.sum())
                columns[name] = _Ragged(column.values[start : starts[name]], lengths)
            yield Examples(columns)

    @property
    def from_data_path(self) -> "Examples":
        """Without the rows that a Reader adds to those of its data, such as a corpus to search."""
        return self

    def shortened(self, rows: int) -> "Examples":
        return self.take(np.arange(rows))

    def padded(self, pad_id: int) -> dict[str, np.ndarray]:
        """The inputs of a static graph, each `[sequences, longest one]`."""
        real = np.arange(self.sequence_lengths.max()) < self.sequence_lengths[:, None]
        ids, types = np.full(real.shape, pad_id, np.int64), np.zeros(real.shape, np.int64)
        ids[real], types[real] = self["input_ids"], self.type_ids
        return {"input_ids": ids, "token_type_ids": types, "attention_mask": real.astype(np.int64)}

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def fingerprint(self) -> str:
        """Equal for equal rows, whatever file they came from."""
        if self._fingerprint is None:
            self._fingerprint = _Digest().add(self).hex()
        return self._fingerprint


class _Digest:
    """Does not depend on how the rows are cut into parts."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[str, int], Any] = {}

    def add(self, part: Examples) -> "_Digest":
        for name in part._columns.keys() - _NOT_CONTENT:
            column = part._columns[name]
            for index, array in enumerate((column.values, column.lengths)):
                self._hashes.setdefault((name, index), sha256()).update(array.data)
        return self

    def hex(self) -> str:
        digests = (self._hashes[key].digest() for key in sorted(self._hashes))
        return sha256(b"".join(digests)).hexdigest()[:16]


class TemporaryExamples(Examples):
    """Mapped from files that have no name, for rows that are used once."""

    def __init__(self, parts: Iterable[Examples]) -> None:
        files: dict[str, BinaryIO] = defaultdict(lambda: unnamed_file(self))
        index = _write_columns(parts, lambda name, data: append_to(files[name], data))
        self._maps = {
            name: mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            for name, file in files.items()
            if file.tell()
        }
        columns = {
            name: _Ragged(
                np.frombuffer(self._maps.get(f"{number}.values", b""), dtype),
                np.frombuffer(self._maps[f"{number}.lengths"], np.int64),
            )
            for number, (name, dtype) in enumerate(index["types"].items())
        }
        super().__init__(columns, index["fingerprint"])

    def chunks(self, size: int) -> Iterator[Examples]:
        """What has been read is given back, or it would count as the process's memory."""
        for chunk in super().chunks(size):
            yield chunk
            for pages in self._maps.values() if os.name == "posix" else ():
                pages.madvise(mmap.MADV_DONTNEED)


def write_examples(folder: Path, parts: Iterable[Examples]) -> None:
    def append(name: str, data: bytes) -> None:
        with (folder / name).open("ab") as file:
            file.write(data)

    write_json(folder / _INDEX, _write_columns(parts, append))


def _write_columns(
    parts: Iterable[Examples], append: Callable[[str, bytes], None]
) -> dict[str, Any]:
    """A part at a time, so that memory does not grow with the data. Returns their index."""
    digest, rows = _Digest(), 0
    types: dict[str, str] = {}
    for part in parts:
        for name, column in part._columns.items():
            dtype = column.values.dtype.name if column.values.size else ""
            types[name] = types.get(name) or dtype
            if dtype not in ("", types[name]):
                raise UserError(f"'{name}' has both whole numbers and floats. Encode one kind.")
            for suffix, array in (("values", column.values), ("lengths", column.lengths)):
                append(f"{list(types).index(name)}.{suffix}", array.tobytes())
        digest.add(part)
        rows += len(part)
    types = {name: dtype or "int32" for name, dtype in types.items()}
    return {"rows": rows, "types": types, "fingerprint": digest.hex()}


def mapped(path: Path, dtype: np.dtype | str) -> np.ndarray:
    """An empty file cannot be memory-mapped."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def positions(lengths: np.ndarray) -> np.ndarray:
    """Each token's index within its own row."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
