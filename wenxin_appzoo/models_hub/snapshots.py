"""A repository's folder on this machine, from any hub, with all that is needed of it."""

import os
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json, write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.models_hub.cache import home, locked
from wenxin_appzoo.models_hub.catalog import Repository
from wenxin_appzoo.models_hub.contents import Part, fault_of, lacking, looks_whole
from wenxin_appzoo.models_hub.failures import NotFound, Unavailable, patiently
from wenxin_appzoo.models_hub.hub import File, Hub, Listing, Snapshot
from wenxin_appzoo.models_hub.layout import module_files

# By name, since their clients are slow to import.
HUBS = {
    "huggingface": "wenxin_appzoo.models_hub.huggingface:HuggingFace",
    "modelscope": "wenxin_appzoo.models_hub.modelscope:ModelScope",
}
DEFAULT_HUB = "huggingface"

_unchecked: set[Path] = set()  # Folders that this process has already warned of.
lacking_modules: set[Path] = set()  # Folders that are used offline without those files.


def snapshot(source: Repository, part: Part) -> tuple[Path, Repository]:
    """The folder, downloaded unless it is here already, and the hub and commit that it is from."""
    if found := cached_snapshot(source, part):  # Without the lock, for a read-only cache.
        return found
    hub = _open(_hubs(source)[0], source)
    with locked(f"{hub.name}:{hub.repo}"):
        try:
            return cached_snapshot(source, part) or _complete(hub, source.revision, part)
        except Unavailable:
            if found := _without_modules(hub, source.revision, part):
                return found
            raise


def cached_snapshot(source: Repository, part: Part) -> tuple[Path, Repository] | None:
    """As `snapshot`, if nothing has to be downloaded."""
    names = _hubs(source)
    for name in names:
        try:
            hub = _open(name, source)
        except Unavailable:
            continue
        held = hub.cached(source.revision)
        if held and _is_whole(hub, held, part, ask=name == names[0]):
            return held.folder, Repository(hub.repo, held.commit, hub.name)
    return None


def _hubs(source: Repository) -> list[str]:
    """The hub to download from, then any other whose cache will do."""
    names = [source.hub or DEFAULT_HUB]
    if not source.hub and os.environ.get("USE_MODELSCOPE_HUB", "").lower() in ("1", "true", "y"):
        names.insert(0, "modelscope")
    return names


def _open(name: str, source: Repository) -> Hub:
    try:
        return resolve_name(HUBS[name])(source.repo_on(name))
    except ImportError as error:
        extra = "" if name == DEFAULT_HUB else f"[{name}]"
        raise Unavailable(
            f'Cannot get {source} from {name}: {error}. Run: pip install "wenxin_appzoo{extra}"'
        ) from None


def _is_whole(hub: Hub, held: Snapshot, part: Part, *, ask: bool) -> bool:
    if (files := _known_files(hub, held)) is None:  # Another tool filled it.
        if not looks_whole(held.folder, part):
            return False
        if part is Part.CONFIG or held.folder in _unchecked:
            return True
        if ask:
            with suppress(Unavailable):
                files = _record(hub, hub.list_files(held.commit)).files
        if files is None:
            _unchecked.add(held.folder)
            log.warning(
                f"{held.folder} has not been compared with the list of files on its hub, and is "
                "used as it is. It may lack settings, such as a chat template."
            )
            return True
        if held.commit is None:  # Only a download's checksums can tell whether it is that commit.
            return False
    return not (fault_of(files, part) or lacking(held.folder, files, part))


def _complete(hub: Hub, revision: str | None, part: Part) -> tuple[Path, Repository]:
    held = hub.cached(revision)
    try:
        listing = _record(hub, _list_files(hub, revision, held))
    except Unavailable as error:
        raise Unavailable(f"{_incomplete(hub, held, part)}{error}") from None
    if fault := fault_of(listing.files, part):
        raise UserError(f"{hub.repo} {fault}.")
    pinned = Repository(hub.repo, listing.commit, hub.name)
    log.info(f"Downloading {hub.repo}@{listing.commit} from {hub.endpoint}.")
    held = hub.cached(listing.commit)
    folder, fetched = held.folder if held else None, set()
    while (names := lacking(folder, listing.files, part)) or folder is None:
        name = names[0]
        if name not in listing.files:
            raise UserError(f"{hub.repo} lacks {name}, a shard that its index names.")
        if name in fetched:
            raise Unavailable(
                f"{name} of {hub.repo} came with another size than {hub.endpoint} lists. Run "
                f"again, {hub.elsewhere}, or give a local folder."
            )
        folder = patiently(partial(hub.download, listing, name)).parents[name.count("/")]
        fetched.add(name)
        if listing.files[name].size is None:  # Some mirrors list none.
            listing.files[name] = File((folder / name).stat().st_size)
            _record(hub, listing)
    lacking_modules.discard(folder)
    return folder, pinned


def _without_modules(hub: Hub, revision: str | None, part: Part) -> tuple[Path, Repository] | None:
    """The first release did not download those of sentence-transformers. Its runs still start."""
    files = _known_files(hub, held) if (held := hub.cached(revision)) else None
    if not (held and files) or fault_of(files, part):
        return None
    if set(lacking(held.folder, files, part)) - set(module_files(files, weights=True)):
        return None
    lacking_modules.add(held.folder)
    return held.folder, Repository(hub.repo, held.commit, hub.name)


def _list_files(hub: Hub, revision: str | None, held: Snapshot | None) -> Listing:
    """A commit that is begun is finished, though its branch has moved on."""
    if held and held.commit and held.commit != revision:
        with suppress(NotFound):  # Its history may have been rewritten.
            return patiently(partial(hub.list_files, held.commit))
    return patiently(partial(hub.list_files, revision))


def _incomplete(hub: Hub, held: Snapshot | None, part: Part) -> str:
    """A sentence to put before an error, if there is a copy that will not do."""
    if held is None:
        return ""
    files = _known_files(hub, held)
    names = lacking(held.folder, files, part) if files and not fault_of(files, part) else []
    some = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
    return f"{held.folder} is incomplete{f' (missing or damaged: {some})' if names else ''}. "


def _known_files(hub: Hub, held: Snapshot) -> dict[str, File] | None:
    return (_recorded(hub, held.commit) if held.commit else None) or held.files


def _recorded(hub: Hub, commit: str) -> dict[str, File]:
    with suppress(UserError):
        record = read_json(_record_path(hub, commit))
        return {name: File(*values) for name, values in record.items()}
    return {}


def _record(hub: Hub, listing: Listing) -> Listing:
    """Keep the list of files, so that an incomplete folder is known for one when offline."""
    for name, file in _recorded(hub, listing.commit).items():
        if listing.files.get(name) == File(None):  # Its size was noted when it came.
            listing.files[name] = file
    with suppress(OSError):  # Without it, a later run asks again.
        files = {name: astuple(file) for name, file in listing.files.items()}
        write_json(_record_path(hub, listing.commit), files)
    return listing


def _record_path(hub: Hub, commit: str) -> Path:
    return home() / "listings" / hub.name / hub.repo / f"{commit}.json"
