"""The files that say what a run read and how it went."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.inputs import resolved_config
from wenxin_appzoo.checkpoints.manifest import MANIFEST_FILE
from wenxin_appzoo.checkpoints.run_layout import DATA_REPORT, RESOLVED_CONFIG, SUMMARY, checked_json
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.runtime import peak_memory
from wenxin_appzoo.config import Config
from wenxin_appzoo.models.model_options import Inputs
from wenxin_appzoo.reports.results import Results
from wenxin_appzoo.reports.run_page import write_page
from wenxin_appzoo.reports.sections import SECTIONS
from wenxin_appzoo.training.observations import read_observations
from wenxin_appzoo.training.state import State

if TYPE_CHECKING:
    from wenxin_appzoo.training.trainer import Trainer


def report_inputs(place: Path, config: Config, inputs: Inputs) -> None:
    write_json(place / RESOLVED_CONFIG, resolved_config(config, inputs))
    readers = [inputs.readers[phase] for phase in config.phases()]
    reports = {reader.name: reader.report.to_json() for reader in readers}
    reports |= {name: reader.report.to_json() for name, reader in inputs.extra_readers.items()}
    write_json(place / DATA_REPORT, reports)


def report_results(trainer: "Trainer", inputs: Inputs, place: Path | None) -> dict[str, Any]:
    """Every rank calls this; the one with a `place` writes. Returns the summary."""
    state, job = trainer.state, trainer.job
    peaks = trainer.ranks.gather(peak_memory(job.device))
    summary = {
        "steps": state.step,
        "examples": state.examples,
        "tokens": state.tokens,
        "train_seconds": round(state.train_seconds, 3),
        **{k: v for callback in trainer.callbacks.values() for k, v in callback.summary().items()},
        **{key: max(peak[key] for peak in peaks) for key in peaks[0]},
        **state.scores,
    }
    if state.start_scores:
        summary["start"] = state.start_scores
    if state.best_step is not None:
        summary["best"] = {"step": state.best_step, trainer.best_metric: state.best_score}
        summary["greater_is_better"] = trainer.greater_is_better
    phases: list[str] = [phase for phase in ("dev", "test") if phase in job.data]
    observed = {phase: trainer.observations(phase) for phase in phases}
    last = Results(trainer.model, state.step, state.scores, observed, trainer.model.dev_fit)
    best = last if state.best_step == state.step else _of_best(trainer)
    summary["intervals"] = last.intervals
    if best:
        summary["best_checkpoint"] = best.to_json()
    if place is None:
        return summary

    write_json(place / SUMMARY, summary)
    results = [best, last] if best and best is not last else [last]
    details: dict[str, Any] = {"phase": (phase := next(iter(phases), "train"))}
    for name in trainer.model.report_sections:
        details |= SECTIONS[name](job, inputs.readers[phase], phase, results[0])
    write_page(place, f"{inputs.model.type}: {trainer.options.output_path}", results, details)
    for each in reversed(results):
        for line in each.lines(is_best=each is best):
            log.info(line)
    _compare_with_start(trainer)
    return summary


def _compare_with_start(trainer: "Trainer") -> None:
    state, metric = trainer.state, trainer.best_metric
    if state.best_score is None or metric not in state.start_scores.get("dev", {}):
        return
    before, after = state.start_scores["dev"][metric], state.best_score
    said = f"The dev {metric} was {before:.4g} before training, and is {after:.4g} at its best"
    if after != before and (after > before) == trainer.greater_is_better:
        log.info(f"{said}.")
    else:
        log.warning(f"{said}: training did not improve it.")


def _of_best(trainer: "Trainer") -> Results | None:
    """From what its checkpoint has kept. The test rows may have changed since."""
    if (step := trainer.state.best_step) is None:
        return None
    folder = trainer.folder.checkpoint(step)
    kept = read_observations(folder)
    marks = {it: data.fingerprint() for it, data in trainer.job.data.items() if it != "train"}
    observed = {phase: kept[mark] for phase, mark in marks.items() if mark in kept}
    state, manifest = State.of(folder), checked_json(folder / MANIFEST_FILE)
    if not (state and manifest and "dev" in observed):
        return None
    return Results(trainer.model, step, state.scores, observed, manifest["dev_fit"])
