"""A few replies of the model that has just been trained."""

from typing import Any

import numpy as np

from wenxin_appzoo.data.conversations.prompts import records_in
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.evaluation.bootstrap import Columns
from wenxin_appzoo.inference.generation.decoding import EagerDecoder
from wenxin_appzoo.inference.generation.loop import decode
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.training.observations import REPLY, scores_in

_PROMPTS, _SCORED = 3, 8
_LONGEST_PROMPT = 1024
_OPENING = 32
_SETTINGS = Generation(max_new_tokens=48)


def scored_replies(prompts: Examples, observed: Columns) -> list[dict[str, Any]]:
    """Some that are spread evenly from the highest of the first score to the lowest."""
    scores = scores_in(observed)
    ranked = np.lexsort((observed["row"], -next(iter(scores.values()))))
    picked = ranked[np.unique(np.linspace(0, len(ranked) - 1, _SCORED).round().astype(int))]
    records = records_in(prompts.take(observed["row"][picked]))
    return [
        {
            "place": record["where"],
            "prompt": record["prompt"][-1]["content"],
            "reference": record["reference"] or "",
            "reply": str(observed[REPLY][at]),
            "scores": {name: None if np.isnan(it[at]) else it[at] for name, it in scores.items()},
        }
        for at, record in zip(picked, records, strict=True)
    ]


def sample_replies(model: Any, examples: Examples) -> list[dict[str, str]]:
    """Each prompt is a row up to its first learned token, exactly as training saw it."""
    assets, prompts, references, images = model.assets, [], [], []
    rows = zip(examples.each("input_ids"), examples.each("targets"), strict=True)
    for row, (ids, targets) in enumerate(rows):
        start = int(np.argmax(targets >= 0))
        if start == 0:  # Pretraining text is all learned, so its opening is the prompt.
            start = min(_OPENING, len(ids) // 2)
            targets = targets[: start + _SETTINGS.max_new_tokens]
        prompt = ids[: start + 1]
        image_tokens = (prompt == assets.images.token_id).sum() if assets.images else 0
        if start - image_tokens < _LONGEST_PROMPT:
            prompts.append(prompt.tolist())
            # A later question may bring more of them.
            shown = (prompt == assets.images.end_id).sum() if assets.images else 0
            images.append(images_of(examples.take(np.array([row])))[0][:shown] if shown else [])
            ended = np.append(np.isin(targets[start:], [-1, *assets.end_ids]), True)
            references.append(targets[start:][: np.argmax(ended)])
        if len(prompts) == _PROMPTS:
            break
    model.eval()
    if not prompts:
        return []
    steps = decode(EagerDecoder(model), assets, prompts, _SETTINGS, assets.max_positions, images)
    replies = {index: reply for index, reply, _ in steps}
    return [
        {
            "prompt": assets.readable(prompt)[-600:],
            "reference": assets.tokenizer.decode(reference),
            "reply": replies[index].text + " …" * (replies[index].finish_reason == "length"),
        }
        for index, (prompt, reference) in enumerate(zip(prompts, references, strict=True))
    ]
