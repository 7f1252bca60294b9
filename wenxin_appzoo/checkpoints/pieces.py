"""Tensors that several ranks wrote in pieces. They are read whole, so any layout can open them."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.formats.rows import Rows, chunks_of
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors, Loader
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json

INDEX_SUFFIX = ".pieces.json"


@dataclass(frozen=True)
class Part:
    """Of a tensor of `shape`, these `ranges` of one `axis`, or if that is None, of it flat.

    With a `span`, only that range of those values, flat. A flat piece may end in padding.
    """

    shape: Sequence[int]
    axis: int | None
    ranges: Sequence[Sequence[int]]
    span: Sequence[int] | None = None

    def take(self, whole: np.ndarray) -> np.ndarray:
        start, stop = self._extent(whole)
        own = np.empty(stop - start, whole.dtype)
        for there, here in self._pairs(whole, own, start):
            here[...] = there
        return own if self.span else own.reshape(self._own_shape(whole))

    def put(self, whole: np.ndarray, piece: Rows) -> None:
        assert whole.flags.c_contiguous  # Or it would be a copy that is written to.
        if not (self.span or self.axis is None or piece.shape == self._own_shape(whole)):
            raise ValueError("a piece does not have the shape of its part")
        start, stop = self._extent(whole)
        for _, rows in chunks_of(piece):
            flat = rows.reshape(-1)[: stop - start]
            for there, here in self._pairs(whole, flat, start):
                there[...] = here
            start += flat.size

    def indices(self) -> np.ndarray:
        return np.concatenate([np.arange(start, stop) for start, stop in self.ranges])

    def _own_shape(self, whole: np.ndarray) -> tuple[int, ...]:
        length = sum(stop - start for start, stop in self.ranges)
        if self.axis is None:
            return (length,)
        return (*whole.shape[: self.axis], length, *whole.shape[self.axis :][1:])

    def _extent(self, whole: np.ndarray) -> tuple[int, int]:
        """Among the values of its ranges, flat."""
        size = math.prod(self._own_shape(whole))
        start, stop = self.span or (0, size)
        return min(start, size), min(stop, size)

    def _pairs(
        self, whole: np.ndarray, flat: np.ndarray, start: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Views of the same values in both. `flat` has those of the ranges from `start` on.

        With a row for each index before the axis, a range is a run of columns.
        """
        if not flat.size:
            return
        axis, shape = self.axis or 0, self._own_shape(whole)
        width, step = math.prod(shape[axis:]), math.prod(shape[axis:][1:])
        table = whole.reshape(math.prod(shape[:axis]), -1)
        while flat.size:  # The end of a row, whole rows, and the beginning of one.
            row, column = divmod(start, width)
            columns = min(width - column, flat.size)
            rows = flat.size // width if columns == width else 1
            block, at = flat[: rows * columns].reshape(rows, columns), -column
            for first, last in self.ranges:
                run = table[row : row + rows, first * step : last * step]
                low, high = max(at, 0), min(at + run.shape[1], columns)
                if low < high:
                    yield run[:, low - at : high - at], block[:, low:high]
                at += run.shape[1]
            flat, start = flat[block.size :], start + block.size


Piece = tuple[Loader, Part | None]  # None stands for the whole tensor.
Pieces = dict[str, Piece]


def is_whole(parts_by_rank: Sequence[Mapping[str, Part | None]]) -> bool:
    """Whether the first rank has it all, and so can write one ordinary file."""
    return not any(parts_by_rank[1:]) and not any(parts_by_rank[0].values())


def file_of_rank(file: str, rank: int) -> str:
    return f"{Path(file).stem}-rank{rank}{Path(file).suffix}"


def write_index(path: Path, parts_by_rank: Sequence[Mapping[str, Part | None]]) -> None:
    """`path` is the file that would have held the whole tensors."""
    index: dict[str, list[dict[str, Any]]] = {}
    for rank, parts in enumerate(parts_by_rank):
        for name, part in parts.items():
            piece = {"file": file_of_rank(path.name, rank), "part": part and asdict(part)}
            index.setdefault(name, []).append(piece)
    write_json(path.with_suffix(INDEX_SUFFIX), index)


def open_saved(path: Path, parts: Mapping[str, Part | None] | None = None) -> LazyTensors:
    """The tensors of a checkpoint's file, or of the pieces that stand for it.

    Of those in `parts`, only that part. If one rank saved just that, no other's piece is read.
    """
    index_path = path.with_suffix(INDEX_SUFFIX)
    if not index_path.is_file():
        whole, cut = open_tensors(path), {name: it for name, it in (parts or {}).items() if it}
        own = {name: partial(_taken, cut[name], whole, name) for name in cut if name in whole}
        return whole | LazyTensors(path, own) if own else whole
    index, files = read_json(index_path), {}
    for file in sorted({piece["file"] for pieces in index.values() for piece in pieces}):
        if Path(file).name != file or not (path.parent / file).is_file():
            raise UserError(
                f"{index_path}: the shard '{file}' is missing. Copy it here from the node that "
                "wrote it."
            )
        files[file] = open_tensors(path.parent / file)

    def joined(name: str) -> np.ndarray:
        first = index[name][0]
        if first["part"] is None:
            return files[first["file"]][name]
        whole = np.full(first["part"]["shape"], np.nan, np.float32)
        for piece in index[name]:
            Part(**piece["part"]).put(whole, files[piece["file"]].as_stored().unread(name))
        if np.isnan(whole.min(initial=0)):  # No NaN is ever saved, and any is the minimum.
            raise UserError(f"{index_path} lacks a part of '{name}'. Copy the checkpoint again.")
        return whole

    def wanted(name: str) -> np.ndarray:
        if not (part := parts and parts.get(name)):
            return joined(name)
        as_indexed = json.loads(json.dumps(asdict(part)))
        same = next((piece for piece in index[name] if piece["part"] == as_indexed), None)
        return files[same["file"]][name] if same else part.take(joined(name))

    return LazyTensors(index_path, {name: partial(wanted, name) for name in index})


def _taken(part: Part, tensors: LazyTensors, name: str) -> np.ndarray:
    return part.take(tensors[name])
