"""Telling a reply's reasoning from its answer, as the text arrives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.reasoning import CLOSE, OPEN, RESPONSE_TAGS, begun_block
from wenxin_appzoo.inference.generation.reply import possible_start

_LAST_TOKENS = 32  # Enough for an empty block, even at a token a byte.


@dataclass(frozen=True)
class TurnLayout:
    """`reasoning` is `open` if the prompt has begun a block, and `closed` if it has ended it."""

    reasoning: Literal["never", "optional", "open", "closed"] = "never"
    wraps_answers: bool = False

    @classmethod
    def after(cls, prompt: Sequence[int] | np.ndarray, assets: Assets) -> "TurnLayout":
        assert assets.template
        text = assets.template.text
        if not text.thinks:
            return cls("never", text.wraps_answers)
        if CLOSE in (begun := begun_block(assets.tokenizer.decode(prompt[-_LAST_TOKENS:]))):
            return cls("closed", text.wraps_answers)
        return cls("open" if begun else "optional", text.wraps_answers)


class ThinkingReader:
    def __init__(self, layout: TurnLayout) -> None:
        thinks = layout.reasoning != "never"
        self._thought = _Block(OPEN, CLOSE, layout.reasoning == "open") if thinks else None
        self._response = _Block(*RESPONSE_TAGS, is_open=False) if layout.wraps_answers else None
        self.reasoning_tokens = 0

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        """What one more token's text settles of the reasoning, and of the answer."""
        reasoning = ""
        if self._thought:
            reasoning, text = self._thought.add(text, is_last)
            self.reasoning_tokens = self._thought.pieces
        if self._response:
            text = "".join(self._response.add(text, is_last))
        return reasoning, text


class _Block:
    """A pair of tags that a text may begin with. The line breaks beside them are dropped."""

    def __init__(self, opening: str, closing: str, is_open: bool) -> None:
        self._opening, self._closing, self._is_open = opening, closing, is_open
        self._stage: Literal["before", "inside", "after"] = "before"
        self._held, self._has_text, self._added = "", False, 0
        self.pieces = 0  # Those that it took, with its tags.

    def add(self, piece: str, is_last: bool) -> tuple[str, str]:
        """The text inside it and the text after it that no later piece can change."""
        text, self._held, inside = self._held + piece, "", ""
        self._added += 1
        if self._stage == "before":
            if (begun := text.lstrip()).startswith(self._opening):
                text, self._is_open = begun.removeprefix(self._opening), True
            elif self._opening.startswith(begun) and not is_last:
                self._held = text
                return "", ""
            self._stage = "inside" if self._is_open else "after"
        if self._stage == "inside":
            self.pieces = self._added
            whole, closed, text = text.partition(self._closing)
            settled = len(whole) if closed or is_last else possible_start(whole, [self._closing])
            inside = whole[:settled].rstrip("\n")
            self._held, inside = "" if closed else whole[len(inside) :], self._trimmed(inside)
            if not closed:
                return inside, ""
            self._stage, self._has_text = "after", False
        return inside, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        text = text if self._has_text else text.lstrip("\n")
        self._has_text = self._has_text or bool(text)
        return text
