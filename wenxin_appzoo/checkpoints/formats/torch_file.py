"""`torch.save`: a pickle in which each tensor is a view of a storage, and the storages' bytes.

Since PyTorch 1.6 these are members of a zip file. Before, they followed each other.
"""

import math
import struct
import zipfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.formats.stored import (
    Loader,
    Span,
    byte_count,
    dense,
    read_integer,
    take,
)
from wenxin_appzoo.checkpoints.formats.unpickler import Buildable, no_tensors, unpickle
from wenxin_appzoo.common.errors import UserError

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def matches(head: bytes) -> bool:
    return head.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC in head[:24]


def scan(path: Path) -> dict[str, Loader]:
    with path.open("rb") as file:
        layout = _scan_zip if file.peek(4).startswith(_ZIP_MAGIC) else _scan_legacy
        content, storages = layout(path, file)
    named = content.items() if isinstance(content, dict) else ()
    loaders = {
        str(name): value.locate(storages[value.storage.key])
        for name, value in named
        if isinstance(value, _Tensor)
    }
    return loaders or no_tensors(path, content)


@dataclass(frozen=True)
class Found:
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    read: Loader


def scan_training_state(path: Path) -> dict[str, Any]:
    """A trainer's dict, down to the tensors of the dicts in it, which come as `Found`.

    A namespace comes as a dict. Other objects, such as enums and random states, stay `Unread`.
    """
    with path.open("rb") as file:
        content, storages = _scan_zip(path, file, training_state=True)

    def found(value: Any) -> Any:
        if isinstance(value, _Tensor) and isinstance(value.storage.dtype, np.dtype):
            return Found(value.shape, value.locate(storages[value.storage.key]))
        return value

    return {
        key: {name: found(item) for name, item in value.items()} if type(value) is dict else value
        for key, value in content.items()
    }


def _scan_zip(
    path: Path, file: BinaryIO, *, training_state: bool = False
) -> tuple[Any, dict[str, Span]]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "data.pkl" not in members:
        raise UserError(f"{path}: a zip archive, but not one from torch.save. Unpack it first.")

    def locate(member: zipfile.ZipInfo) -> Span:
        if member.compress_type != zipfile.ZIP_STORED:
            raise UserError(f"{path}: compressed after torch.save wrote it. Use the original.")
        header = Span(path, member.header_offset, 30)
        name_size, extra_size = struct.unpack("<26xHH", header.read().data)
        return Span(path, header.end + name_size + extra_size, member.file_size)

    if "byteorder" in members and locate(members["byteorder"]).read().tobytes() == b"big":
        raise UserError(f"{path}: saved on a big-endian machine. Convert it to safetensors there.")
    file.seek(locate(members["data.pkl"]).start)
    stand_ins = _STAND_INS | _NAMESPACES if training_state else _STAND_INS
    content = unpickle(
        file, stand_ins, lambda saved: _Storage(*saved[1:3]), skip_others=training_state
    )
    return content, {
        name.removeprefix("data/"): locate(member)
        for name, member in members.items()
        if name.startswith("data/")
    }


def _scan_legacy(path: Path, file: BinaryIO) -> tuple[Any, dict[str, Span]]:
    dtypes = {}

    def load_storage(saved: Any) -> _Storage:
        _, dtype, key, _device, _count, view = saved
        if view is not None:
            raise UserError(f"{path}: from a very old PyTorch. Save it again with a current one.")
        dtypes[key] = dtype
        return _Storage(dtype, key)

    _magic, _version, _platform, content, keys = (
        unpickle(file, _STAND_INS, load_storage) for _ in range(5)
    )
    return content, {key: take(file, read_integer(file, 8) * dtypes[key].itemsize) for key in keys}


@dataclass
class _Storage:
    dtype: np.dtype
    key: str


@dataclass
class _Tensor:
    storage: _Storage
    offset: int  # In elements, as are the strides.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def locate(self, storage: Span) -> Loader:
        dtype = self.storage.dtype
        size = byte_count(dtype, self.shape)
        if size == 0:
            return partial(np.empty, self.shape, dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        start = self.offset * dtype.itemsize
        last = sum((n - 1) * stride for n, stride in zip(self.shape, strides, strict=True))
        end = start + last + dtype.itemsize
        # With a stride of 0, any shape fits any storage; the size of the file then bounds it.
        if not 0 <= start < end <= storage.size or size > storage.path.stat().st_size:
            raise ValueError("a tensor does not fit its storage")
        span = Span(storage.path, storage.start + start, end - start)
        if tuple(self.strides) == row_major_strides(self.shape):
            return dense(span, dtype, tuple(self.shape))
        return lambda: np.ndarray(self.shape, dtype, span.read().data, strides=strides)


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _Namespace(dict[str, Any], Buildable):
    def build(self, state: Any) -> None:
        self.update(state)


STORAGES: dict[str, np.dtype] = {
    "BoolStorage": np.dtype(bool),
    "ByteStorage": np.dtype("u1"),
    "CharStorage": np.dtype("i1"),
    "ShortStorage": np.dtype("<i2"),
    "IntStorage": np.dtype("<i4"),
    "LongStorage": np.dtype("<i8"),
    "BFloat16Storage": BFLOAT16,
    "HalfStorage": np.dtype("<f2"),
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
}
_NAMESPACES = dict.fromkeys(("argparse.Namespace", "types.SimpleNamespace"), _Namespace)
_STAND_INS: dict[str, object] = {
    "torch._utils._rebuild_tensor": _Tensor,
    "torch._utils._rebuild_tensor_v2": lambda *arguments: _Tensor(*arguments[:4]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    **{f"torch.{name}": dtype for name, dtype in STORAGES.items()},
}
