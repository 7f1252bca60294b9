"""A run's batch plan, and the trainer's variation on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from wenxin_appzoo.data.batching import BatchPlan, Update
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.training.options import TrainerOptions


def plan_updates(
    options: TrainerOptions, data: Examples, batching: ReaderConfig, replicas: int, repeats: int
) -> tuple[BatchPlan, int]:
    """With the number of steps that the run makes."""
    kind = FilledPlan if options.fill_updates else BatchPlan
    micro_batches = options.gradient_accumulation_steps * replicas
    plan = kind(data, batching, micro_batches, options.random_seed)
    plan = RepeatedPlan(**vars(plan), once=plan, repeats=repeats) if repeats > 1 else plan
    return plan, options.max_steps or plan.total_updates()


class FilledPlan(BatchPlan):
    """The same micro-batches in the same order, but an update runs on into the next epoch."""

    def total_updates(self) -> int:
        return -(-self._one_by_one().total_updates() // self.micro_batches)

    def updates(self, start: int, stop: int) -> Iterator[tuple[float, Update]]:
        """An update in which an epoch ends counts as that end."""
        size = self.micro_batches
        stream = self._one_by_one().updates(start * size, stop * size)
        while group := list(islice(stream, size)):
            ends = [epochs for epochs, _ in group if epochs % 1 == 0]
            yield max(ends, default=group[-1][0]), [batch for _, (batch,) in group]

    def _one_by_one(self) -> BatchPlan:
        return BatchPlan(self.examples, self.config, 1, self.seed)


@dataclass(frozen=True)
class RepeatedPlan(BatchPlan):
    """Each update of `once`, several times in a row."""

    once: BatchPlan
    repeats: int

    def total_updates(self) -> int:
        return self.once.total_updates() * self.repeats

    def updates(self, start: int, stop: int) -> Iterator[tuple[float, Update]]:
        """An epoch ends only with the last of them."""
        first, skipped = divmod(start, self.repeats)
        stream = (
            (math.nextafter(epochs, 0) if left else epochs, update)
            for epochs, update in self.once.updates(first, -(-stop // self.repeats))
            for left in reversed(range(self.repeats))
        )
        return islice(stream, skipped, skipped + max(stop - start, 0))


def seed_of(options: TrainerOptions, step: int, micro_batch: int, stage: int) -> int:
    """Dropout depends on the micro-batch, and not on the replica or on any earlier draw."""
    entropy = [options.random_seed, step, micro_batch, stage]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
