"""What decides the rows and the rate of each step. A run resumes only if it is the same."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from wenxin_appzoo.data.batching import BatchPlan
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.mixing import DATASET_LOSS
from wenxin_appzoo.evaluation.scorer import Scorers
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.training.options import TrainerOptions


def best_metric_of(options: TrainerOptions, model: Model, data: Mapping[str, Examples]) -> str:
    usual = model.best_metric_on(data["dev"]) if "dev" in data else model.best_metric
    return options.best_metric or usual


def resume_signature(
    options: TrainerOptions,
    model: Model,
    plan: BatchPlan,
    steps: int,
    fingerprints: Mapping[str, str],
    best_metric: str,
) -> dict[str, Any]:
    """As JSON, under names that a message can show. `fingerprints` are the data's, by phase."""
    if (greater := options.greater_is_better) is None and options.keep_best:
        greater = "dev" in fingerprints and _maximizes(options, model, best_metric)
    return {
        "training data": fingerprints["train"],
        "dev data": fingerprints.get("dev"),
        **_starting_weights(options, model),
        **plan.describe(),
        "fill_updates": options.fill_updates,
        "best_metric": best_metric if options.keep_best else None,
        "greater_is_better": bool(greater),
        "number of steps": steps,
        **_scoring(options),
        **{key: value for key, value in model.settings().items() if key != "num_labels"},
        **model.options.resume_signature(),
    }


def _maximizes(options: TrainerOptions, model: Model, metric: str) -> bool:
    listed = [*model.options.reward_scorers, *options.scorers]
    if scorer := Scorers(listed, "trainer.scorers").by_name.get(metric):
        return scorer.greater_is_better is not False
    return not (metric.startswith(DATASET_LOSS) or metric == "truncated") and model.maximizes(
        metric
    )


def _scoring(options: TrainerOptions) -> dict[str, Any]:
    """They may decide which checkpoint is the best."""
    generation = asdict(options.generation)
    return {"scorers": list(map(asdict, options.scorers)), "trainer.generation": generation}


def _starting_weights(options: TrainerOptions, model: Model) -> dict[str, str | None]:
    """A config that names a checkpoint need not repeat where that run began."""
    named = {
        "model.pretrained": model.options.pretrained,
        "trainer.load_parameters": options.load_parameters,
    }
    return {
        key: name and os.path.normpath(name)
        for key, name in named.items()
        if name or not options.load_checkpoint
    }
