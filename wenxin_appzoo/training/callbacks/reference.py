"""A Model's outputs under its starting weights, as DPO needs: computed once and saved with the run.

No second model stays in memory, and a resumed run never scores with weights that have moved.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from wenxin_appzoo.checkpoints.formats import open_tensors
from wenxin_appzoo.checkpoints.weights import write_tensors
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.batching import BatchPlan, batches_by_length
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.training.callbacks.callback import Callback
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.options import TrainerOptions

_FILE = "reference.safetensors"


class Reference(Callback):
    """Gives the data a `reference` column."""

    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        return job.model.needs_reference

    def prepare(self, checkpoint: Path | None, plan: BatchPlan | None, steps: int) -> None:
        self._scores: dict[str, np.ndarray] = {}  # By the fingerprint of their data.
        for phase, data in self.job.data.items():
            key, rows = _needed(phase, data, plan, steps)
            if checkpoint:
                scores = saved_scores(checkpoint, phase, data, plan, steps)
            else:
                scores = self._score(phase, rows)
            self._scores[key], self.job.data[phase] = scores, data.with_column("reference", scores)

    def on_save(self, folder: Path) -> None:
        write_tensors(folder / _FILE, self._scores)

    def summary(self) -> dict[str, Any]:
        return {"reference_seconds": round(self.state.get("seconds", 0.0), 3)}

    def _score(self, phase: str, rows: np.ndarray) -> np.ndarray:
        """A row of outputs for each row of the data; NaN for those not in `rows`."""
        log.info(f"Scoring {len(rows)} {phase} rows with the starting weights, as the reference.")
        data, start, own = self.job.data[phase], time.perf_counter(), []
        by_length = batches_by_length(data.lengths[rows], self.job.batching[phase])
        batches = [rows[batch] for batch in by_length]
        self.model.eval()
        rounds = self.job.parallel.eval_batches(
            data, batches, lambda _, at, out: own.append((at, out.numpy()))
        )
        hidden = None if self.ranks.is_main else True
        with tqdm(desc="reference", total=len(batches), disable=hidden) as bar:
            for done in rounds:
                bar.update(done)
        scored = [pair for of_rank in self.ranks.gather(own) for pair in of_rank]
        outputs = np.full((len(data), *scored[0][1].shape[1:]), np.nan, np.float32)
        for batch, values in scored:
            outputs[batch] = values
        self.state["seconds"] = self.state.get("seconds", 0.0) + time.perf_counter() - start
        return outputs


def _needed(
    phase: str, data: Examples, plan: BatchPlan | None, steps: int
) -> tuple[str, np.ndarray]:
    """The key of a phase's scores, and the rows that need one."""
    rows = plan.rows_used(steps) if plan and phase == "train" else np.arange(len(data))
    return data.fingerprint() + ("-train" if phase == "train" else ""), rows


def saved_scores(
    checkpoint: Path, phase: str, data: Examples, plan: BatchPlan | None, steps: int
) -> np.ndarray:
    key, rows = _needed(phase, data, plan, steps)
    saved = open_tensors(checkpoint / _FILE) if (checkpoint / _FILE).is_file() else {}
    if key not in saved or np.isnan(saved[key][rows]).any():
        raise UserError(
            f"{checkpoint} holds no reference scores for this {phase} data, and they cannot be "
            "computed from trained weights. Name the checkpoint of a run that had the same "
            f"{phase}_reader, or for a Dpo set model.reference_free."
        )
    return saved[key]
