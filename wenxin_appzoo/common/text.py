"""Opening text files in the encodings that people save them in."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log

MAX_LINE = 1 << 25
MAX_BLANK_LINES = 1 << 20  # In a row. A sheet has as many rows, and Excel may save them all.
MAX_EXPANSION = 500  # Of compressed data. Real text expands 3 to 30 times.
BAD_BYTE = "\udcff"  # A lone surrogate, so no sound file holds it.
_BLOCK = 1 << 18
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_PROBE = 1 << 25
_SAMPLE_WORDS, _SAMPLE_BYTES = 1000, 1 << 14
_BYTE_ORDER_MARK = re.compile(rb"\xef\xbb\xbf|\xff\xfe(?:\0\0)?|(?:\0\0)?\xfe\xff")
_WORD = re.compile(rb"[0-9@-\xff]+")  # No character of the encodings below holds another byte.
_ENCODINGS = {
    "utf-16": "UTF-16",
    "utf-32": "UTF-32",
    "gb18030": "GB18030 (GBK)",
    "big5hkscs": "Big5",
    "cp932": "Shift-JIS",
    "euc_jis_2004": "EUC-JP",
    "cp949": "CP949 (Korean)",
}
# Any bytes pass for cp1252, so it is never taken. It competes, or French would be read as Big5.
_CANDIDATES = [*_ENCODINGS, "utf-8", "utf-8-sig", "cp1252"]
_WEIGHTS = {"gb18030": 3}  # A few characters fit several encodings, and most users write GBK.
_MIN_CONFIDENCE = 0.02  # Damaged UTF-8 may be valid GBK, but of characters that nobody writes.

codecs.register_error("wenxin.mark", lambda error: (BAD_BYTE, error.end))


def read_lines(
    path: Path, encoding: str | None = None, *, strict: bool = True, longest: int = 0
) -> Iterator[str]:
    """The lines of a plain or gzipped file, without their ends: LF, CRLF or CR.

    A byte that cannot be decoded, or a NUL, refuses the file. A reader of rows passes
    `strict=False`, and gets `BAD_BYTE` in its place. It then calls `byte_fault` on a line, or on
    any text made of lines, and makes the answer that row's fault.
    """
    if path.is_fifo() or path.is_socket():
        raise UserError(f"{path} is a pipe, and data is read more than once. Save it to a file.")
    try:
        changed = path.stat().st_mtime_ns
        _check_expansion(path, changed)
        encoding = encoding or _detect_encoding(path, changed)
        with _open(path) as raw, io.TextIOWrapper(raw, encoding, "wenxin.mark") as file:
            for number, line in _within_limits(path, file, longest or MAX_LINE):
                line = line.removesuffix("\n").removeprefix("\ufeff").replace("\0", BAD_BYTE)
                if strict and BAD_BYTE in line:
                    raise UserError(f"{path}:{number}: {byte_fault(line)}.")
                yield line
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{path}: the gzip data is damaged or cut short. Copy it again.") from None
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path}: not {encoding} text. Save the file as UTF-8.") from None
    except LookupError:
        raise UserError(f"{path}: config.encoding '{encoding}' is not a known encoding.") from None


def byte_fault(text: str) -> str | None:
    """Why a text from `read_lines` is a bad row, if it is. Do not show or keep such a text."""
    if BAD_BYTE not in text:
        return None
    return (
        "not UTF-8 or the file's own encoding, or it has a NUL byte; save it all as UTF-8, or set "
        "config.encoding, such as gb18030 or cp1252"
    )


def read_text(path: Path) -> str:
    """A small file in UTF-8, whole. Unlike in `read_lines`, a lone CR ends no line."""
    try:
        return path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def require_whole_characters(text: str) -> None:
    """JSON can hold a lone surrogate (a cut emoji). No tokenizer takes it, so it is a bad row."""
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("a text has a lone surrogate, such as \\ud83d; remove it") from None


def _open(path: Path) -> Any:
    file = path.open("rb")
    if not file.peek(2).startswith(_GZIP_MAGIC):
        return file
    file.close()
    return gzip.open(path)


def _within_limits(path: Path, file: io.TextIOWrapper, longest: int) -> Iterator[tuple[int, str]]:
    filled = 0
    for number, line in enumerate(iter(partial(file.readline, longest + 2), ""), start=1):
        if len(line) > longest + 1:
            raise UserError(
                f"{path}:{number}: the line is longer than {longest:,} characters. Put each row "
                "on a line of its own."
            )
        if line.lstrip(" \t,;\n"):
            filled = number
        elif number - filled > MAX_BLANK_LINES:
            raise UserError(
                f"{path}:{filled + 1}: more than {MAX_BLANK_LINES:,} blank lines. Remove them."
            )
        yield number, line


@lru_cache(maxsize=4096)
def _check_expansion(path: Path, changed: int) -> None:
    with _open(path) as file:
        if not isinstance(file, gzip.GzipFile) or file.seek(_GZIP_PROBE) < _GZIP_PROBE:
            return
        if file.fileobj.tell() * MAX_EXPANSION < _GZIP_PROBE:  # type: ignore[union-attr]
            raise UserError(
                f"{path} expands more than {MAX_EXPANSION} times, which real data does not. If it "
                "is meant, unpack it with gunzip."
            )


@lru_cache(maxsize=4096)
def _detect_encoding(path: Path, changed: int) -> str:
    """Cached by the time of the last change, so that the notice is given once."""
    import chardet

    guesses = chardet.detect_all(
        _sample(path),
        ignore_threshold=True,
        include_encodings=_CANDIDATES,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    scores = {str(guess["encoding"]): guess["confidence"] for guess in guesses}
    score, encoding = max((score * _WEIGHTS.get(name, 1), name) for name, score in scores.items())
    if encoding not in _ENCODINGS or score < _MIN_CONFIDENCE:
        return "utf-8"
    log.info(
        f"{path}: reading it as {_ENCODINGS[encoding]}. If that is wrong, set config.encoding."
    )
    return encoding


def _sample(path: Path) -> bytes:
    """The byte order mark, or the first words beyond ASCII: ids and English would drown them."""
    words: list[bytes] = []
    with _open(path) as file:
        if mark := _BYTE_ORDER_MARK.match(file.peek(4)):
            return mark[0]
        while len(words) < _SAMPLE_WORDS and (block := file.read(_BLOCK)):
            block += file.readline(MAX_LINE)  # So that no character is cut.
            if not block.isascii():
                found = (word[0] + b" " for word in _WORD.finditer(block))
                words += islice(filterfalse(bytes.isascii, found), _SAMPLE_WORDS)
    return b"".join(dict.fromkeys(words))[:_SAMPLE_BYTES]
