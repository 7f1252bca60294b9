"""How good a model is, in the runtime that serves it."""

import numpy as np
import paddle
from tqdm import tqdm

from wenxin_appzoo.data.batching import batches_by_length
from wenxin_appzoo.data.conversations.layout import scored_part
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.data.options import ReaderConfig
from wenxin_appzoo.inference.generation.decoding import PROMPT_CHUNK, EagerDecoder
from wenxin_appzoo.inference.probes import Runtime
from wenxin_appzoo.models.model import Model


def task_score(runtime: Runtime, rows: Examples, judge: Model) -> float:
    """The best metric of `judge`, which needs no weights for this."""
    judge.eval()
    batches = batches_by_length(rows.lengths, ReaderConfig(data_path="", batch_size=16))
    taken = (rows.take(batch) for batch in tqdm(batches, unit="batch", disable=None))
    seen = [judge.observe(paddle.to_tensor(runtime(batch)), batch) for batch in taken]
    joined = {key: np.concatenate([each[key] for each in seen]) for key in seen[0]}
    return judge.metrics(joined)[judge.best_metric_on(rows)]


def perplexity(decoder: EagerDecoder, rows: Examples) -> float:
    """Of the learned tokens, through the cache, as a prompt is read."""
    total, count = 0.0, 0
    for index in tqdm(range(len(rows)), unit="row", disable=None):
        row = rows.take(np.array([index]))
        ids, targets = scored_part(row)
        vision = decoder.vision_inputs(ids.tolist(), images_of(row)[0])
        decoding = decoder.start([len(ids)], [vision])
        for start in range(0, len(ids), PROMPT_CHUNK):
            chunk = slice(start, start + PROMPT_CHUNK)
            logits = decoding.feed([ids[chunk].tolist()], every_token=True)
            total += _loss(logits.numpy(), targets[chunk])
        count += int((targets >= 0).sum())
    return float(np.exp(min(total / count, 80)))


def _loss(logits: np.ndarray, targets: np.ndarray) -> float:
    logits, targets = logits[targets >= 0], targets[targets >= 0]
    logits -= logits.max(axis=1, keepdims=True)
    picked = logits[np.arange(len(targets)), targets]
    return float((np.log(np.exp(logits, out=logits).sum(axis=1)) - picked).sum())
