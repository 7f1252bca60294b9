"""From what a user calls a model to its `SavedModel`, and to the bases below an adapter."""

from dataclasses import replace
from pathlib import Path

from wenxin_appzoo.checkpoints.formats import WEIGHT_FILES
from wenxin_appzoo.checkpoints.integrity import Damaged, require_whole, to_describe, to_load
from wenxin_appzoo.checkpoints.manifest import OTHER_ENGINES, read_manifest
from wenxin_appzoo.checkpoints.peft.adapter import PeftAdapter
from wenxin_appzoo.checkpoints.peft.config import CONFIG_FILE, PeftConfig
from wenxin_appzoo.checkpoints.relocation import relocated
from wenxin_appzoo.checkpoints.run_layout import chosen_in_run, correct_step
from wenxin_appzoo.checkpoints.saved_model import ADAPTER_FILE as ADAPTER_FILE
from wenxin_appzoo.checkpoints.saved_model import GRAPH_PREFIX as GRAPH_PREFIX
from wenxin_appzoo.checkpoints.saved_model import SavedModel as SavedModel
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.models_hub.catalog import by_name
from wenxin_appzoo.models_hub.fetch import fetch_config, fetch_pinned, local_path
from wenxin_appzoo.networks.families import find_family

_MOST_STACKED_ADAPTERS = 32


def find_model(
    name: str | Path, *, weights: bool = True, to_run: bool = False, any_family: bool = False
) -> SavedModel:
    """From a run folder, checkpoint, export, pretrained folder, weight file or hub name.

    An adapter may be PEFT's. It finds its own base, unless it is named as `BASE+ADAPTER`.
    """
    below, name = _split(str(name))
    saved = _open(name, weights, to_run and not below, any_family)
    base = find_model(below, weights=weights, any_family=any_family) if below else None
    if _is_pefts(saved):
        peft = PeftConfig.read(saved.folder)
        saved = saved if weights else _open(name, True, False, any_family)  # They describe it too.
        on = base or _base_in_config(peft, name, weights, any_family)
        return PeftAdapter(
            saved.folder, saved.weights, hub_name=saved.hub_name, stated_base=base, peft=peft, on=on
        )
    if base and not saved.base:
        raise UserError(f"{name} is a whole model, and not an adapter for {below}. Name it alone.")
    return replace(saved, stated_base=base)


def find_sizes(name: str) -> SavedModel:
    """For its `network`. Of a whole model, only the config is downloaded."""
    if _split(name)[0] or ((folder := fetch_config(name)) / CONFIG_FILE).is_file():
        return find_model(name, weights=False)
    return find_model(folder, weights=False)


def _split(name: str) -> tuple[str, str]:
    """`BASE+ADAPTER`, where a folder's own name may have a plus too."""
    if local_path(name):
        return "", name
    splits = [(name[:at], name[at + 1 :]) for at, sign in enumerate(name) if at and sign == "+"]
    local = [(base, adapter) for base, adapter in splits if local_path(adapter)]
    others = [(base, it) for base, it in reversed(splits) if it and "+" not in (base[-1], it[0])]
    return [*local, *others, ("", name)][0]


def _is_pefts(saved: SavedModel) -> bool:
    if saved.manifest or not (saved.folder / CONFIG_FILE).is_file():
        return False
    if whole := next((name for name in WEIGHT_FILES if (saved.folder / name).exists()), None):
        log.warning(
            f"{saved.folder} holds a whole model, {whole}, so its {CONFIG_FILE} is ignored. If "
            "that adapter is not merged yet, move it to a folder of its own and name that."
        )
    return not whole


def _base_in_config(peft: PeftConfig, adapter: str, weights: bool, any_family: bool) -> SavedModel:
    name = peft.base_model_name_or_path
    try:
        if not name:
            raise UserError("base_model_name_or_path is not set.")
        pinned = f"{name}@{peft.revision}" if peft.revision and not local_path(name) else name
        if _is_pefts(base := _open(pinned, weights, False, any_family)):
            raise UserError(f"{name} is an adapter too.")
        _ = any_family or base.network  # Such as a base that another tool has quantized.
    except UserError as error:
        raise UserError(
            f"{adapter} holds only an adapter, and the base in its {CONFIG_FILE} cannot be used: "
            f"{error} To name another, write BASE+{adapter}."
        ) from None
    return base


def _open(name: str, weights: bool, to_run: bool, any_family: bool) -> SavedModel:
    corrected = correct_step(Path(name).expanduser())
    if weights and not (any_family or corrected.exists() or str(name) in by_name()):
        config = fetch_config(name) / "config.json"
        if not config.with_name(CONFIG_FILE).is_file():
            find_family(read_json(config), name)  # Before gigabytes.
    path, hub_name = fetch_pinned(str(corrected if corrected.exists() else name), weights=weights)
    needs = to_load if weights else to_describe
    if chosen := chosen_in_run(path, prefer_export=to_run, needs=needs):
        log.info(f"Using {chosen}.")
        path = chosen
    if (path / "wenxin.pdmodel").exists():
        raise UserError(
            f"{path} is an export of Wenxin's own, without a tokenizer or labels. Convert its "
            "checkpoint: train with trainer.load_parameters set and learning_rate 0."
        )
    folder = path.parent if path.is_file() or path.name == "params" else path
    if not chosen:
        require_whole(folder, needs)
    if (manifest := read_manifest(folder)) and manifest.format in OTHER_ENGINES:
        raise UserError(
            f"{folder} is a {manifest.format} export, which runs in "
            f"{OTHER_ENGINES[manifest.format]}. Here, name the model that it was exported from."
        )
    return SavedModel(folder, path, manifest, hub_name=hub_name)


def find_base(adapter: SavedModel, *, weights: bool = True) -> SavedModel:
    assert adapter.base is not None
    places = adapter.base["places"]
    try:
        here = next((place for place in places if local_path(_split(place)[1])), None)
        found = here if adapter.stated_base else relocated(adapter.base, adapter.folder, here)
        return find_model(found or places[0], weights=weights)
    except Damaged:
        raise
    except UserError as error:
        raise UserError(
            f"{adapter.folder} holds only an adapter, and its base is out of reach: {error} If "
            f"it has moved, write BASE+{adapter.folder}, or put it back."
        ) from None


def lineage(saved: SavedModel, *, weights: bool = True) -> list[SavedModel]:
    """It, and each base below it."""
    models = [saved]
    while models[-1].base:
        if len(models) > _MOST_STACKED_ADAPTERS:
            raise UserError(
                f"{saved.folder} is on more than {_MOST_STACKED_ADAPTERS} adapters, or on itself. "
                f"Name its base, as in BASE+{saved.folder}."
            )
        models.append(find_base(models[-1], weights=weights))
    return models
