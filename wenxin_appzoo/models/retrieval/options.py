"""Options of `Embedding` and `Reranker`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from wenxin_appzoo.checkpoints.manifest import Manifest
from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.checkpoints.sentence_transformers import read_reranker
from wenxin_appzoo.common.config.options import option
from wenxin_appzoo.common.config.run_config import RunConfig
from wenxin_appzoo.common.config.validation import checked
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.launch import launched_processes
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.options import ReaderOptions
from wenxin_appzoo.data.retrieval.rows import NEGATIVE, is_scored
from wenxin_appzoo.models.model_options import Inputs, ModelOptions
from wenxin_appzoo.models.pooling_options import (
    PoolingOptions,
    embedder_settings,
    inheriting,
    with_pretrained_pooling,
)
from wenxin_appzoo.networks.base import Network

_TEXT_KEYS = ("max_seq_len", "lower_texts", "prompts", "prompt_name")
_VECTOR_KEYS = ("normalize", "include_prompt", "truncate_dim", "similarity")


@dataclass(frozen=True, kw_only=True)
class RetrievalOptions(ModelOptions):
    in_sentence_transformers = True

    def inherited_reader(self, saved: SavedModel) -> dict[str, Any] | None:
        described = saved.described
        if (
            described.inference["type"] != self.inference_type
            and described.reader["type"] != self.reader_type
        ):
            return None
        theirs = described.reader.get("config", {})
        return {
            "type": self.reader_type,
            "config": {k: theirs[k] for k in _TEXT_KEYS if k in theirs},
        }

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        for phase, rows in data.items():
            if is_scored(rows) and len(rows) > 1 and rows["score"].min() == rows["score"].max():
                message = "has the same score in every row, which shows nothing. Check its column."
                raise config.error(f"dataset_reader.{phase}_reader.config.data_path", message)

    @classmethod
    def _manifest(
        cls, task: str, saved: SavedModel, model: dict[str, Any], reader: dict[str, Any]
    ) -> Manifest:
        """A folder's values are checked as a config's would be."""
        length, positions = reader["max_seq_len"], saved.network.max_position_embeddings
        reader = reader | {"max_seq_len": min(length or positions, positions)}
        manifest = Manifest(
            model={"type": task, **model},
            reader={"type": cls.reader_type, "config": reader},
            inference={"type": cls.inference_type},
        )
        with_data = manifest.reader | {"config": reader | {"data_path": ""}}
        checked(ModelOptions, manifest.model, str(saved.folder))
        checked(ReaderOptions, with_data, str(saved.folder))
        return manifest


@dataclass(frozen=True, kw_only=True)
class EmbeddingOptions(RetrievalOptions, PoolingOptions):
    network_kind, lm_head = ("encoder", "decoder"), False
    reader_type, inference_type = "EmbeddingReader", "EmbeddingInference"

    normalize: bool | None = option(
        None, "Scale each vector to length 1. Unset: as the pretrained embedding model, else yes."
    )
    include_prompt: bool | None = option(
        None, "Whether a prompt's tokens are pooled. Unset: as the pretrained model, else yes."
    )
    truncate_dim: int | None = option(
        None, "Keep only each vector's first values, this many.", minimum=1
    )
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] | None = option(
        None,
        "What the loss and the metrics compare vectors by: `cosine` or `dot`. Unset: as the "
        "pretrained model, else `cosine`.",
    )
    scale: float | None = option(
        None,
        "What the loss multiplies similarities by: 1 over the temperature. Unset: 20, or 1 for "
        "`dot`.",
        exclusiveMinimum=0,
    )
    matryoshka_dims: list[int] | None = option(
        None,
        "Matryoshka: add up the loss over vectors cut to each of these sizes. List the full size "
        "too.",
        minItems=1,
        items={"type": "integer", "minimum": 1},
    )

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        if not (settings := embedder_settings(saved)):
            return None
        if saved.stated.get("is_causal") is False:
            raise UserError(
                f"{saved.config_path}: a decoder with is_causal false is not supported."
            )
        return cls._manifest("Embedding", saved, *settings)

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        if not saved.manifest:
            EmbeddingOptions.recognize(saved)  # Which refuses what it cannot run.
        own = with_pretrained_pooling(self, saved, *_VECTOR_KEYS)
        usual = {"dense": [], "normalize": True, "include_prompt": True, "similarity": "cosine"}
        own = replace(own, **{key: it for key, it in usual.items() if getattr(own, key) is None})
        own = replace(own, pooling=own.pooling or saved.network.usual_pooling)
        if own.similarity not in ("cosine", "dot"):
            message = f"is {own.similarity}, which nothing is scored by. Set it to cosine or dot."
            raise config.error("model.similarity", message)
        size = own.vector_size(saved.network)
        if max(own.matryoshka_dims or [0]) > size:
            raise config.error("model.matryoshka_dims", f"must be at most the vectors' {size}.")
        log.info(f"Vectors of {size}: {own.pooling} pooling, {len(own.dense)} Dense layer(s).")
        return super(EmbeddingOptions, own).validate(config, saved, trained)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        super().check_data(config, inputs, data)
        if config.get("dataset_reader.train_reader.config.corpus_path") and data.keys() == {
            "train"
        }:
            message = "is searched by dev or test queries. Add some, or set validation_split."
            raise config.error("dataset_reader.train_reader.config.corpus_path", message)
        if "train" not in data or NEGATIVE in data["train"]["roles"]:
            return
        batching, trainer = inputs.readers["train"].options.config, config.trainer
        rows = batching.batch_size * trainer.gradient_accumulation_steps * launched_processes()
        if min(rows, len(data["train"])) == 1:
            message = "makes updates of one row, which has nothing to be compared with. Raise it."
            raise config.error("dataset_reader.train_reader.config.batch_size", message)

    def vector_size(self, network: Network) -> int:
        size = self.pooled_size(network.output_size)
        return min(size, self.truncate_dim or size)

    def head_sizes(self, network: Network) -> list[int]:
        return self.dense_sizes(network.output_size)


@dataclass(frozen=True, kw_only=True)
class RerankerOptions(RetrievalOptions):
    reader_type, inference_type = "RerankerReader", "RerankerInference"

    activation: Literal["sigmoid", "identity"] | None = option(
        None, "What makes a score of the logit. Unset: as the pretrained reranker, else `sigmoid`."
    )
    pos_weight: float = option(
        1.0, "The weight of a positive in the loss, against a negative's 1.", exclusiveMinimum=0
    )
    max_score: float | None = option(
        None,
        "Scored pairs: the score of a perfect match. Unset: the data's highest, at least 1.",
        exclusiveMinimum=0,
    )

    @classmethod
    def recognize(cls, saved: SavedModel) -> Manifest | None:
        stated = saved.stated
        regresses = stated.get("problem_type") == "regression"
        if not saved.has_head("SequenceClassification") or len(stated.get("id2label") or ()) != 1:
            return None
        if regresses and "sentence_transformers" not in stated:
            return None
        if not saved.network.suits(cls):
            if "sentence_transformers" not in stated:  # A reward model.
                return None
            raise UserError(
                f"{saved.folder} is a reranker on a {saved.network.kind}: not supported."
            )
        return cls._manifest("Reranker", saved, *read_reranker(saved.modules_folder, stated))

    def validate(self, config: RunConfig, saved: SavedModel, trained: bool) -> ModelOptions:
        known = saved.manifest or RerankerOptions.recognize(saved)
        own = inheriting(self, saved, known.model if known else {}, "activation")
        own = replace(own, activation=own.activation or "sigmoid")
        return super(RerankerOptions, own).validate(config, saved, trained)

    def check_data(self, config: RunConfig, inputs: Inputs, data: Mapping[str, Examples]) -> None:
        super().check_data(config, inputs, data)
        if config.get("model.max_score") and not any(map(is_scored, data.values())):
            config.note_unused({"model.max_score": "the data has no scored pairs"})
        for phase, rows in data.items():
            if not is_scored(rows) and NEGATIVE not in rows["roles"]:
                message = "has no negatives, and a reranker needs some. `wenxin mine` finds them."
                raise config.error(f"dataset_reader.{phase}_reader.config.data_path", message)
            low, high = (rows["score"].min(), rows["score"].max()) if is_scored(rows) else (0, 0)
            if low < 0 or high > (self.max_score or high) * (1 + 1e-6):
                message = f"has scores from {low:g} to {high:g}. Each must be 0 to model.max_score."
                raise config.error(f"dataset_reader.{phase}_reader.config.data_path", message)

    def fit_to_data(self, config: RunConfig, data: Mapping[str, Examples]) -> ModelOptions:
        highest = [float(rows["score"].max()) for rows in data.values() if is_scored(rows)]
        return replace(self, max_score=self.max_score or max(*highest, 1.0)) if highest else self

    def head_sizes(self, network: Network) -> list[int]:
        return [network.output_size**2, network.output_size, network.output_size, 1]
