"""A number for each row."""

from typing import Any

import numpy as np

from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.inference.options import PlainInferenceOptions
from wenxin_appzoo.inference.prediction_columns import answer_first


class RegressionInference(Inference):
    Options = PlainInferenceOptions
    task = "score"

    def interpret(self, outputs: np.ndarray) -> dict[str, Any]:
        return {"score": float(f"{outputs[0]:.7g}")}

    def as_text(self, prediction: dict[str, Any]) -> str:
        return str(prediction["score"])

    def as_columns(self, prediction: dict[str, Any]) -> dict[str, Any]:
        return answer_first(prediction, "score")
