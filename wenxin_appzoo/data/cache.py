"""Encoded data, kept between runs under a key of everything that it depends on."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from wenxin_appzoo.common.checksums import faults_in, write_checksums
from wenxin_appzoo.common.drafts import draft_beside, remove_stale_drafts
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import NO_ROOM, atomic_folder, read_json, write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.models_hub.cache import home

T = TypeVar("T")
_KEPT_SECONDS = 30 * 24 * 3600


def cached(
    key: str | None, write: Callable[[Path], None], read: Callable[[Path], T], kind: str = "data"
) -> T:
    """What `read` finds in a folder that `write` filled, now or in an earlier run."""
    root, spare = home() / kind, Path(tempfile.gettempdir())
    if key is not None:
        try:
            return _kept(root / key, write, read)
        except OSError as error:
            log.warning(
                f"Nothing is cached in {root} ({error.strerror or error}). Set WENXIN_HOME to a "
                "folder that is writable and has room."
            )
    try:
        with draft_beside(spare / kind) as folder:  # A mapped file outlives its name.
            folder.mkdir()
            write(folder)
            return read(folder)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UserError(
            f"Cannot write the {kind} cache in {spare}: {error.strerror}. Make room, or set "
            "WENXIN_HOME and TMPDIR to other folders."
        ) from None


def cached_json(key: str | None, compute: Callable[[], Any]) -> Any:
    return cached(
        key,
        lambda folder: write_json(folder / "value.json", {"value": compute()}),
        lambda folder: read_json(folder / "value.json")["value"],
    )


def key_of(parts: Any) -> str:
    described = json.dumps([parts, _code()], sort_keys=True, default=str)
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def content_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


@cache
def _code() -> list[str]:
    """A new release may read the same file differently."""
    package = Path(__file__).parents[1]
    sources = [*sorted(package.glob("data/**/*.py")), package / "common/text.py"]
    return [*map(content_digest, sources), *map(version, ("tokenizers", "jinja2", "chardet"))]


def _kept(entry: Path, write: Callable[[Path], None], read: Callable[[Path], T]) -> T:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds users' texts, as ids.
    entry.mkdir(exist_ok=True)
    os.utime(entry)
    with FileLock(entry / "lock"):  # One rank encodes, and the others wait for it.
        folder = entry / "content"
        if folder.exists():
            if not (faults := faults_in(folder)):
                return read(folder)
            log.warning(f"The cache in {folder} is damaged ({faults[0]}); building it again.")
            shutil.rmtree(folder)
        _forget_old(entry.parent.absolute())
        with atomic_folder(folder) as draft:
            write(draft)
            write_checksums(draft)
        return read(folder)


@cache  # Once in a process, since it visits every entry.
def _forget_old(root: Path) -> None:
    for entry in filter(Path.is_dir, root.iterdir()):
        if time.time() - entry.stat().st_mtime > _KEPT_SECONDS:
            shutil.rmtree(entry, ignore_errors=True)
        else:
            remove_stale_drafts(entry)
