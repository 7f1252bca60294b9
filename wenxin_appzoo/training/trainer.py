"""The one training loop."""

import math
import time
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.checkpoints.run_layout import STATE_FILE
from wenxin_appzoo.checkpoints.weights import WEIGHTS_FILE, trainable_state
from wenxin_appzoo.common.device_memory import explained
from wenxin_appzoo.common.errors import Interrupted
from wenxin_appzoo.common.log import log
from wenxin_appzoo.common.registry import TRAINERS, Registrable
from wenxin_appzoo.common.signals import held, signalled
from wenxin_appzoo.common.threads import give_way
from wenxin_appzoo.data.batching import BatchPlan, Update
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.mixing import dataset_losses
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.models.metric_names import require_metric
from wenxin_appzoo.parallel.micro_batch import MicroBatch
from wenxin_appzoo.parallel.recompute import recompute_blocks
from wenxin_appzoo.training.accumulator import MetricAccumulator
from wenxin_appzoo.training.callbacks.callback import announced, start_callbacks
from wenxin_appzoo.training.dataset_losses import DatasetLosses
from wenxin_appzoo.training.evaluations import Evaluations
from wenxin_appzoo.training.gradient_cache import run_with_gradient_cache
from wenxin_appzoo.training.job import Job, limit_evaluation
from wenxin_appzoo.training.loss_scale import LossScale, handle_overflow, warn_of_overflow
from wenxin_appzoo.training.monitor import Monitor
from wenxin_appzoo.training.optimizer import Optimizer
from wenxin_appzoo.training.options import TrainerOptions
from wenxin_appzoo.training.plans import plan_updates, seed_of
from wenxin_appzoo.training.run_folder import RunFolder
from wenxin_appzoo.training.saving import OPTIMIZER_FILE, save_checkpoint
from wenxin_appzoo.training.schedule import learning_rate, schedule_warnings
from wenxin_appzoo.training.signature import best_metric_of, resume_signature
from wenxin_appzoo.training.state import State


class Trainer(Registrable):
    registry = TRAINERS
    Options: ClassVar[type] = TrainerOptions

    def __init__(self, options: TrainerOptions, job: Job) -> None:
        self.options, self.job = options, job
        self.model, self.parallel, self.ranks = job.model, job.parallel, job.parallel.ranks
        self.optimization = job.model.options.optimization
        self.precision = job.model.compute_precision
        self.best_metric = best_metric_of(options, self.model, job.data)
        self.folder = RunFolder(Path(options.output_path))
        self.state = State(course={}, step=job.manifest.step)
        self._tally = MetricAccumulator(self.model, self.ranks)  # Since the last `train` line.
        job.data.update(limit_evaluation(job.data, job.batching, options.max_eval_batches))
        self._evaluations = Evaluations(job, options.writes)
        self.callbacks = start_callbacks(job, options)

    def prepare(self, checkpoint: Path | None) -> None:
        """Everything that can refuse a run, before any file is touched."""
        job, options, marks = self.job, self.options, self._evaluations.fingerprints
        rows = job.data["train"], job.batching["train"]
        self.plan, self.total = plan_updates(
            options, *rows, self.ranks.dp_size, self.model.options.updates_per_batch
        )
        course = resume_signature(
            options, self.model, self.plan, self.total, marks, self.best_metric
        )
        self.greater_is_better = course["greater_is_better"]
        self.state = State(course)
        self.optimizer = Optimizer(self.model, self.parallel)
        if checkpoint:
            saved = State.read(checkpoint / STATE_FILE)
            self.state = saved.continued(course, checkpoint, options.allow_changes)
            self.optimizer.load_state(checkpoint / OPTIMIZER_FILE, saved.step)
            self._tally.restore(checkpoint)
            log.info(f"Resuming from {checkpoint}, after step {saved.step} of {self.total}.")
        self.state.precision = self.precision
        scale = self.state.loss_scale or {"value": self.optimization.init_loss_scaling}
        self.loss_scale = LossScale(**scale) if self.precision == "fp16" else None
        if options.is_recompute:
            recompute_blocks(self.model)
        for doubt in schedule_warnings(self.optimization, self.total):
            log.warning(doubt)
        self.prepare_callbacks(checkpoint, self.plan, self.total)
        if "dev" in job.data:
            self._check_best_metric()

    def prepare_callbacks(self, folder: Path | None, plan: BatchPlan | None, steps: int) -> None:
        saved = state.callbacks if (state := State.of(folder)) else {}
        for name, callback in self.callbacks.items():
            callback.state = saved.get(name, callback.state)
            callback.prepare(folder, plan, steps)

    def train(self) -> None:
        options, state, tally = self.options, self.state, self._tally
        self._saved_at = time.monotonic()
        folder = self.folder.path if self.ranks.is_main else None
        with (
            announced(self.callbacks.values(), self.folder.path, state.step),
            closing(Monitor(folder, self.callbacks.values(), state.step, self.total)) as monitor,
            held(),
        ):
            if not state.step and self._evaluates_at_start:
                self.evaluate(monitor)
                state.start_scores, state.scores = state.scores, {}
            if state.evaluation_due:
                self._close_step(monitor, keep=state.step not in state.provisional, resumed=True)
            for epochs, update in self.plan.updates(state.step, self.total):
                if self._out_of_patience():
                    best = state.best_step and f"step {state.best_step} was the best"
                    log.info(f"Stopping early: {best or 'every dev score was NaN'}.")
                    break
                give_way()
                measured = self._timed_update(update, tally)
                monitor.advance()
                last = state.step == self.total
                if last or _every(options.train_log_step, state.step):
                    scores = self._take(tally, training=True) | measured | {"epoch": epochs}
                    monitor.record("train", state.step, scores)
                epoch_ended = epochs % 1 == 0
                due = _every(options.eval_step, state.step) if options.eval_step else epoch_ended
                state.evaluation_due = last or due
                self._close_step(monitor, keep=epoch_ended and options.save_each_epoch)

    def update(self, update: Update, tally: MetricAccumulator) -> dict[str, float]:
        """One optimizer step. Each term is divided by its count over all ranks' micro-batches."""
        model, data = self.model, self.job.data["train"]
        seed = self.options.random_seed, self.state.step
        batches = [
            model.rows_for_update(data.take(it), [[*seed, row] for row in it]) for it in update
        ]
        for callback in self.callbacks.values():
            batches = callback.batches_for_update(batches, self.state.step)
        update, batches = list(compress(update, batches)), list(filter(None, batches))
        scale = self.loss_scale.value if self.loss_scale else 1.0
        counted, logs = batches, self.ranks.is_logging_rank
        if model.compares_rows:  # Every replica then finds the whole loss.
            counted, logs = [Examples.joined(batches)], logs and not self.ranks.dp_rank

        def finish(batch: Examples, rows: np.ndarray | None, outputs: Any) -> Tensor:
            terms = model.loss(outputs, batch)
            if rows is not None and logs:
                tally.add(terms, outputs, batch, rows)
            weight = 0.0 if rows is None else self.ranks.dp_size * scale  # Replicas average.
            counts = {name: sum(model.count(name, b) for b in counted) or 1 for name in terms}
            return paddle.add_n([term * (weight / counts[name]) for name, term in terms.items()])

        def begin(number: int, batch: Examples, counts: bool) -> None:
            paddle.seed(seed_of(self.options, self.state.step, number, self.ranks.stage))
            counts &= paddle.is_grad_enabled()
            share = counts * batch.lengths.sum() / sum(b.lengths.sum() for b in batches)
            self._tell("on_batch_begin", batch, float(self.ranks.dp_size * scale * share))

        model.train()
        self._tell("on_step_begin", self.state.step)
        shares, micro_batches = self.parallel.share(update), []
        for number, rows in shares:
            batch = batches[0].take(np.arange(1)) if rows is None else batches[number]
            starting = partial(begin, number, batch, rows is not None)
            micro_batches.append(MicroBatch(batch, partial(finish, batch, rows), starting))
        if model.compares_rows:
            numbers = [None if rows is None else number for number, rows in shares]
            whole_loss = partial(finish, counted[0], np.concatenate(update))
            run_with_gradient_cache(self.parallel, micro_batches, numbers, whole_loss)
        else:
            self.parallel.run(micro_batches)
        rate = learning_rate(self.optimization, self.state.step, self.total)
        norm = self.optimizer.step(rate, scale)
        self._tell("on_step_end", self.state.step + 1)
        handle_overflow(self.loss_scale, norm, self.state.step + 1, self.optimization)
        return {"learning_rate": rate, "grad_norm": norm}

    def evaluate(self, monitor: Monitor) -> None:
        phases = [phase for phase in ("dev", "test") if phase in self.job.data]
        self.state.scores = {p: self._score_phase(p, self.job.data[p]) for p in phases}
        for phase, scores in self.state.scores.items():
            monitor.record(phase, self.state.step, scores)

    @explained("in an evaluation", "Lower the batch_size of dev_reader and test_reader.")
    def score(self, data: Examples, batching: ReaderConfig) -> dict[str, Any]:
        """Each row counts once, on one of the ranks."""
        tally, losses = self._evaluations.accumulator(data), DatasetLosses(self.job, data, batching)

        def note(batch: Examples, rows: np.ndarray, outputs: Any) -> None:
            tally.add(terms := self.model.loss(outputs, batch), outputs, batch, rows)
            losses.add(terms, batch, rows)

        self.model.eval()
        begin = partial(self._tell, "on_eval_batch_begin")
        for _ in self.parallel.eval_batches(data, losses.batches, note, begin):
            if self.ranks.any(signalled()):
                raise Interrupted
        scores = self._take(tally, training=False) | losses.take()
        self._evaluations.observed[data.fingerprint()] = tally.taken
        return scores

    def observations(self, phase: str) -> dict[str, np.ndarray]:
        """What the Model observed of a phase's rows when they were last scored."""
        data, observed = self.job.data[phase], self._evaluations.observed
        if data.fingerprint() not in observed:  # A finished run was resumed.
            self._score_phase(phase, data)
        return observed.get(data.fingerprint(), {})  # A subclass may score other rows.

    @property
    def _evaluates_at_start(self) -> bool:
        stated = self.options.eval_on_start
        return self.model.evaluates_at_start if stated is None else stated

    def _score_phase(self, phase: str, data: Examples) -> dict[str, Any]:
        """`data` is its rows, or the first of them. Mere prompts have no loss."""
        is_prompts = self.model.options.on_policy
        scores = {} if is_prompts else self.score(data, self.job.batching[phase])
        for callback in self.callbacks.values():
            more, by_row = callback.extra_scores(phase, len(data))
            scores = scores | more
            self._evaluations.add(data, by_row)
        return scores

    def _tell(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, event)(*arguments)

    def _take(self, tally: MetricAccumulator, training: bool) -> dict[str, Any]:
        scores = tally.take()
        warn_of_overflow(scores["loss"], self.precision)
        for callback in self.callbacks.values():
            scores |= callback.metrics(training)
        return scores

    def _timed_update(self, update: Update, tally: MetricAccumulator) -> dict[str, float]:
        self._evaluations.note_update()
        start = time.perf_counter()
        measured = self.update(update, tally)
        self.state.advance(self.plan.lengths[np.concatenate(update)], time.perf_counter() - start)
        return measured

    def _close_step(self, monitor: Monitor, keep: bool, resumed: bool = False) -> None:
        """Evaluate and save as due. After a signal, save without waiting for the evaluation."""
        state = self.state
        if state.evaluation_due:
            with suppress(Interrupted):
                self.evaluate(monitor)
                state.evaluation_due = False
                if "dev" in state.scores and self.options.keep_best:
                    state.consider(self.best_metric, self.greater_is_better)
        overdue = time.monotonic() - self._saved_at >= (60 * self.options.save_minutes or math.inf)
        asked = self.ranks.any(overdue or signalled())
        final = (state.step == self.total or self._out_of_patience()) and not state.evaluation_due
        lasting = final or keep or _every(self.options.save_model_step, state.step)
        if lasting and self._evaluations.model_needs_dev:
            with suppress(Interrupted):
                self.score(self.job.data["dev"], self.job.batching["dev"])
        if lasting or asked or state.best_step == state.step or resumed:
            state.note_save(lasting)
            self._save(final)
            # Also a barrier: if one rank left now, fleetrun would kill the first mid-save.
            if self.ranks.any(signalled()):
                stopped = f"Stopped and saved after step {state.step}."
                raise Interrupted(f"{stopped} Go on with --resume.")

    def _out_of_patience(self) -> bool:
        patience = self.options.early_stopping_patience or math.inf
        return self.state.evaluations_since_best >= patience

    def _save(self, final: bool) -> None:
        """With adapters, only what is trained is saved."""
        model = self.model
        weights = trainable_state(model) if model.base else model.state_dict()
        files = {
            WEIGHTS_FILE: self.parallel.weights(weights),
            OPTIMIZER_FILE: self.optimizer.state(),
        }
        self.state.loss_scale = asdict(self.loss_scale) if self.loss_scale else None
        self.state.callbacks = {name: it.saved_state() for name, it in self.callbacks.items()}
        manifest = model.described(replace(self.job.manifest, final=final, step=self.state.step))
        target = self.folder.checkpoint(self.state.step)
        writers = [self._tally.gathered().write, *(it.on_save for it in self.callbacks.values())]
        results = [self._evaluations.write] if self.state.best_step == self.state.step else []
        save_checkpoint(target, model, manifest, self.state, files, writers, results, self.ranks)
        if self.ranks.is_main:
            self.folder.prune(self.state, self.options.save_total_limit)
        self._saved_at = time.monotonic()

    def _check_best_metric(self) -> None:
        dev = self.job.data["dev"]
        scores = self._score_phase("dev", dev.take(np.arange(1)))
        names = [name for name, value in scores.items() if isinstance(value, int | float)]
        names += dataset_losses(dev, self.job.batching["dev"]).values()
        require_metric(self.best_metric, list(dict.fromkeys(names)))


def _every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0
