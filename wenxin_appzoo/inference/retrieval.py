"""Vectors for texts, and scores for documents against a query."""

import json
from collections.abc import Iterable, Sequence
from copy import copy
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.device_memory import TO_PREDICT, explained
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.files import atomic_text
from wenxin_appzoo.common.log import log
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.items import as_items, is_one_item
from wenxin_appzoo.data.reader import Reader, Record
from wenxin_appzoo.data.report import DataReport
from wenxin_appzoo.evaluation.retrieval import unit
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.inference.options import (
    EmbeddingInferenceOptions,
    RerankerInferenceOptions,
    vector_size,
)
from wenxin_appzoo.models.probabilities import sigmoid


class RetrievalInference(Inference):
    def __init__(
        self, options: Any, saved: SavedModel, assets: Assets, reader: Reader, device: str
    ) -> None:
        self.model_settings = saved.described.model
        super().__init__(options, saved, assets, reader, device)

    def predict(self, items: Any) -> list[dict[str, Any]]:
        return list(map(self.interpret, self._outputs(as_items(items, self.reader), self.reader)))

    @explained("while predicting", TO_PREDICT)
    def _outputs(self, items: list[Any], reader: Any) -> np.ndarray:
        """A row for each item. Unlike a file, these have no report to count the cut ones."""
        reader, outputs = copy(reader), np.empty((0, 0), np.float32)
        reader.report = DataReport()
        examples = reader.encode_items(items, self.assets) if items else None
        if cut := reader.report.truncated:
            limit = reader.limit(self.assets)
            log.warning(f"{cut} of {len(items)} item(s) were cut to the model's {limit} tokens.")
        for rows, found in self.each_batch(examples, _as_is) if examples else ():
            if not len(outputs):
                outputs = np.empty((len(items), found.shape[1]), np.float32)
            outputs[rows] = found
        return outputs


class EmbeddingInference(RetrievalInference):
    Options = EmbeddingInferenceOptions
    task = "embeddings"
    reader: Any

    def __init__(
        self, options: Any, saved: SavedModel, assets: Assets, reader: Reader, device: str
    ) -> None:
        self.dimensions = options.dimensions or vector_size(saved)
        super().__init__(options, saved, assets, reader, device)

    def encode(
        self,
        texts: Any,
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """An array with a row for each text; for one text that is in no list, its vector.

        `prompt_name` is `query`, `document`, or another of the model's prompts.
        """
        if prompt is not None and (prompt_name is not None or not isinstance(prompt, str)):
            raise UserError("Give prompt as a text, or prompt_name, but not both.")
        size = _count("dimensions", dimensions, self.dimensions) or self.dimensions
        prompt = self.reader.prompt_named(prompt_name) if prompt is None else prompt
        items = as_items(texts, self.reader)
        vectors = self._outputs(items, self.reader.prompted(prompt))
        vectors = self.shortened(vectors, size) if items else np.empty((0, size), np.float32)
        return vectors[0] if is_one_item(texts, self.reader) else vectors

    def shortened(self, vectors: np.ndarray, size: int) -> np.ndarray:
        """Their first values. Vectors that had length 1 get it again, as in OpenAI's API."""
        if size == vectors.shape[-1]:
            return vectors
        cut = np.ascontiguousarray(vectors[..., :size])
        return unit(cut) if self.model_settings["normalize"] else cut

    def interpret(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"embedding": self.shortened(outputs, self.dimensions).tolist()}

    def as_text(self, prediction: dict[str, Any]) -> str:
        return json.dumps(prediction["embedding"])

    def as_columns(self, prediction: dict[str, Any]) -> dict[str, Any]:
        if self._suffix == ".parquet":  # Which would make doubles of a list.
            return prediction | {"embedding": np.array(prediction["embedding"], np.float32)}
        return prediction

    def write(self, records: Iterable[Record], predictions: Sequence[dict[str, Any]]) -> Path:
        if self._suffix != ".npy":
            return super().write(records, predictions)
        shape = len(predictions), len(predictions[0]["embedding"])
        with atomic_text(path := Path(self.options.output_path)) as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file.buffer, header)
            for prediction in predictions:
                file.buffer.write(np.array(prediction["embedding"], "<f4").tobytes())
        return path

    @property
    def _suffix(self) -> str:
        return Path(self.options.output_path).suffix.lower()


class RerankerInference(RetrievalInference):
    Options = RerankerInferenceOptions
    task = "score"

    def rerank(
        self, query: str, documents: Any, *, top_n: int | None = None
    ) -> list[dict[str, Any]]:
        """The `index`, `score` and `document` of each, the best first."""
        if not isinstance(query, str) or isinstance(documents, str):
            raise UserError("rerank takes one query, and a list of documents.")
        top_n, documents = _count("top_n", top_n), list(documents)
        scored = self.predict([(query, document) for document in documents])
        return [
            {"index": index, **scored[index], "document": documents[index]}
            for index in best_first(scored)[:top_n]
        ]

    def interpret(self, outputs: np.ndarray) -> dict[str, Any]:
        is_logit = self.model_settings["activation"] == "identity"
        return {"score": float(outputs[0] if is_logit else sigmoid(outputs)[0])}

    def as_text(self, prediction: dict[str, Any]) -> str:
        return json.dumps(prediction["score"])


def best_first(scored: Sequence[dict[str, Any]]) -> list[int]:
    return sorted(range(len(scored)), key=lambda index: -scored[index]["score"])


def _as_is(outputs: np.ndarray, batch: Examples) -> np.ndarray:
    return outputs


def _count(name: str, value: Any, most: float = np.inf) -> int | None:
    if value is not None and (not isinstance(value, Integral) or not 1 <= int(value) <= most):
        upper = f"to {most}" if most < np.inf else "up"
        raise UserError(f"{name} must be a whole number from 1 {upper}, and is {value!r}.")
    return None if value is None else int(value)
