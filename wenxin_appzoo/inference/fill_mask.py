"""A text with its masks filled, and the likeliest tokens for each."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.masking.masks import mask_pattern, mask_token
from wenxin_appzoo.data.spans.offsets import UNSPACED
from wenxin_appzoo.data.spans.sequences import texts_of
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.inference.options import FillMaskInferenceOptions
from wenxin_appzoo.inference.prediction_columns import answer_first
from wenxin_appzoo.models.probabilities import softmax

_CONTINUES = "##"  # WordPiece's mark on a token that goes on with a word.
_ADDED_SPACES = re.compile(rf" +(?=[{UNSPACED}])|(?<=[{UNSPACED}]) +")  # By BERT, in a new token.


class FillMaskInference(Inference):
    Options = FillMaskInferenceOptions
    task = "fill"

    def interpret_batch(self, outputs: np.ndarray, batch: Examples) -> list[dict[str, Any]]:
        mask_id = mask_token(self.assets.tokenizer)[1]
        counts = [np.count_nonzero(ids == mask_id) for ids in batch.each("input_ids")]
        return list(map(self._fill, texts_of(batch), np.split(outputs, np.cumsum(counts)[:-1])))

    def as_text(self, prediction: dict[str, Any]) -> str:
        return " ".join(prediction["text"].split())

    def as_columns(self, prediction: dict[str, Any]) -> dict[str, Any]:
        """The confidence is that of the least certain mask."""
        least = min((it["candidates"][0]["score"] for it in prediction["masks"]), default=None)
        return {"prediction": None, "confidence": least} | answer_first(prediction, "text")

    def _fill(self, text: str, logits: np.ndarray) -> dict[str, Any]:
        """Masks in what was cut off stay as they are."""
        filled, done, masks = "", 0, []
        for found, own in zip(
            mask_pattern(self.assets.tokenizer).finditer(text), logits, strict=False
        ):
            candidates = list(self._candidates(own))
            filled, token = filled + text[done : found.start()], candidates[0]["token"]
            if rest := token.startswith(_CONTINUES) and token.removeprefix(_CONTINUES):
                filled, token = filled.rstrip(" "), rest
            filled, done = filled + token, found.end()
            masks.append({"start": found.start(), "end": done, "candidates": candidates})
        return {"text": filled + text[done:], "masks": masks}

    def _candidates(self, logits: np.ndarray) -> Iterator[dict[str, Any]]:
        tokenizer = self.assets.tokenizer
        probs = softmax(logits[None])[0, : tokenizer.vocab_size]  # The embeddings may be padded.
        count = min(self.options.top_k, len(probs))
        best = np.sort(np.argpartition(-probs, count - 1)[:count])
        for index in best[np.argsort(-probs[best], kind="stable")]:
            token = _ADDED_SPACES.sub("", tokenizer.decode(index)).strip()
            yield {"token": token, "score": round(float(probs[index]), 6)}
