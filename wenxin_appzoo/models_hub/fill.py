"""A copy of a model in Wenxin's layout, in a folder of the user's choice."""

import shutil
from dataclasses import replace
from pathlib import Path

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_folder, read_json, write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.models_hub import layout
from wenxin_appzoo.models_hub.catalog import by_name
from wenxin_appzoo.models_hub.fetch import fetch_pinned, local_path, repository
from wenxin_appzoo.models_hub.snapshots import DEFAULT_HUB

RECEIPT = "source.json"


def origin(name: str) -> str:
    """The one spelling that all names of a model share."""
    if path := local_path(name):
        return held_by(path) or str(path.resolve())
    if source := repository(name):
        return str(replace(source, hub=None if source.hub == DEFAULT_HUB else source.hub))
    return entry.name if (entry := by_name().get(name)) else name


def held_by(folder: Path) -> str | None:
    """The origin of the model that `fill` put in `folder`, if all its files are still there."""
    if not (folder / RECEIPT).is_file():
        return None
    receipt = read_json(folder / RECEIPT)
    whole = receipt.get("sizes", {}).items() <= _sizes(folder).items()
    return receipt.get("source") if whole else None


def fill(folder: Path, name: str) -> None:
    """Fill a new or empty `folder` from the model `name`, wholly or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        held = held_by(folder) or "files other than a complete download"
        raise UserError(
            f"{folder} already holds {held}, and is left as it is. "
            "Move it away, or choose another folder with --to."
        )
    model, pinned = fetch_pinned(name)
    copies = _arrange(model)
    log.info("Copying %s into %s.", name, folder)
    try:
        with atomic_folder(folder) as draft:
            for target, path in copies.items():
                (draft / target).parent.mkdir(parents=True, exist_ok=True)
                # Not a link: the folder must outlive the cache, and edits must not reach it.
                shutil.copyfile(path, draft / target)
            receipt = {"source": origin(name), "resolved": pinned, "sizes": _sizes(draft)}
            write_json(draft / RECEIPT, receipt)
    except OSError as error:
        raise UserError(f"Cannot fill {folder}: {error}.") from None


def _arrange(model: Path) -> dict[Path, Path]:
    """For each file of the new folder, the file of `model` to copy there."""
    files = layout.files_in(model) if model.is_dir() else set()
    configs = layout.ERNIE_M_CONFIG, layout.ERNIE_CONFIG, layout.CONFIG
    config = next((name for name in configs if name in files), None)
    weights = next((n for n in (layout.PARAMS, *layout.weights_among(files)) if n in files), "")
    tokenizer = files.intersection(layout.SETTINGS + layout.TOKENIZER_DATA)
    nested = [path.relative_to(model).as_posix() for path in model.glob("*/*")]
    modules = layout.module_files([*files, *nested], weights=True)
    copies = {Path(name): model / name for name in (*tokenizer, *modules)}
    if weights in layout.ADAPTER_WEIGHTS:  # Wenxin has no layout for one, so it keeps PEFT's.
        return copies | {Path(name): model / name for name in (layout.ADAPTER_CONFIG, weights)}
    if not config or not weights or files.isdisjoint(layout.VOCABULARIES):
        raise UserError(f"{model} is not a folder with a model's config, weights and vocabulary.")

    copies[Path(layout.ERNIE_CONFIG if config == layout.CONFIG else config)] = model / config
    if shards := layout.shards(model / weights):
        return copies | {Path(layout.PARAMS, name): model / name for name in (weights, *shards)}
    if (model / weights).is_dir():
        paths = (model / weights).rglob("*")
        return copies | {path.relative_to(model): path for path in paths if path.is_file()}
    return copies | {Path(layout.PARAMS): model / weights}


def _sizes(folder: Path) -> dict[str, int]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}
