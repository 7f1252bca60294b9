"""Extractive question answering: where in a passage the answer starts, and where it ends."""

import zlib
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.questions.reader import stated_answers
from wenxin_appzoo.data.questions.windows import find_spans
from wenxin_appzoo.evaluation.answers import answer_scores
from wenxin_appzoo.evaluation.intervals import Estimates, proportion
from wenxin_appzoo.models.encoder_options import QuestionAnsweringOptions
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.encoder import EncoderNetwork
from wenxin_appzoo.networks.layers.basic import linear
from wenxin_appzoo.networks.layers.tokens import Tokens

_NO_TOKEN = -1e9


class QuestionAnswering(Model):
    """A window without the answer learns to point at its own first token."""

    Options = QuestionAnsweringOptions
    inference_type = Options.inference_type
    best_metric = "f1"
    greater_is_better = {"em": True}  # noqa: RUF012
    report_sections = ()
    per_token = True

    def __init__(
        self, options: QuestionAnsweringOptions, config: EncoderNetwork, assets: Assets
    ) -> None:
        super().__init__(options, config, assets)
        self.qa_outputs = linear(config.output_size, 2, config.initializer_range)

    def forward(self, tokens: Tokens) -> Tensor:
        return self.qa_outputs(self.network(tokens))

    def loss(self, outputs: Tensor, batch: Examples) -> dict[str, Tensor]:
        lengths = batch.sequence_lengths.astype("int64")
        real = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.where(real, np.cumsum(real).reshape(real.shape) - 1, lengths.sum())
        logits = paddle.concat([outputs.astype("float32"), paddle.full([1, 2], _NO_TOKEN)])
        by_window = logits.gather(paddle.to_tensor(tokens.ravel())).reshape([*real.shape, 2])
        choices = by_window.transpose([0, 2, 1]).reshape([2 * len(lengths), -1])
        places = paddle.to_tensor(batch["answer_places"], "int64")
        return {"cross_entropy": F.cross_entropy(choices, places, reduction="sum")}

    def count(self, term: str, batch: Examples) -> float:
        return len(batch["answer_places"])

    def observe(self, outputs: Tensor, batch: Examples) -> dict[str, np.ndarray]:
        logits, options = outputs.detach().astype("float32").numpy(), self.options
        found = find_spans(logits, batch, options.max_answer_len, 0 if options.no_answer else None)
        texts = (it.answer for it in found)
        scores = np.array([*map(answer_scores, texts, stated_answers(batch), batch["is_chinese"])])
        return {"em": scores[:, 0], "f1": scores[:, 1], "passage": self.sampling_units(batch)}

    def sampling_units(self, rows: Examples) -> np.ndarray:
        return np.array([zlib.crc32(it.data) for it in rows.each("characters")])

    def metrics(self, observed: dict[str, np.ndarray]) -> dict[str, Any]:
        return {name: float(observed[name].mean()) for name in self.options.metrics}

    def estimate_scores(self, observed: dict[str, np.ndarray]) -> Estimates:
        """Questions on one passage are not independent, so the passages are the sample."""
        passage = np.unique(observed["passage"], return_inverse=True)[1]
        return {
            name: proportion(np.bincount(passage, observed[name]), np.bincount(passage))
            for name in self.options.metrics
        }

    def huggingface_config(self) -> dict[str, Any]:
        if type(self).forward is not QuestionAnswering.forward:
            return super().huggingface_config()
        return self.labelled_config("ForQuestionAnswering")
