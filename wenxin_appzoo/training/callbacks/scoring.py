"""Generation during training: the Scorers judge the replies to the dev and test prompts."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import Interrupted, UserError
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.signals import signalled
from wenxin_appzoo.data.batching import BatchPlan
from wenxin_appzoo.data.conversations.prompts import is_scored
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.evaluation.bootstrap import Columns
from wenxin_appzoo.evaluation.completion import Completion
from wenxin_appzoo.evaluation.scorer import Scorers
from wenxin_appzoo.inference.generation.completions import complete
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.prepacking import prepacked_copy
from wenxin_appzoo.kernels.precision import working_copies
from wenxin_appzoo.training.callbacks.callback import Callback
from wenxin_appzoo.training.job import Job
from wenxin_appzoo.training.observations import REPLY, SCORE
from wenxin_appzoo.training.options import CallbackOptions, TrainerOptions

_PROMPT_TOKENS = 8192  # In a batch, unless one prompt has more.
_CHARACTERS_KEPT = 600  # Of a reply, for the report.


class Scoring(Callback):
    def __init__(self, options: CallbackOptions, job: Job) -> None:
        super().__init__(options, job)
        self.scorers = Scorers(job.options.scorers, "trainer.scorers")
        self.generation = job.options.generation.settings(
            Generation.max_new_tokens, job.options.random_seed
        )
        self.progress = {"global_step": 0, "max_steps": 0, "epoch": 0.0}  # Under `trl`'s names.

    @classmethod
    def applies(cls, job: Job, trainer: TrainerOptions) -> bool:
        return bool(trainer.scorers) and not job.model.options.on_policy

    def prepare(self, checkpoint: Path | None, plan: BatchPlan | None, steps: int) -> None:
        step = self.job.manifest.step
        self.progress |= {"max_steps": steps or step or 1, "global_step": 0 if plan else step}
        self._epochs_a_step = plan.config.epoch / plan.total_updates() if plan else 0.0

    def on_train_begin(self, folder: Path, step: int) -> None:
        self.on_step_end(step)

    def on_step_end(self, step: int) -> None:
        self.progress |= {"global_step": step, "epoch": step * self._epochs_a_step}

    def extra_scores(self, phase: str, rows: int) -> tuple[dict[str, Any], Columns]:
        prompts = self.job.prompts[phase].shortened(rows)
        fit = np.flatnonzero(
            is_scored(prompts) & (prompts.lengths < self.model.assets.max_positions)
        )
        completions, found = self.generate(prompts.take(fit), self.generation, self.scorers)
        scores, replies = np.full((rows, found.shape[1]), np.nan), np.full(rows, "", object)
        scores[fit], replies[fit] = found, [it.text[:_CHARACTERS_KEPT] for it in completions]
        by_name = self.named(scores)
        for name, values in by_name.items():
            if missing := np.isnan(values).sum():
                log.warning(f"{name}: {missing} of {rows} {phase} rows are unscored, and left out.")
        means = {name: _mean(values) for name, values in by_name.items()}
        observed = {SCORE + name: values for name, values in by_name.items()}
        truncated = _mean(np.array([it.truncated for it in completions], float))
        return means | {"truncated": truncated}, observed | {REPLY: replies.astype(str)}

    def named(self, scores: np.ndarray) -> Columns:
        """From `[rows, scorers]`."""
        return dict(zip(self.scorers.by_name, scores.T, strict=True))

    def generate(
        self,
        prompts: Examples,
        generation: Generation,
        scorers: Scorers,
        seeds: np.ndarray | None = None,
    ) -> tuple[list[Completion], np.ndarray]:
        """All replies and their scores, on every rank. Each replica makes and scores its share.

        With `seeds`, of `[prompts, replies]`, each has several, and no signal cuts it short.
        """
        ranks, each = self.ranks, 1 if seeds is None else seeds.shape[1]
        share = np.argsort(-prompts.lengths, kind="stable")[ranks.dp_rank :: ranks.dp_size]
        most, own = max(1, self.job.options.generation_batch_size // each), []
        outcome: Any
        try:
            self.model.eval()
            is_lean = self.model.weights_dtype == "fp32"
            with prepacked_copy(self.model.network), nullcontext() if is_lean else working_copies():
                for rows in _batches(share, prompts.lengths, most):
                    if seeds is None and any(ranks.agreed([signalled()])):
                        raise Interrupted
                    own_seeds = () if seeds is None else seeds[rows].tolist()
                    own += complete(self.model, ranks, prompts.take(rows), generation, own_seeds)
            own = [replace(it, trainer_state=dict(self.progress)) for it in own]
            outcome = (share, own, scorers.score(own)) if ranks.leads_stage else None
        except (UserError, Interrupted) as error:  # The other ranks must not wait for this one.
            if isinstance(error, MemoryError) and ranks.layout.tp_size > 1:
                raise  # They are in a collective, which only this rank's exit ends.
            outcome = error
        outcomes = ranks.gather(outcome)
        for failure in (it for it in (outcome, *outcomes) if isinstance(it, BaseException)):
            raise failure
        shares, completions, scores = zip(*filter(None, outcomes), strict=True)
        order = np.concatenate(shares).repeat(each).argsort(kind="stable")
        joined = [completion for of_rank in completions for completion in of_rank]
        return [joined[index] for index in order], np.concatenate(scores)[order]


def _batches(rows: Sequence[int] | np.ndarray, lengths: np.ndarray, most: int) -> Iterator[Any]:
    """`rows` descend in length."""
    while len(rows):
        size = max(1, min(most, _PROMPT_TOKENS // lengths[rows[0]]))
        yield rows[:size]
        rows = rows[size:]


def _mean(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else float("nan")
