"""Running a language model as a teacher, over the learned tokens of another's training rows."""

import gc
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import paddle
from tqdm import tqdm

from wenxin_appzoo.checkpoints.saved import SavedModel
from wenxin_appzoo.common.device_memory import explained
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.threads import give_way
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.kernels.distillation import top_k
from wenxin_appzoo.kernels.log_probs import rows_at_once
from wenxin_appzoo.models.loading import load_trained

_TOKENS_AT_ONCE = 2048  # A batch ends with the row that passes them.
_TO_FIT = "Name a smaller or quantized teacher (`wenxin quantize`), or lower max_seq_len."

Scored = tuple[np.ndarray, np.ndarray]  # As a `TopK`.


def top_probabilities(
    saved: SavedModel, assets: Assets, rows: Examples, size: int, k: int, temperature: float
) -> Iterator[Scored]:
    """Among the first `size` ids, for each learned token in order. Then the teacher is freed."""
    with explained("for the teacher", _TO_FIT):
        model = load_trained(saved, assets, dtype="auto")
        with tqdm(desc="teacher", total=len(rows), unit="row", disable=None) as bar:
            for batch in _batches(rows):
                if (batch["targets"] >= 0).any():
                    yield from _score(model, batch, size, k, temperature)
                bar.update(len(batch))
                give_way()
    del model
    gc.collect()  # Layers refer to each other.
    if paddle.get_device().startswith("gpu"):
        paddle.device.cuda.empty_cache()


def _batches(rows: Examples) -> Iterator[Examples]:
    """In order, since flat tokens need no padding."""
    numbers = (np.cumsum(rows.lengths) - rows.lengths) // _TOKENS_AT_ONCE
    bounds = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(rows)]
    return (rows.take(np.arange(start, stop)) for start, stop in pairwise(bounds))


@paddle.no_grad()
def _score(model: Any, batch: Examples, size: int, k: int, temperature: float) -> list[Scored]:
    network, found = model.network, []
    step = rows_at_once(network.head_weight, network.head is None)
    with model.autocast():
        hidden = network(*model.inputs_with(batch, batch.lengths[:, None]))
        for start in range(0, hidden.shape[0], step):
            logits = network.logits(hidden[start : start + step])
            ids, probs = top_k(
                logits[:, :size] if size < logits.shape[1] else logits, k, temperature
            )
            found.append((ids.numpy(), probs.numpy()))
    if not all(np.isfinite(probs).all() for _, probs in found):
        raise UserError(
            f"the teacher's logits are not finite in {model.compute_precision}. Check its weights, "
            "or name an export of it in fp32."
        )
    return found
