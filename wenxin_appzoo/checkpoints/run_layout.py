"""Where a run keeps its checkpoints and exports."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from wenxin_appzoo.checkpoints.integrity import Damaged, Needs, require_whole, to_load
from wenxin_appzoo.checkpoints.manifest import MANIFEST_FILE, OTHER_ENGINES, read_manifest
from wenxin_appzoo.common.checksums import CHECKSUMS_FILE
from wenxin_appzoo.common.drafts import remove_stale_drafts
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import read_json
from wenxin_appzoo.common.log import log

CHECKPOINTS = "save_checkpoints/checkpoints_step_"
EXPORTS = "save_inference_model/inference_step_"
STATE_FILE = "trainer_state.json"
RESOLVED_CONFIG = "config.resolved.json"
SUMMARY = "summary.json"
DATA_REPORT = "data_report.json"
METRICS = "metrics.jsonl"
REPORT_PAGE = "report.html"
EVENTS_FOLDER = "events"
REPORTS = (RESOLVED_CONFIG, METRICS, SUMMARY, DATA_REPORT, REPORT_PAGE, EVENTS_FOLDER)

_STEP_FOLDER = re.compile(r"((?:checkpoints|inference)_step_)([0-9]+)")


@contextmanager
def claimed(run: Path) -> Iterator[None]:
    """Be the only process that writes this run. The system frees the lock if we are killed."""
    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"{run} is in use by a run that is still going. Wait for it, or set another "
            "trainer.output_path."
        ) from None
    with lock:
        remove_stale_drafts(run)
        for stem in (run / CHECKPOINTS, run / EXPORTS):  # Only the lock's holder writes these.
            for draft in stem.parent.glob(f".{stem.name}*.partial"):
                shutil.rmtree(draft, ignore_errors=True)
        yield


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """Without the lines that a kill, a power cut or a full disk left unfinished."""
    events = []
    for line in (run / METRICS).read_bytes().split(b"\n") if (run / METRICS).exists() else ():
        with suppress(ValueError):
            events.append(json.loads(line.decode().strip("\0")))
    return events


def belongs_to_run(path: Path) -> bool:
    """Whether a run keeps this file, among its reports or in a checkpoint or export."""
    path = path.resolve()
    is_report = path.name in REPORTS and (path.parent / RESOLVED_CONFIG).exists()
    return is_report or (path.exists() and (path.parent / MANIFEST_FILE).exists())


def saved_steps(run: Path, kind: str) -> dict[int, Path]:
    """The folders of one kind, `CHECKPOINTS` or `EXPORTS`, in order of step."""
    return _steps_named(run / kind)


def is_run(folder: Path) -> bool:
    return any(saved_steps(folder, kind) for kind in (CHECKPOINTS, EXPORTS))


def chosen_in_run(run: Path, *, prefer_export: bool, needs: Needs = to_load) -> Path | None:
    """A run's best checkpoint, else its newest; for a damaged one, the one before it.

    None if this is not a run's folder.
    """
    checkpoints, exports = saved_steps(run, CHECKPOINTS), saved_steps(run, EXPORTS)
    if not (saves := checkpoints or exports):
        return None
    best = _best_checkpoint(run, checkpoints) if checkpoints else _best_export(exports)

    def choices() -> Iterator[Path]:
        for step in sorted(saves, key=lambda step: (step > best, -step)):
            if checkpoints and prefer_export and step in exports and _is_of(exports[step], step):
                yield exports[step]
            yield saves[step]

    return first_whole(choices(), lambda folder: require_whole(folder, needs))


def first_whole(folders: Iterable[Path], require: Callable[[Path], None]) -> Path:
    """The first that `require` accepts, with a warning for each one before it."""
    faults: list[str] = []
    for folder in folders:
        try:
            require(folder)
        except Damaged as error:
            faults.append(str(error))
            continue
        for fault in faults:
            log.warning(f"{fault} Using {folder} instead.")
        return folder
    raise Damaged("\n".join([*faults, "The run has no other checkpoint."]))


def checked_json(path: Path) -> dict[str, Any] | None:
    """A file of a checkpoint or export, unless it is missing or damaged."""
    try:
        require_whole(path.parent, lambda name: name == path.name)
        return read_json(path)
    except UserError:
        return None


def _best_checkpoint(run: Path, checkpoints: dict[int, Path]) -> int:
    newest = max(checkpoints)
    states = (checked_json(folder / STATE_FILE) for folder in reversed(checkpoints.values()))
    state = next(filter(None, states), {})
    best: int = state.get("best_step") or newest
    if state.get("step", newest) != newest and best != newest:
        log.warning(
            f"{checkpoints[newest] / STATE_FILE} is missing or damaged, so the best step is "
            f"taken from the checkpoint of step {state['step']}."
        )
    if best not in checkpoints:
        log.warning(f"The best checkpoint, of step {best}, is no longer in {run}.")
    return best if best in checkpoints else newest


def _best_export(exports: dict[int, Path]) -> int:
    """One that cannot say may be the best, and is then named as damaged."""
    manifests = {step: checked_json(folder / MANIFEST_FILE) for step, folder in exports.items()}
    best = [step for step, manifest in manifests.items() if manifest and manifest.get("best")]
    return max(best or [step for step, manifest in manifests.items() if not manifest] or exports)


def _is_of(export: Path, step: int) -> bool:
    """Whether it can stand in for that checkpoint. A converted one is always called step 1."""
    if manifest := checked_json(export / MANIFEST_FILE):
        return manifest.get("step") == step and manifest.get("format") not in OTHER_ENGINES
    return any((export / name).exists() for name in (CHECKSUMS_FILE, MANIFEST_FILE))


def correct_step(path: Path) -> Path:
    """Wenxin numbers a run's last save one too high, and its users' configs name that number."""
    named = _STEP_FOLDER.fullmatch(path.name)
    if path.exists() or not named:
        return path
    steps = _steps_named(path.with_name(named[1]))
    previous = steps.get(int(named[2]) - 1)
    if previous:
        require_whole(previous, lambda name: name == MANIFEST_FILE)
    if previous and (manifest := read_manifest(previous)) and manifest.final:
        log.warning(
            f"{path} does not exist. Wenxin numbers its last save one too high, so using the "
            f"run's last, {previous.name}."
        )
        return previous
    if not steps:
        raise UserError(f"{path} does not exist, and {path.parent} holds no step. Train first.")
    names = ", ".join(folder.name for folder in steps.values())
    raise UserError(f"{path} does not exist. These do: {names}.")


def _steps_named(stem: Path) -> dict[int, Path]:
    matches = ((_STEP_FOLDER.fullmatch(p.name), p) for p in stem.parent.glob(f"{stem.name}*"))
    return dict(sorted((int(match[2]), path) for match, path in matches if match))
