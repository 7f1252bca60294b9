"""A model to compare: described at once, and in memory only while it is scored."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wenxin_appzoo.api.prediction import Prediction, prepare_model
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.registry import MODELS
from wenxin_appzoo.common.runtime import set_up_device
from wenxin_appzoo.common.threads import turn
from wenxin_appzoo.comparing.request import Request
from wenxin_appzoo.comparing.runs import Run, runs_behind
from wenxin_appzoo.inference.generation.options import Generation

if TYPE_CHECKING:
    from wenxin_appzoo.models.model import Model

# These decide a model's tokenizer and template, which are found before any data is read.
_ENCODING_KEYS = (
    "chat_template",
    "enable_thinking",
    "default_system",
    "vocab_path",
    "do_lower_case",
)


@dataclass(frozen=True)
class Candidate:
    name: str
    prediction: Prediction
    runs: Sequence[Run]  # The one that made it, and then those that it began from.

    @property
    def generates(self) -> bool:
        return self.prediction.saved.generates

    @property
    def only_pretrains(self) -> bool:
        return MODELS.options_of(self.prediction.saved.described.model["type"]).pretrains

    def was_chosen_on(self, path: str) -> bool:
        """Whether it is its run's best checkpoint by this file."""
        run, manifest = next(iter(self.runs), None), self.prediction.saved.manifest
        is_best = run and manifest and run.best_step == manifest.step
        return bool(run and is_best and run.file_keys("dev_reader", path) is not None)

    @contextmanager
    def loaded(self) -> Iterator["Loaded"]:
        options = self.prediction.options
        with turn():
            set_up_device(options.PADDLE_PLACE_TYPE, options.thread_num)
            loaded = Loaded(self.prediction)
            try:
                yield loaded
            finally:
                vars(loaded).clear()
                gc.collect()  # Layers refer to each other.


class Loaded:
    """Its weights are read on first use, in the one form that is asked for."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction

    @cached_property
    def inference(self) -> Any:
        return self._prediction.start()

    @cached_property
    def model(self) -> "Model":
        from wenxin_appzoo.models.loading import load_trained

        prediction = self._prediction
        return load_trained(prediction.saved, prediction.assets, dtype=prediction.options.dtype)


def find_candidates(request: Request) -> list[Candidate]:
    first, *others = candidates = [_candidate(name, request) for name in request.models]
    for other in others:
        if first.generates != other.generates:
            one, rest = (first, other) if first.generates else (other, first)
            raise UserError(
                f"{one.name} generates text and {rest.name} does not, so they share no score. "
                "Compare models of one task."
            )
        if first.only_pretrains != other.only_pretrains:
            one, rest = (first, other) if first.only_pretrains else (other, first)
            raise UserError(
                f"{one.name} has no head for the task of {rest.name}. Fine-tune it first."
            )
    if not first.generates:
        asked = {"--scorer": request.scorers, "--shots": request.shots, **request.generation}
        for key in (key for key, value in asked.items() if value or key in request.generation):
            raise UserError(f"{key} is for language models, and {first.name} is none. Drop it.")
    return candidates


def open_for_scoring(
    name: str, batch_size: int, options: dict[str, Any], reader: Mapping[str, Any] | None = None
) -> Prediction:
    """A static graph takes only the inputs of a prediction, and gives only its outputs."""
    prediction = prepare_model(name, batch_size, options, reader=reader)
    described = prediction.saved.described
    has_network = prediction.saved.generates or MODELS.is_built_in(described.model["type"])
    if described.format != "paddle" or not has_network:
        return prediction
    return replace(prediction, options=replace(prediction.options, runtime="eager"))


def _candidate(name: str, request: Request) -> Candidate:
    reader = {key: request.reader[key] for key in _ENCODING_KEYS if key in request.reader}
    prediction = open_for_scoring(name, request.batch_size, dict(request.inference), reader)
    if prediction.saved.generates:
        # The seed makes a comparison that samples repeatable.
        generation = checked(Generation, {"seed": 0, **request.generation}, "generation")
        options = replace(prediction.options, generation=generation)
        options.validate(prediction.saved, prediction.assets, prediction.reader)
        prediction = replace(prediction, options=options, assets=options.adjust(prediction.assets))
    return Candidate(name, prediction, runs_behind(prediction.saved))
