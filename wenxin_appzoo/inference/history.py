"""How a model was made, as far as the files of its run still say."""

import os
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.run_layout import (
    CHECKPOINTS,
    DATA_REPORT,
    EXPORTS,
    RESOLVED_CONFIG,
    SUMMARY,
    read_metrics,
)
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.models_hub.contents import Part
from wenxin_appzoo.models_hub.fetch import local_path, repository
from wenxin_appzoo.models_hub.snapshots import cached_snapshot

Json = dict[str, Any]
_READER_KEYS = ("batch_size", "epoch", "max_seq_len", "enable_thinking", "packing")
_TRAINER_KEYS = ("max_steps", "gradient_accumulation_steps", "precision", "random_seed")
_OPTIMIZER_KEYS = (
    *("learning_rate", "lr_scheduler", "warmup_steps", "warmup_proportion"),
    *("weight_decay", "max_grad_norm"),
)
_COUNTS = ("read", "used", "truncated", "skipped", "tokens")


@dataclass(frozen=True)
class History:
    """It holds no row and no path of the user's machine, since an export may be published."""

    base: str | None = None
    base_is_on_hub: bool = False
    trained: bool = True
    data: dict[str, Json] = field(default_factory=dict)  # Counts, by split.
    settings: Json = field(default_factory=dict)
    scores: dict[str, Json] = field(default_factory=dict)  # By split. Each with its interval.

    @property
    def max_seq_len(self) -> int | None:
        return self.settings.get("max_seq_len")

    def with_settings(self, model: Json) -> "History":
        own = {key: it for key, it in model.items() if it is not None and not _is_path(it)}
        return replace(self, settings=self.settings | own)

    @classmethod
    def of(cls, saved: SavedModel) -> "History":
        base = saved.base["places"][0] if saved.base else None
        if not (saved.manifest and saved.manifest.step):
            return cls(*_named(base or saved.places[0]), trained=bool(base))
        kept_by_runs = {Path(kind).parent.name for kind in (CHECKPOINTS, EXPORTS)}
        if (folder := saved.folder.absolute()).parent.name in kept_by_runs:
            return cls.of_run(folder.parent.parent, saved.manifest.step, base)
        return cls(*_named(base))

    @classmethod
    def of_run(
        cls, run: Path, step: int, base: str | None = None, seen: Set[Path] = frozenset()
    ) -> "History":
        """`seen` are the later runs that began from this one."""
        if not (config := _optional(run / RESOLVED_CONFIG)):
            return cls(*_named(base))
        model, trainer = config.get("model", {}), config.get("trainer", {})
        reader = config.get("dataset_reader", {}).get("train_reader", {}).get("config", {})
        chosen = (reader, _READER_KEYS), (trainer, _TRAINER_KEYS)
        settings = {
            key: block[key]
            for block, keys in (*chosen, (model.get("optimization", {}), _OPTIMIZER_KEYS))
            for key in keys
            if block.get(key) is not None
        }
        data = {
            name.removesuffix("_reader"): {key: report[key] for key in _COUNTS if key in report}
            for name, report in _optional(run / DATA_REPORT).items()
        }
        start = base or trainer.get("load_parameters") or model.get("pretrained")
        # It may be a path from the folder that the run was started in.
        places = (folder / start for folder in run.absolute().parents) if start else ()
        start = next(map(str, filter(os.path.exists, places)), start)
        named = _base_of_run(start, seen | {run.resolve()}) or _named(start)
        return cls(*named, data=data, settings=settings, scores=_scores(run, step))


def _base_of_run(place: str | None, seen: Set[Path]) -> tuple[str | None, bool] | None:
    """If the place is an earlier run or was kept by one, as from SFT to DPO."""
    path = Path(place).resolve() if place and local_path(place) else None
    for run in (path, *path.parents[:2]) if path else ():
        if run not in seen and (run / RESOLVED_CONFIG).is_file():
            earlier = History.of_run(run, 0, None, seen)
            return (earlier.base, earlier.base_is_on_hub) if earlier.base else None
    return None


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and ("/" in value or "\\" in value)


def _optional(path: Path) -> Json:
    with suppress(UserError):  # A report that is lost must not stop an export.
        return read_json(path)
    return {}


def _named(place: str | None) -> tuple[str | None, bool]:
    """A repository's id, or else only the last part of a path."""
    if not place:
        return None, False
    hub = None if local_path(place) else repository(place)
    # A relative path that has moved is spelled like an id, but was never downloaded.
    is_hubs = hub and (hub.revision or cached_snapshot(hub, Part.CONFIG))
    return (hub.repo, True) if hub and is_hubs else (Path(place).name, False)


def _scores(run: Path, step: int) -> dict[str, Json]:
    summary = _optional(run / SUMMARY)
    final = summary | {"step": summary.get("steps")}
    kept: Json = next(
        (it for it in (final, summary.get("best_checkpoint", {})) if it.get("step") == step), {}
    )
    logged: Json = {it.get("phase", ""): it for it in read_metrics(run) if it.get("step") == step}
    scores = {
        split: {
            name: (value, kept.get("intervals", {}).get(split, {}).get(name))
            for name, value in (kept.get(split) or logged.get(split, {})).items()
            if name != "step" and type(value) in (int, float)
        }
        for split in ("dev", "test")
    }
    return {split: found for split, found in scores.items() if found}
