"""Writing what `torch.load` reads, a tensor at a time and without PyTorch."""

import pickle
import pickletools
import struct
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import IO

from wenxin_appzoo.checkpoints.formats.rows import Rows
from wenxin_appzoo.checkpoints.formats.stored import write_rows
from wenxin_appzoo.checkpoints.formats.torch_file import STORAGES, row_major_strides

_STORAGE_NAMES = {dtype: name for name, dtype in STORAGES.items()}
_ALIGNMENT = 64  # As in PyTorch's own files, whose tensors can be mapped into memory.
_HEADER_SIZE = 30 + 4 + 20  # Of a zip member, with our field of padding and the zip64 one.


class Pickled(bytes):
    """Opcodes, which go into a pickle as they are."""


class TorchWriter:
    """Each `store` gives a reference, to put in the content that is written last."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._archive = zipfile.ZipFile(self._file, "w")
        self._stored = 0

    def store(self, array: Rows) -> Pickled:
        key, self._stored = str(self._stored), self._stored + 1
        with self._open(f"data/{key}") as file:
            write_rows(file, array)
        kind = _global("torch", _STORAGE_NAMES[array.dtype])
        storage = Pickled(_pickled(("storage", kind, key, "cpu", array.size)) + pickle.BINPERSID)
        strides = row_major_strides(array.shape)
        no_hooks = _call("collections", "OrderedDict")
        return _call(
            "torch._utils", "_rebuild_tensor_v2", storage, 0, array.shape, strides, False, no_hooks
        )

    def finish(self, content: dict[str, object]) -> None:
        self._add("data.pkl", pickle.PROTO + b"\x02" + _pickled(content) + pickle.STOP)
        self._add("byteorder", b"little")
        self._add("version", b"3\n")

    def close(self) -> None:
        with self._file:
            self._archive.close()

    def _add(self, name: str, data: bytes) -> None:
        with self._open(name) as file:
            file.write(data)

    def _open(self, name: str) -> IO[bytes]:
        member = zipfile.ZipInfo(f"archive/{name}")
        padding = -(self._file.tell() + _HEADER_SIZE + len(member.filename)) % _ALIGNMENT
        member.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
        return self._archive.open(member, "w", force_zip64=True)


def _pickled(value: object) -> bytes:
    """By hand, since `pickle` names only what it can import."""
    match value:
        case Pickled():
            return value
        case Namespace():
            return _call("argparse", "Namespace") + _pickled(vars(value)) + pickle.BUILD
        case dict():
            items = b"".join(_pickled(key) + _pickled(item) for key, item in value.items())
            return pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        case tuple():
            return pickle.MARK + b"".join(map(_pickled, value)) + pickle.TUPLE
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]  # Without PROTO and STOP.


def _global(module: str, name: str) -> Pickled:
    return Pickled(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def _call(module: str, name: str, *arguments: object) -> Pickled:
    return Pickled(_global(module, name) + _pickled(arguments) + pickle.REDUCE)
