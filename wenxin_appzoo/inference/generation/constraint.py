"""Constrained decoding: which tokens a grammar allows next. llguidance works that out."""

import json
import threading
from functools import lru_cache
from itertools import groupby

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.inference.generation.options import SettingError

_vocabularies: dict[tuple[str, frozenset[int]], "TokenBytes"] = {}
_reading = threading.Lock()


class Constraint:
    """For one reply. Once its grammar is complete, it allows only the end tokens."""

    def __init__(self, matcher: LLMatcher, key: str) -> None:
        self._matcher, self._key = matcher, key
        self.allowed(1)  # So that most faults are found before a stream has begun.

    def allowed(self, size: int) -> np.ndarray:
        """A model may have more logits than its tokenizer has tokens."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_sound()
        return np.unpackbits(bits, count=size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error()
            why = "no reply can satisfy it" if "NoExtension" in reason else "it is too complex"
            raise SettingError(self._key, f"{why} ({reason.splitlines()[0]:.60}); simplify it")


class TokenBytes:
    """A vocabulary as bytes. A special token, such as `<think>`, is never read as text."""

    def __init__(self, assets: Assets) -> None:
        try:
            self._own = LLTokenizer(
                json.dumps(assets.tokenizer.to_json()), eos_token=sorted(assets.end_ids)
            )
        except ValueError as error:
            raise UserError(
                "Structured output and logprobs need a tokenizer that can spell any bytes, and "
                f"this model's cannot ({error!s:.200}). Leave them out."
            ) from None
        self._matcher = lru_cache(4)(lambda grammar: LLMatcher(self._own, grammar, log_level=0))

    @classmethod
    def of(cls, assets: Assets) -> "TokenBytes":
        """Reading one takes a second, so it is kept."""
        with _reading:
            if (key := (assets.tokenizer.fingerprint, assets.end_ids)) not in _vocabularies:
                _vocabularies[key] = cls(assets)
            return _vocabularies[key]

    def __getitem__(self, token: int) -> bytes:
        return self._own.decode_bytes([token]) if token < self._own.vocab_size else b""

    def terminals(self, text: str) -> list[str]:
        """A text in a grammar: its special tokens by their ids, and the rest as strings."""
        found, tokens = [], self._own.tokenize_str(text, parse_special=True)
        for is_special, run in groupby(tokens, self._own.is_special_token):
            if is_special:
                found += [f"<[{token}]>" for token in run]
            else:
                found.append(json.dumps(self._own.decode_str(list(run)), ensure_ascii=False))
        return found

    def constraint(self, grammar: str, key: str) -> Constraint:
        return Constraint(self._matcher(grammar).deep_copy(), key)
