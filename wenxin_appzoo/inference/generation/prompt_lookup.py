"""Speculative decoding with no draft model: a reply is guessed to go on as earlier text did.

A draft is fed along with the reply's last token, which gives the logits after each of its tokens.
Tokens are then picked from those as always, until one differs from the draft. So a draft decides
only how many tokens a step gives, and never which: sampling even uses the same random numbers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, cycle, islice

import paddle
from paddle import Tensor

from wenxin_appzoo.inference.generation.batch_sampling import pick_tokens
from wenxin_appzoo.inference.generation.reply import Reply
from wenxin_appzoo.inference.generation.sampling import Sampler

# How often a match of 1, 2, ... tokens goes on, until a reply shows otherwise. The last is for all
# longer ones.
_FIRST_RATES = (0.15, 0.3, 0.45, 0.55, 0.6, 0.75)
_ADAPTATION = 0.1
# What one more token adds to a step of one. Reading the weights is most of that step.
_CPU_COST, _ACCELERATOR_COST = 0.2, 0.05
_LEAST_CHANCE = 0.25


class PromptLookup:
    """Drafts of up to `most` tokens for one reply, from its prompt and from itself."""

    def __init__(self, prompt: Sequence[int], reply: Reply, most: int | None) -> None:
        self._prompt, self.reply, self._most = prompt, reply, most or 0
        self._text: list[int] = []
        self._following: dict[int, list[int]] = defaultdict(list)  # The places after each token.
        self._matches: dict[int, int] = {}  # For a place, how many tokens before it end the text.
        self._source = self._copied = 0  # The best such place, and the last that was right.
        self._rates = list(_FIRST_RATES)
        self.draft: list[int] = []

    @property
    def settled(self) -> int:
        """How many tokens its KV cache keeps after a step. Any more are of a rejected draft."""
        return len(self._prompt) + len(self.reply.tokens) - 1

    def chances(self) -> list[float]:
        """For each token that it could draft now, the chance that it is accepted."""
        if not self._most:
            return []
        if not self._text:
            for token in self._prompt:
                self._append(token)
        for token in self.reply.tokens[len(self._text) - len(self._prompt) :]:
            self._follow(token)
        if not self._matches:
            return []
        count = min(self._most, self.reply.room - 1)
        rates = (self._rates[self._kind(ahead)] for ahead in range(count))
        return list(accumulate(rates, float.__mul__))

    def propose(self, count: int) -> list[int]:
        # A source that reaches the text's end runs on into its own copy.
        self.draft = list(islice(cycle(self._text[self._source : self._source + count]), count))
        self.reply.drafted += count
        return self.reply.tokens[-1:] + self.draft

    def _follow(self, token: int) -> None:
        """The rates learn from every guess, so one that was not drafted costs nothing."""
        if self._matches:
            is_right, kind = self._text[self._source] == token, self._kind(0)
            self._rates[kind] += _ADAPTATION * (is_right - self._rates[kind])
            self._copied = self._source if is_right else self._copied
        matches = {place: self._matches.get(place - 1, 0) + 1 for place in self._following[token]}
        self._append(token)
        # After an edit, a copy usually goes on near where it stopped.
        best = max(matches, key=lambda at: (matches[at], -abs(at - self._copied)), default=0)
        self._matches, self._source = matches, best

    def _append(self, token: int) -> None:
        self._text.append(token)
        self._following[token].append(len(self._text))

    def _kind(self, ahead: int) -> int:
        return min(self._matches[self._source] + ahead, len(self._rates)) - 1


def draft_tokens(lookups: Sequence[PromptLookup]) -> list[list[int]]:
    """What each reply of a step is fed: its last token, and a new draft.

    The likeliest tokens are drafted first, for as long as each raises the step's rate. So a large
    batch, which has no arithmetic to spare, gets only those that are nearly certain.
    """
    each = _CPU_COST if paddle.get_device() == "cpu" else _ACCELERATOR_COST
    offers = [(chance, index) for index, it in enumerate(lookups) for chance in it.chances()]
    counts, tokens, cost = [0] * len(lookups), float(len(lookups)), 1 + each * (len(lookups) - 1)
    for chance, index in sorted(offers, reverse=True):
        if chance < max(each * tokens / cost, _LEAST_CHANCE):
            break
        counts[index] += 1
        tokens, cost = tokens + chance, cost + each
    return [lookup.propose(count) for lookup, count in zip(lookups, counts, strict=True)]


def pick_verified(
    samplers: Sequence[Sampler],
    lookups: Sequence[PromptLookup],
    logits: Tensor,
    goes_on: Callable[[int], bool],
) -> Iterator[tuple[int, int, int | Exception]]:
    """For each token of a step: its reply's index, its row of `logits`, and it or an error.

    A reply has a row for its last token, and one for each of its draft. `goes_on` is asked once the
    reply has had its token.
    """
    starts = list(accumulate((len(it.draft) + 1 for it in lookups), initial=0))
    live, depth = list(range(len(samplers))), 0
    while live:
        rows, right = [starts[index] + depth for index in live], []
        own = logits if len(rows) == starts[-1] else logits.gather(paddle.to_tensor(rows))
        picks = pick_tokens([samplers[index] for index in live], own)
        for index, row, pick in zip(live, rows, picks, strict=True):
            if lookups[index].draft[depth : depth + 1] == [pick]:
                lookups[index].reply.accepted += 1
                right.append(index)
            yield index, row, pick
        live, depth = list(filter(goes_on, right)), depth + 1
