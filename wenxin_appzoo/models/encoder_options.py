"""Options of the Models for regression, question answering and masked language modeling."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.models.model_options import Inputs, ModelOptions
from wenxin_appzoo.models_hub.layout import MODULES
from wenxin_appzoo.networks.base import Network

_NO_SCALE: dict[str, Any] = {"target_mean": 0.0, "target_std": 1.0}
_FARTHEST = 10  # Standard deviations.


@dataclass(frozen=True, kw_only=True)
class HeadOptions(ModelOptions):
    inference_type: ClassVar[str]
    metrics: ClassVar[tuple[str, ...]]

    @classmethod
    def manifest_for(cls, saved: SavedModel, **settings: Any) -> Manifest | None:
        """For `recognize`. The head may be on a decoder, which these Models do not take."""
        model = {"type": cls.__name__.removesuffix("Options"), **settings}
        types = {"type": cls.reader_type}, {"type": cls.inference_type}
        known = Manifest(model=model, reader=types[0], inference=types[1])
        return known if saved.network.suits(cls) else None


@dataclass(frozen=True, kw_only=True)
class RegressionOptions(HeadOptions):
    reader_type, inference_type = "RegressionReader", "RegressionInference"
    metrics = ("mse", "mae", "pearson", "spearman")

    target_mean: float | None = option(
        None, "It is added to the head's output. Unset: the mean of the training rows' numbers."
    )
    target_std: float | None = option(
        None,
        "The head's output is multiplied by it, and errors in the loss are divided. Unset: the "
        "standard deviation of the training rows' numbers.",
        exclusiveMinimum=0,
    )

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        stated = saved.stated
        has_one_output = len(stated.get("id2label") or ()) == 1 or stated.get("num_labels") == 1
        # Without the first key, or with the second, one output is a reranker's.
        is_ours = (
            stated.get("problem_type") == "regression" and "sentence_transformers" not in stated
        )
        if is_ours and has_one_output and saved.has_head("SequenceClassification"):
            return cls.manifest_for(saved, **_NO_SCALE)
        return None

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        """A trained head has its scale, and another tool's gives the numbers themselves."""
        options = super().validate(config, saved, trained)
        if not trained:
            return options
        theirs = saved.described.model
        scale = {key: theirs.get(key) or usual for key, usual in _NO_SCALE.items()}
        changed = [key for key in scale if getattr(self, key) not in (None, scale[key])]
        config.note_unused({f"model.{key}": "a trained head keeps its scale" for key in changed})
        return replace(options, **scale)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        numbers = next(iter(data.values()))["label"] if data else np.zeros(1)
        step = float(np.spacing(np.abs(numbers).max()))
        if step >= 1 and step > numbers.astype(float).std() / 100:
            log.warning(
                f"Numbers as large as these are held to the nearest {step:g}, which blurs their "
                "differences. Subtract a constant from them."
            )

    def fit_to_data(self, config: RunConfig, data: Mapping[str, Examples]) -> ModelOptions:
        if "train" not in data:
            return self
        numbers = data["train"]["label"].astype(float)
        mean = float(numbers.mean()) if self.target_mean is None else self.target_mean
        std = self.target_std or float(numbers.std()) or 1.0
        log.info(f"The head learns (number - {mean:.6g}) / {std:.6g}.")
        if np.abs(numbers - mean).mean() > _FARTHEST * std:
            log.warning(
                "The training rows are far from that scale, so it will learn them slowly. For a "
                "head on their own scale, name the model in model.pretrained, and set none."
            )
        return replace(self, target_mean=mean, target_std=std)

    def head_sizes(self, network: Network) -> list[int]:
        width = network.output_size
        return [width * width, width, width, 1]


@dataclass(frozen=True, kw_only=True)
class QuestionAnsweringOptions(HeadOptions):
    reader_type, inference_type = "QuestionReader", "AnswerInference"
    metrics = ("em", "f1")

    max_answer_len: int = option(64, "Most tokens in an answer that it gives.", minimum=1)
    no_answer: bool | None = option(
        None,
        "Whether it may say that the passage has no answer. Unset: if a training row has none.",
    )

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        return cls.manifest_for(saved) if saved.has_head("ForQuestionAnswering") else None

    def fit_to_data(self, config: RunConfig, data: Mapping[str, Examples]) -> ModelOptions:
        """Another tool's model does not say, so the rows that it is scored on decide."""
        is_known = self.no_answer or (self.no_answer is False and "train" not in data)
        if is_known or not data or config.get("model.no_answer") is not None:
            return self
        answers = next(iter(data.values())).each("answer_spans")
        if count := sum(not len(spans) for spans in answers):
            log.info(f"{count} question(s) have no answer, so the model may give none.")
        return replace(self, no_answer=count > 0)

    def head_sizes(self, network: Network) -> list[int]:
        return [2 * network.output_size, 2]


@dataclass(frozen=True, kw_only=True)
class MaskedLMOptions(HeadOptions):
    reader_type, inference_type, pretrains = "MaskingReader", "FillMaskInference", True
    metrics = ("perplexity", "acc")

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        is_embedding = (saved.modules_folder / MODULES).is_file()
        has_head = saved.has_head("ForMaskedLM", "ForPreTraining", "ForPretraining")
        return cls.manifest_for(saved) if has_head and _ties(saved) and not is_embedding else None

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        options = super().validate(config, saved, trained)
        if not _ties(saved):
            raise config.error(
                "model.type",
                f"this head is tied to the word embeddings, but {saved.config_path} has "
                "tie_word_embeddings false. To leave its own decoder out, remove that key.",
            )
        return options

    def head_sizes(self, network: Network) -> list[int]:
        width = network.hidden_size
        return [network.output_size * width, width, width, width, network.vocab_size]


def _ties(saved: SavedModel) -> bool:
    return saved.stated.get("tie_word_embeddings") is not False
