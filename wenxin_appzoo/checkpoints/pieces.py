"""Tensors that several ranks wrote in pieces. They are read whole, so any layout can open them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.formats.stored import LazyTensors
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
        own = np.take(whole, self.indices(), axis=self.axis)
        return own.reshape(-1)[slice(*self.span)] if self.span else own

    def put(self, whole: np.ndarray, piece: np.ndarray) -> None:
        if self.span:
            (start, stop), own = self.span, np.take(whole, self.indices(), axis=self.axis)
            own.reshape(-1)[start:stop], piece = piece[: stop - start], own
        if self.axis is None:
            whole.reshape(-1)[self.indices()] = piece[: len(self.indices())]
        else:
            whole.swapaxes(0, self.axis)[self.indices()] = piece.swapaxes(0, self.axis)

    def indices(self) -> np.ndarray:
        return np.concatenate([np.arange(start, stop) for start, stop in self.ranges])


Pieces = dict[str, tuple[np.ndarray, Part | None]]  # None stands for the whole tensor.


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


def open_saved(path: Path) -> LazyTensors:
    """The tensors of a checkpoint's file, or of the pieces that stand for it."""
    index_path = path.with_suffix(INDEX_SUFFIX)
    if not index_path.is_file():
        return open_tensors(path)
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
            Part(**piece["part"]).put(whole, files[piece["file"]][name])
        if np.isnan(whole).any():  # No NaN is ever saved.
            raise UserError(f"{index_path} lacks a part of '{name}'. Copy the checkpoint again.")
        return whole

    return LazyTensors(index_path, {name: partial(joined, name) for name in index})
