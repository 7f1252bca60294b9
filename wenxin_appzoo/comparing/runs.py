"""What a run's own files say of its data. They are only read: their `imports` never run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from wenxin_appzoo.checkpoints.run_layout import DATA_REPORT, RESOLVED_CONFIG, SUMMARY
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.data.tables import data_exists

Json = dict[str, Any]
# How one file is laid out, and what it is searched among.
_FILE_KEYS = (
    *("encoding", "header", "columns", "tags", "delimiter", "sheet", "skip_lines", "skip_bad_rows"),
    *("offset_unit", "inclusive_end", "text_key", "document", "corpus_path"),
)


@dataclass(frozen=True)
class Run:
    folder: Path

    @cached_property
    def config(self) -> Json:
        return self._json(RESOLVED_CONFIG)

    def reader(self, name: str) -> Json:
        """Its block, with each path as it is found from here. Empty if there is none."""
        block = _below(self.config, "dataset_reader", name)
        if not (config := _below(block, "config")).get("data_path"):
            return {}
        stated = config["data_path"]
        entries = [self._located(it) for it in (stated if isinstance(stated, list) else [stated])]
        config = config | {"data_path": entries if isinstance(stated, list) else entries[0]}
        if corpus := config.get("corpus_path"):
            config["corpus_path"] = self._located(corpus)
        return block | {"config": config}

    def file_keys(self, name: str, path: str) -> Json | None:
        """How that reader read this file, if it did."""
        config = _below(self.reader(name), "config")
        stated = config.get("data_path")
        for entry in stated if isinstance(stated, list) else [stated]:
            own: Json = entry if isinstance(entry, dict) else {"path": entry}
            if (
                isinstance(own.get("path"), str)
                and Path(own["path"]).resolve() == Path(path).resolve()
            ):
                keys = config | {key: it for key, it in own.items() if it is not None}
                return {key: keys[key] for key in _FILE_KEYS if keys.get(key) is not None}
        return None

    @property
    def rows_read(self) -> int | None:
        return _below(self._json(DATA_REPORT), "train_reader").get("read")

    @property
    def best_step(self) -> int | None:
        return _below(self._json(SUMMARY), "best").get("step")

    @property
    def start(self) -> Path | None:
        """The weights that it began from, if they are on this machine."""
        trainer, model = (_below(self.config, name) for name in ("trainer", "model"))
        named = trainer.get("load_parameters") or trainer.get("load_checkpoint")
        named = named or model.get("pretrained")
        return Path(self._located(named)) if isinstance(named, str) else None

    def _located(self, entry: Any) -> Any:
        """A path may be relative to the folder that the run was started in."""
        if isinstance(entry, dict):
            return entry | {"path": self._located(entry.get("path"))}
        if not isinstance(entry, str):
            return entry
        folder = self.folder.resolve()
        output = str(_below(self.config, "trainer").get("output_path"))
        homes = [it for it in folder.parents if (it / output).resolve() == folder]
        if Path(output).is_absolute() or not homes:
            homes = [*folder.parents, Path.cwd()]
        places = (entry if home == Path.cwd() else str(home / entry) for home in homes)
        return next(filter(data_exists, places), str(homes[0] / entry))

    def _json(self, name: str) -> Json:
        with suppress(UserError):
            return read_json(self.folder / name)
        return {}


def runs_behind(saved: SavedModel) -> list[Run]:
    """The run that keeps it, and each earlier one, as from DPO back to SFT."""
    runs: list[Run] = []
    place: Path | None = saved.folder
    while place and (run := next(_runs_at(place), None)):
        if any(run.folder.samefile(it.folder) for it in runs):
            break
        runs.append(run)
        place = run.start
    return runs


def file_keys(runs: Sequence[Run], path: str) -> Json:
    """A file that a run has read is read in the same way, for every model."""
    names = ("dev_reader", "test_reader", "train_reader")
    found = (run.file_keys(name, path) for name in names for run in runs)
    return next((keys for keys in found if keys is not None), {})


def _runs_at(place: Path) -> Iterator[Run]:
    folders = (place, *place.resolve().parents[:2]) if place.exists() else ()
    found = (it for it in folders if (it / RESOLVED_CONFIG).is_file())
    return (Run(it.relative_to(Path.cwd()) if Path.cwd() in it.parents else it) for it in found)


def _below(block: Mapping[str, Any], *keys: str) -> Json:
    for key in keys:
        block = found if isinstance(found := block.get(key), dict) else {}
    return dict(block)
