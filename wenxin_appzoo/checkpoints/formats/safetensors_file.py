"""Safetensors: the length of a JSON header, the header, then the tensors."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from safetensors import safe_open

from wenxin_appzoo.checkpoints.formats.floats import BFLOAT16
from wenxin_appzoo.checkpoints.formats.stored import Loader, Span, dense, write_rows
from wenxin_appzoo.common.errors import UserError

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PADDLE_FORMATS = ("np", "pd", "paddle")
_HEADER_ROOM = 1 << 16  # For about 500 tensors.
_ENTRY_ROOM = 256  # Beside its name.


def matches(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def scan(path: Path) -> dict[str, Loader]:
    # The library checks the header against the file. The reading is ours, since its mapped
    # pages would stay resident.
    with safe_open(path, "numpy"), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    dtypes = _DTYPES
    if (header.pop("__metadata__", None) or {}).get("format") in _PADDLE_FORMATS:
        dtypes = dtypes | {"U16": BFLOAT16}  # What Paddle's bfloat16 becomes in NumPy.

    loaders = {}
    for name, entry in header.items():
        if entry["dtype"] not in dtypes:
            raise UserError(
                f"{path}: '{name}' is stored as {entry['dtype']}, which is not supported. "
                "Use the model's bfloat16, float16 or float32 weights."
            )
        start, end = entry["data_offsets"]
        span = Span(path, data_start + start, end - start)
        loaders[name] = dense(span, dtypes[entry["dtype"]], tuple(entry["shape"]))
    return loaders


class Writer:
    """Writes each tensor as it comes, which the library cannot: the header's room is kept free."""

    def __init__(self, path: Path, framework: str, more_names: Iterable[str] = ()) -> None:
        self.size = 0
        more = sum(len(json.dumps(name)) + _ENTRY_ROOM for name in more_names)
        self._room = _HEADER_ROOM + more + -more % 64  # The tensors stay aligned.
        self._file = path.open("wb")
        self._file.seek(8 + self._room)
        self._header: dict[str, object] = {"__metadata__": {"format": framework}}
        self._codes = _CODES | ({BFLOAT16: "U16"} if framework in _PADDLE_FORMATS else {})

    def has_room_for(self, name: str) -> bool:
        return len(json.dumps(self._header)) + len(json.dumps(name)) + _ENTRY_ROOM < self._room

    def add(self, name: str, array: np.ndarray) -> None:
        start, self.size = self.size, self.size + array.nbytes
        self._header[name] = {
            "dtype": self._codes[array.dtype],
            "shape": array.shape,
            "data_offsets": (start, self.size),
        }
        write_rows(self._file, array)

    def close(self) -> None:
        header = json.dumps(self._header).encode()
        with self._file as file:
            if len(header) > self._room:
                raise ValueError(f"{file.name}: the header has outgrown its room.")
            file.seek(0)
            file.write(self._room.to_bytes(8, "little"))
            file.write(header.ljust(self._room))
