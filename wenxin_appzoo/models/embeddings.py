"""Fitting the embeddings and the LM head of a file to a model with another vocabulary."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from wenxin_appzoo.checkpoints.param_state import Source, set_source, stored_source_of
from wenxin_appzoo.models.model import Model
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD
from wenxin_appzoo.networks.vocabulary import TOKEN_AXES, Vocabulary

Spellings = Mapping[int, Sequence[int]]  # For a new token, the old ones that spelled it.


def fit_vocabulary(model: Model, old: Vocabulary, new: Vocabulary, spellings: Spellings) -> None:
    """The model's sources give them as `old`, and will give them as `new`."""
    state = model.state_dict()
    if HEAD in state and old.tied and not new.tied:
        set_source(state[HEAD], partial(_transposed, stored_source_of(state[EMBEDDING])))
    for name in state.keys() & TOKEN_AXES if spellings or old.size != new.size else ():
        read = stored_source_of(state[name])
        set_source(state[name], partial(_resized, read, TOKEN_AXES[name], new.size, spellings))


def _transposed(read: Source) -> np.ndarray:
    return np.ascontiguousarray(read().T)


def _resized(read: Source, axis: int, size: int, spellings: Spellings) -> np.ndarray:
    """A new token starts as the mean of those that spelled it.

    So it means about what they did, and its logit is never above the highest of theirs.
    """
    old = read().swapaxes(0, axis)
    shape = [size, *old.shape[1:]]
    shape[0], shape[axis] = shape[axis], shape[0]
    rows = np.zeros(shape, old.dtype).swapaxes(0, axis)
    rows[: len(old)] = old[:size]
    for token, pieces in spellings.items():
        rows[token] = old[list(pieces) or slice(None)].astype(np.float32).mean(axis=0)
    return rows.swapaxes(0, axis)
