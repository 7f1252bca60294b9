"""Which of a repository's files a job needs, and which of those a folder lacks."""

from collections.abc import Collection, Mapping
from enum import IntEnum
from pathlib import Path

from wenxin_appzoo.models_hub import layout
from wenxin_appzoo.models_hub.hub import File

# People edit these in the cache, so their sizes prove nothing.
_EDITABLE = (layout.CONFIG, layout.ADAPTER_CONFIG, *layout.SETTINGS)


class Part(IntEnum):
    """How much of a repository is needed. Each includes those before it."""

    CONFIG = 1
    TOKENIZER = 2
    MODEL = 3


def fault_of(files: Collection[str], part: Part) -> str | None:
    """Why a repository of `files` cannot give `part`."""
    adapter = layout.is_adapter(files)  # Its base has the network's config and a tokenizer.
    configured = adapter or layout.CONFIG in files
    if part is Part.CONFIG:
        return None if configured else f"has no {layout.CONFIG} or {layout.ADAPTER_CONFIG}"
    if not adapter and not any(name in files for name in layout.VOCABULARIES):
        return f"has no tokenizer: none of {', '.join(layout.VOCABULARIES)}"
    if part is Part.MODEL and not (configured and layout.weights_among(files)):
        return (
            f"has no model that we can read: that takes {layout.CONFIG} and one of "
            f"{', '.join(layout.WEIGHTS)}, or an adapter's {layout.ADAPTER_CONFIG} and one of "
            f"{', '.join(layout.ADAPTER_WEIGHTS)}"
        )
    return None


def lacking(folder: Path | None, files: Mapping[str, File], part: Part) -> list[str]:
    """What `folder` still needs of `files`. Shards are named only once their index is there."""

    def holds(name: str) -> bool:
        if not (folder and name in files and (folder / name).is_file()):
            return False
        return name in _EDITABLE or files[name].size in (None, (folder / name).stat().st_size)

    def of_format(weights: str) -> list[str]:
        if not (folder and holds(weights)):
            return [weights]
        return [shard for shard in layout.shards(folder / weights) if not holds(shard)]

    names = [layout.CONFIG, *([layout.ADAPTER_CONFIG] if layout.is_adapter(files) else [])]
    if part >= Part.TOKENIZER:
        names += layout.SETTINGS
        if not holds(layout.FAST_TOKENIZER):  # It stands for the others, so it comes last.
            names += reversed(layout.TOKENIZER_DATA)
        names += layout.module_files(files, weights=part is Part.MODEL)
    absent = [name for name in names if name in files and not holds(name)]
    if part is Part.MODEL:
        # The best that is begun: it is the one that a reader of the folder would open.
        formats = layout.weights_among(files)
        begun = (name for name in formats if folder and (folder / name).exists())
        absent += of_format(next(begun, formats[0]))
    return absent


def looks_whole(folder: Path, part: Part) -> bool:
    """As far as the folder itself shows. It cannot show that a file of settings never came."""
    names = {path.name for path in folder.iterdir()}  # With any link whose target was pruned.
    return not (fault_of(names, part) or lacking(folder, dict.fromkeys(names, File(None)), part))
