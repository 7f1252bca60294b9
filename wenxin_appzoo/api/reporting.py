"""The files that say what a run read and how it went."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.inputs import Inputs
from wenxin_appzoo.checkpoints.run_layout import DATA_REPORT, RESOLVED_CONFIG, SUMMARY
from wenxin_appzoo.common.files import write_json
from wenxin_appzoo.common.runtime import peak_memory
from wenxin_appzoo.config import Config
from wenxin_appzoo.reports.run_page import classifier_details, write_page

if TYPE_CHECKING:
    from wenxin_appzoo.training.trainer import Trainer


def report_inputs(place: Path, config: Config, inputs: Inputs) -> None:
    write_json(place / RESOLVED_CONFIG, inputs.resolved(config))
    readers = [inputs.readers[phase] for phase in config.phases()]
    reports = {reader.name: reader.report.to_json() for reader in readers}
    if inputs.unlabelled:
        reports["unlabelled"] = inputs.unlabelled.report.to_json()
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
        **({"reference_seconds": round(state.reference_seconds, 3)} if trainer.references else {}),
        **{key: max(peak[key] for peak in peaks) for key in peaks[0]},
        **state.scores,
    }
    if state.best_step is not None:
        summary["best"] = {"step": state.best_step, trainer.best_metric: state.best_score}
    phase = next((phase for phase in ("dev", "test") if phase in job.data), None)
    seen = trainer.observations(phase) if phase else {}
    if place is None:
        return summary

    write_json(place / SUMMARY, summary)
    details: dict[str, Any] = {"phase": phase or "train"}
    if phase and {"true", "predicted", "confidence"} <= seen.keys():
        details |= classifier_details(seen, inputs.readers[phase], job.data[phase], inputs.assets)
    elif inputs.assets.template and not trainer.ranks.splits_weights:
        from wenxin_appzoo.reports.replies import sample_replies

        details["replies"] = sample_replies(trainer.model, job.data[details["phase"]])
    write_page(place, f"{inputs.model.type}: {trainer.options.output_path}", details)
    return summary
