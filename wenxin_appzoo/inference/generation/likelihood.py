"""The log-likelihood of given continuations, with all that they share computed once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor
from tqdm import tqdm

from wenxin_appzoo.common.device_memory import TO_PREDICT, explained
from wenxin_appzoo.data.continuations import Continuation, Ids
from wenxin_appzoo.inference.generation.decoding import PROMPT_CHUNK, EagerDecoder
from wenxin_appzoo.kernels.kv_cache import Span

_CACHED_TOKENS = 4096  # In one batch, unless a single context takes more.
_WORTH_SHARING = 64  # A batch ends before a context that would cost it so much of its prefix.


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool  # Whether each of its tokens was the likeliest.


@dataclass
class _Group:
    """The continuations of one context."""

    context: Ids
    images: Sequence[np.ndarray]
    members: dict[int, Ids] = field(default_factory=dict)  # By their place among all.

    @property
    def tails(self) -> list[Ids]:
        """What must be fed after the context. The letters of a question's choices need nothing."""
        return list(dict.fromkeys(ids[:-1] for ids in self.members.values() if len(ids) > 1))

    @property
    def length(self) -> int:
        return len(self.context) + max(map(len, self.members.values()))


@explained("while scoring", TO_PREDICT)
def log_likelihoods(
    decoder: EagerDecoder, wanted: Sequence[Continuation], batch_size: int
) -> list[Likelihood]:
    """Contexts go in sorted order, so those that open alike, as with few-shot examples, meet."""
    groups: dict[tuple[Ids, int], _Group] = {}
    for index, (context, ids, images) in enumerate(wanted):
        key = context, index if images else -1
        groups.setdefault(key, _Group(context, images)).members[index] = ids
    scorer = _Scorer(decoder)
    found: dict[int, Likelihood] = {}
    with tqdm(total=len(groups), unit="row", disable=None) as bar:
        for batch in _batches([groups[key] for key in sorted(groups)], batch_size):
            found |= scorer.score(batch)
            bar.update(len(batch))
    return [found[index] for index in range(len(wanted))]


def _batches(groups: list[_Group], size: int) -> Iterator[list[_Group]]:
    batch: list[_Group] = []
    for group in groups:
        grown = [*batch, group]
        tokens = sum(it.length * max(len(it.tails), 1) for it in grown)
        loses = len(batch) > 1 and len(_prefix(batch)) - len(_prefix(grown)) > _WORTH_SHARING
        if batch and (len(grown) > size or tokens > _CACHED_TOKENS or loses):
            yield batch
            grown = [group]
        batch = grown
    yield from [batch] if batch else []


def _prefix(batch: list[_Group]) -> Ids:
    """Equal tokens may stand for other images. A last token is fed for its logits."""
    contexts = [() if it.images else it.context[:-1] for it in batch]
    return contexts[0][: _shared(min(contexts), max(contexts))]


def _shared(a: Ids, b: Ids) -> int:
    return sum(takewhile(bool, map(eq, a, b)))


class _Scorer:
    """It keeps the keys and values of one batch's prefix for the next."""

    def __init__(self, decoder: EagerDecoder) -> None:
        self._decoder, self._decoding = decoder, decoder.start([])
        self._kept: tuple[Ids, Span] | None = None

    def score(self, batch: list[_Group]) -> dict[int, Likelihood]:
        prefix = _prefix(batch)
        span = self._span_of(prefix) if prefix else None
        for group in batch:
            self._add(group, span)
        logits = self._after([group.context[len(prefix) :] for group in batch])
        tokens: dict[int, list[np.ndarray]] = defaultdict(list)
        _pick(
            logits,
            {i: (row, ids[:1]) for row, it in enumerate(batch) for i, ids in it.members.items()},
            tokens,
        )
        self._score_tails(batch, tokens)
        self._decoding.keep([])
        joined = {index: np.concatenate(parts) for index, parts in tokens.items()}
        return {
            i: Likelihood(float(it[:, 0].sum()), bool(it[:, 1].all())) for i, it in joined.items()
        }

    def _span_of(self, prefix: Ids) -> Span:
        known, span = self._kept or ((), None)
        shared = _shared(known, prefix)
        if span and shared == len(prefix):
            return span.between(0, shared)
        index = self._decoding.add(len(prefix))
        if span and shared:
            self._decoding.caches.append(index, span.between(0, shared))
        self._after([prefix[shared:]])
        self._kept = prefix, self._decoding.caches.read(index, 0, len(prefix))
        self._decoding.keep([])
        return self._kept[1]

    def _add(self, group: _Group, past: Span | None) -> int:
        vision = self._decoder.vision_inputs(group.context, group.images)
        index = self._decoding.add(group.length, vision)
        if past:
            self._decoding.caches.append(index, past)
        return index

    def _after(self, rows: list[Ids]) -> Tensor:
        """The logits after each row. All rows end in the last chunk."""
        for left in reversed(range(0, max(map(len, rows)), PROMPT_CHUNK)):
            logits = self._decoding.feed(
                [row[-left - PROMPT_CHUNK : -left or None] for row in rows]
            )
        return logits

    def _score_tails(self, batch: list[_Group], tokens: dict[int, list[np.ndarray]]) -> None:
        """A context's first tail goes on in its own cache, and each other in a copy."""
        tails = [next(iter(it.tails), ()) for it in batch]
        sequence_of: dict[int, int] = {}
        for row, group in enumerate(batch):
            sequences = {tails[row]: row}
            if others := group.tails[1:]:
                context = self._decoding.caches.read(row, 0, len(group.context))
                sequences |= {tail: self._add(group, context) for tail in others}
                tails += others
            sequence_of |= {i: sequences[it[:-1]] for i, it in group.members.items() if it[1:]}
        wanted = {i: ids[1:] for group in batch for i, ids in group.members.items() if ids[1:]}
        done = 0
        while running := sum(len(tail) > done for tail in tails):
            part = slice(done, done := done + max(PROMPT_CHUNK // running, 1))
            fed = [tail[part] for tail in tails]
            starts = list(accumulate(map(len, fed), initial=0))
            runs = {
                i: (starts[sequence_of[i]], ids[part]) for i, ids in wanted.items() if ids[part]
            }
            _pick(self._decoding.feed(fed, every_token=True), runs, tokens)


def _pick(
    logits: Tensor, runs: dict[int, tuple[int, Ids]], tokens: dict[int, list[np.ndarray]]
) -> None:
    """Add to `tokens` each one's log-probability, and whether it is the likeliest.

    A run is some tokens, and the row of `logits` that predicts the first of them.
    """
    rows = np.concatenate([start + np.arange(len(ids)) for start, ids in runs.values()])
    targets = np.concatenate([ids for _, ids in runs.values()])
    picked = paddle.gather_nd(logits, paddle.to_tensor(np.c_[rows, targets], "int64")).numpy()
    # On a CPU, `log_softmax` takes time in the square of the vocabulary.
    best, best_prob = (it.max(axis=1).numpy()[rows] for it in (logits, F.softmax(logits)))
    table = np.c_[picked.astype(float) - best + np.log(best_prob), picked == best]
    ends = np.cumsum([len(ids) for _, ids in runs.values()])
    for index, part in zip(runs, np.split(table, ends[:-1]), strict=True):
        tokens[index].append(part)
