"""Which tokens make a word, and which words are masked.

A row has, for each token, its place in a word under `words`, and under `masked_ids` the id that is
to be predicted there, or -1. `mask_count` is how many tokens it aims to mask.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.random import RandomState

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.spans.offsets import UNSPACED
from wenxin_appzoo.data.spans.sequences import Span
from wenxin_appzoo.data.tokenizers import Tokenizer

MASK = "[MASK]"
SPECIAL, BEGINS, CONTINUES, MAY_BEGIN = range(4)
_UNSPACED = rf"(?=\w)[{UNSPACED}]|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]"  # And Thai to Khmer.
_WORD = re.compile(rf"((?:{_UNSPACED})+)|(?:(?!{_UNSPACED})[\w\u0300-\u036f\u0900-\u0dff])+|\S")
_LONGEST_UNSPACED_WORD = 4
_AS_MASK, _AS_MASK_OR_RANDOM = 0.8, 0.9  # As in BERT. The others stay as they are.


def mask_token(tokenizer: Tokenizer) -> tuple[str, int]:
    token = tokenizer.settings.get("mask_token")
    if not token or (index := tokenizer.token_id(token)) is None:
        raise UserError(
            "The tokenizer has no mask token. Use an encoder's that has one, or name it as "
            "mask_token in its tokenizer_config.json."
        )
    return token, index


def mask_pattern(tokenizer: Tokenizer) -> re.Pattern[str]:
    """A text may have BERT's spelling, or the model's own."""
    return re.compile("|".join(map(re.escape, (MASK, mask_token(tokenizer)[0]))))


def word_places(text: str, spans: Sequence[Span]) -> np.ndarray:
    """For each token. Within a long run of Chinese, nothing shows where a word begins."""
    words = list(_WORD.finditer(text))
    is_open = np.array([*(len(it[1] or "") > _LONGEST_UNSPACED_WORD for it in words), False])
    starts, ends = np.reshape(spans, (-1, 2)).T
    word = np.searchsorted([it.end() for it in words], starts, "right")
    is_new_character = starts >= np.r_[0, ends[:-1]]  # One may be spelled in several bytes.
    within = np.where(is_open[word] & is_new_character, MAY_BEGIN, CONTINUES)
    return np.where(np.diff(word, prepend=-1) > 0, BEGINS, within)


def choose_masks(words: np.ndarray, count: int, random: RandomState) -> np.ndarray:
    """The places of whole words with about `count` tokens, and of one word at least."""
    places = np.flatnonzero(words != SPECIAL)
    chances = random.random_sample(len(places))
    begins = (words[places] == BEGINS) | ((words[places] == MAY_BEGIN) & (chances < 0.5))
    word = np.cumsum(begins) - begins[0]
    sizes = np.bincount(word)
    order = random.permutation(len(sizes))
    taken = np.count_nonzero(np.cumsum(sizes[order]) - sizes[order] / 2 < count)
    return places[np.isin(word, order[: max(taken, 1)])]


def masked_anew(batch: Examples, seeds: list[list[int]], tokenizer: Tokenizer) -> Examples:
    """For training, where some of the chosen tokens become random ones, or stay."""
    ids = np.where(batch["masked_ids"] >= 0, batch["masked_ids"], batch["input_ids"])
    hidden, mask_id = np.full_like(ids, -1), mask_token(tokenizer)[1]
    special = [mask_id, tokenizer.pad_id, *tokenizer.wrap([])[0]]
    ordinary = np.delete(np.arange(tokenizer.vocab_size), special)
    rows = batch.by_row(ids), batch.by_row(hidden), batch.each("words"), batch["mask_count"]
    for own, own_hidden, words, count, seed in zip(*rows, seeds, strict=True):
        places = choose_masks(words, count, random := RandomState(seed))
        own_hidden[places], draws = own[places], random.random_sample(len(places))
        others = ordinary[random.randint(len(ordinary), size=len(places))]
        own[places] = np.select(
            [draws < _AS_MASK, draws < _AS_MASK_OR_RANDOM], [mask_id, others], own[places]
        )
    return batch.with_values(input_ids=ids, masked_ids=hidden)
