"""Texts as tokens to be scored after a context, split as lm-evaluation-harness splits them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wenxin_appzoo.data.tokenizers import Tokenizer

Ids = tuple[int, ...]


class Continuation(NamedTuple):
    """Neither `context` nor `ids` is empty. `images` are those in the context."""

    context: Ids
    ids: Ids
    images: Sequence[np.ndarray] = ()

    @property
    def positions(self) -> int:
        """The last token is only predicted."""
        return len(self.context) + len(self.ids) - 1


def opening_id(tokenizer: Tokenizer) -> int:
    """What a text with no context follows."""
    known = (it for it in (tokenizer.bos_id, tokenizer.eos_id) if it is not None)
    return next(known, tokenizer.pad_id)


def encode(text: str, tokenizer: Tokenizer) -> Ids:
    """With the tokenizer's special tokens, unless a chat template has written the first."""
    is_opened = text.startswith(tokenizer.decode([opening_id(tokenizer)]))
    return tuple(tokenizer.ids([text], special=not is_opened)[0])


def continuing(context: str, endings: Sequence[str], tokenizer: Tokenizer) -> list[Continuation]:
    """Each is tokenized with its context, since a token may depend on what precedes it."""
    ids = encode(context.rstrip(), tokenizer)
    return [Continuation(ids, encode(context + it, tokenizer)[len(ids) :]) for it in endings]


def windows(text: str, tokenizer: Tokenizer, size: int) -> Iterator[Continuation]:
    """Each token is scored once. A last, short window is filled up with earlier tokens."""
    ids = (opening_id(tokenizer), *encode(text, tokenizer))
    for start in range(1, len(ids), size):
        stop = min(start + size, len(ids))
        yield Continuation(ids[max(stop - size - 1, 0) : start], ids[start:stop])
