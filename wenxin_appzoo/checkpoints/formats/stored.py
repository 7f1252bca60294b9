"""What the formats share: a tensor is a place in a file until somebody asks for it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from wenxin_appzoo.checkpoints.formats.floats import is_floating
from wenxin_appzoo.checkpoints.formats.rows import LazyRows, Rows, chunks_of
from wenxin_appzoo.common.errors import UserError

Loader = Callable[[], np.ndarray]


class LazyTensors(Mapping[str, np.ndarray]):
    """Each look-up reads a new array, and nothing is kept."""

    def __init__(self, path: Path, loaders: Mapping[str, Loader], *, widened: bool = True) -> None:
        self._path = path
        self._loaders = loaders
        self._widened = widened

    def as_stored(self) -> "LazyTensors":
        """The same tensors, with floating ones in their own dtype instead of float32."""
        return LazyTensors(self._path, self._loaders, widened=False)

    def __or__(self, other: "LazyTensors") -> "LazyTensors":
        return LazyTensors(self._path, {**self._loaders, **other._loaders}, widened=self._widened)

    def __getitem__(self, name: str) -> np.ndarray:
        load = self._loaders[name]
        with reading(self._path):
            array = load()
            if self._widened and is_floating(array):
                array = array.astype(np.float32, copy=False)
            return np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "WRITEABLE"])

    def unread(self, name: str) -> Rows:
        """As a look-up, but left in its file if its rows can be read as they are there."""
        load = self._loaders[name]
        if isinstance(load, LazyRows) and (not self._widened or load.dtype == np.float32):
            return load
        return self[name]

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)


@dataclass(frozen=True)
class Span:
    """A run of bytes, known to lie inside its file before anything is allocated for it."""

    path: Path
    start: int
    size: int

    def __post_init__(self) -> None:
        if not 0 <= self.start <= self.end <= self.path.stat().st_size:
            raise EOFError("it ends too early")

    @property
    def end(self) -> int:
        return self.start + self.size

    def read(self, skipped: int = 0, size: int | None = None) -> np.ndarray:
        # Not mmap: its pages would stay resident beside the model's own copy.
        size = self.size - skipped if size is None else size
        with reading(self.path):
            data = np.fromfile(self.path, np.uint8, size, offset=self.start + skipped)
            if data.size != size:
                raise EOFError("it has shrunk since it was opened")
        return data


def take(file: BinaryIO, size: int) -> Span:
    """The next `size` bytes, which are passed over and not read."""
    span = Span(Path(file.name), file.tell(), size)
    file.seek(span.end)
    return span


def read_integer(file: BinaryIO, size: int) -> int:
    if len(data := file.read(size)) < size:
        raise EOFError("it ends too early")
    return int.from_bytes(data, "little")


def dense(span: Span, dtype: np.dtype, shape: tuple[int, ...]) -> Loader:
    """A tensor that fills `span` in row-major order."""
    if not shape:
        return lambda: span.read().view(dtype).reshape(shape)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def read(start: int, stop: int) -> np.ndarray:
        data = span.read(start * row_bytes, (stop - start) * row_bytes)
        return data.view(dtype).reshape(stop - start, *shape[1:])

    return LazyRows(shape, dtype, read)


def transposed(read: Loader) -> Loader:
    """It gives a view."""
    return lambda: read().T


def byte_count(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError("a tensor has an impossible shape")
    return math.prod(shape) * dtype.itemsize


def bytes_of(array: np.ndarray) -> memoryview:
    """In row-major order, and with no copy if it lies so already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write_rows(file: IO[bytes], array: Rows) -> None:
    """In row-major order, however it lies."""
    for _, values in chunks_of(array):
        file.write(bytes_of(values))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for what goes wrong inside: damaged bytes can raise nearly anything."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror or error}.") from error
    except Exception as error:
        raise UserError(
            f"{path}: truncated or damaged ({error}). Download or copy it again."
        ) from error
