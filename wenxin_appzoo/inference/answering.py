"""An answer, with offsets that count the characters of the passage as it was given."""

from typing import Any

import numpy as np

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.questions.windows import find_spans
from wenxin_appzoo.data.reader import Reader
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.inference.options import AnswerInferenceOptions
from wenxin_appzoo.inference.prediction_columns import answer_first
from wenxin_appzoo.models.encoder_options import QuestionAnsweringOptions


class AnswerInference(Inference):
    Options = AnswerInferenceOptions
    task = "answer"

    def __init__(
        self, options: Any, saved: SavedModel, assets: Assets, reader: Reader, device: str
    ) -> None:
        model, stated = saved.described.model, options.no_answer_threshold
        self._longest = model.get("max_answer_len", QuestionAnsweringOptions.max_answer_len)
        self._threshold = 0 if stated is None and model.get("no_answer") else stated
        super().__init__(options, saved, assets, reader, device)

    def interpret_batch(self, outputs: np.ndarray, batch: Examples) -> list[dict[str, Any]]:
        return [it._asdict() for it in find_spans(outputs, batch, self._longest, self._threshold)]

    def as_columns(self, prediction: dict[str, Any]) -> dict[str, Any]:
        first = {"prediction": None, "confidence": prediction.get("score")}
        return first | answer_first(prediction, "answer", "score")
