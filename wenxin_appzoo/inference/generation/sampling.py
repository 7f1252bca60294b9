"""From logits to the next token."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from wenxin_appzoo.common.errors import NotFinite
from wenxin_appzoo.inference.generation.constraint import Constraint
from wenxin_appzoo.inference.generation.options import Generation

_BLOCK = 256


class Sampler:
    """Picks the tokens of one reply. It shares no state, so a batch cannot change its draws."""

    def __init__(
        self, options: Generation, prompt: Sequence[int], constraint: Constraint | None = None
    ) -> None:
        self.options, self.constraint = options, constraint
        self._biased = np.fromiter(map(int, options.logit_bias), np.int64)
        self._biases = np.fromiter(options.logit_bias.values(), np.float64)
        self._prompt = np.unique(np.asarray(prompt, dtype=np.int64))
        self._picked: Counter[int] = Counter()
        # With the prompt in the seed, the rows of a file do not all get the same draws.
        seed = None if options.seed is None else [options.seed, len(prompt), *prompt]
        self._random = np.random.default_rng(seed)

    def pick(self, logits: np.ndarray) -> int:
        """The next token, from logits of shape [vocabulary]. It counts in later penalties."""
        tokens, probabilities = self.candidates(logits)
        return self.note(int(tokens[_drawn(probabilities, self.draw()) if len(tokens) > 1 else 0]))

    def note(self, token: int) -> int:
        """The reply has gained this token."""
        self._picked[token] += 1
        if self.constraint:
            self.constraint.advance(token)
        return token

    def draw(self) -> float:
        """The random number for a token, from 0 up to 1."""
        return self._random.random()

    def penalties(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens whose logits change, the penalty for repeating each, and what it loses."""
        options, repeats = self.options, self.options.repetition_penalty != 1
        if not (
            repeats or options.frequency_penalty or options.presence_penalty or options.logit_bias
        ):
            return np.zeros(0, np.int64), np.zeros(0), np.zeros(0)
        picked = np.fromiter(self._picked, dtype=np.int64)
        counts = np.fromiter(self._picked.values(), dtype=np.float64)
        seen = np.union1d(self._prompt, picked) if repeats else picked
        tokens = np.union1d(seen, self._biased)
        factors, amounts = np.ones(len(tokens)), np.zeros(len(tokens))
        factors[tokens.searchsorted(seen)] = options.repetition_penalty
        amounts[tokens.searchsorted(picked)] = (
            options.frequency_penalty * counts + options.presence_penalty
        )
        amounts[tokens.searchsorted(self._biased)] -= self._biases
        return tokens, factors, amounts

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may come next, and their probabilities."""
        options, scores = self.options, self._penalized(logits)
        best = scores.argmax()  # A NaN, if there is one.
        if not np.isfinite(scores[best]):
            raise NotFinite(
                f"The model gave a logit of {scores[best]}: its weights are damaged, or its "
                "arithmetic overflowed. If it ran in fp16, set inference.dtype to fp32."
            )
        if options.temperature == 0:
            return np.array([best]), np.ones(1)

        tokens = _top_k(scores, options.top_k)
        gaps = (scores if len(tokens) == len(scores) else scores[tokens]) - scores[best]
        weights = np.exp(np.divide(gaps, options.temperature, out=gaps), out=gaps)
        if options.top_p < 1:
            kept = _top_p(weights / weights.sum(), options.top_p)
            tokens, weights = tokens[kept], weights[kept]
        if options.min_p:
            kept = np.flatnonzero(weights >= options.min_p)
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights / weights.sum()

    def _penalized(self, logits: np.ndarray) -> np.ndarray:
        scores = logits.astype(np.float64)
        tokens, factors, amounts = self.penalties()
        scores[tokens] *= np.where(scores[tokens] < 0, factors, 1 / factors)
        scores[tokens] -= amounts
        if self.constraint:
            return np.where(self.constraint.allowed(len(scores)), scores, -np.inf)
        return scores


def _drawn(probabilities: np.ndarray, draw: float) -> int:
    """Where their running sum passes `draw`. Such a sum is slow, so a block is found first."""
    sums = np.add.reduceat(probabilities, np.arange(0, len(probabilities), _BLOCK)).cumsum()
    block = int(sums.searchsorted(left := draw * sums[-1], "right"))
    own = probabilities[block * _BLOCK :][:_BLOCK].cumsum()
    within = own.searchsorted(left - (sums[block - 1] if block else 0), "right")
    return block * _BLOCK + int(min(within, own.argmax()))  # Rounding must not pick a 0.


def _top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Where the `k` highest scores are, with any that tie for the last place."""
    if 0 < k < len(scores):
        return np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return np.arange(len(scores))


def _top_p(probabilities: np.ndarray, p: float) -> np.ndarray:
    """Where the fewest probabilities that add up to `p` are; never none."""
    # Those under the floor hold less than 1 - p between them, so they need no sorting.
    floor = min((1 - p) / len(probabilities), probabilities.max())
    likely = np.flatnonzero(probabilities >= floor)
    ranked = likely[np.argsort(-probabilities[likely], kind="stable")]
    return ranked[: np.searchsorted(probabilities[ranked].cumsum(), p) + 1]
