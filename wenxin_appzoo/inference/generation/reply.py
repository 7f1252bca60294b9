"""From tokens to text, as they arrive."""

from collections.abc import Collection, Sequence
from typing import Literal

from wenxin_appzoo.data.tokenizers.tokenizer import Tokenizer
from wenxin_appzoo.inference.generation.options import Generation

_BROKEN = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.
_MOST_WAITING = 16
_MOST_PARTS = 3  # An unfinished character has at most this many bytes, and so tokens.


class Reply:
    """The text that follows one prompt. `room` is how many tokens the context still takes.

    A turn of a chat is a text of its own, and has no `prompt`: a template writes the space before.
    Special tokens other than `end_ids` stay in the text, since some mark tool calls.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Generation,
        prompt: Sequence[int],
        end_ids: Collection[int],
        room: int,
    ) -> None:
        self._decoder = _Decoder(tokenizer, mid_text=len(prompt) > 0)
        self._stops, self._end_ids = options.stop, end_ids
        self._limit = min(options.max_new_tokens, room)
        self._chunks: list[str] = []
        self._held = ""  # Text that may turn out to begin a stop string.
        self.tokens: list[int] = []
        self.drafted = self.accepted = 0  # Tokens of prompt lookup.
        self.finish_reason: Literal["stop", "length"] | None = None if room > 0 else "length"

    @property
    def text(self) -> str:
        """All that `add` has returned."""
        return "".join(self._chunks)

    @property
    def room(self) -> int:
        """How many more tokens it may get."""
        return self._limit - len(self.tokens)

    def add(self, token: int) -> str:
        """Take the next token, and return the text that no later token can change."""
        if self.finish_reason:
            raise ValueError("This reply has ended.")
        self.tokens.append(token)
        text = self._held
        if token in self._end_ids:
            self.finish_reason = "stop"
        else:
            text += self._decoder.add(token)
            if len(self.tokens) == self._limit:
                self.finish_reason = "length"
        if self.finish_reason:
            text += self._decoder.rest()

        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.finish_reason, cut = "stop", min(starts)
        else:
            cut = len(text) if self.finish_reason else possible_start(text, self._stops)
        chunk, self._held = text[:cut], text[cut:]
        self._chunks.append(chunk)
        return chunk


def possible_start(text: str, stops: Sequence[str]) -> int:
    """The first place from which `text` could still grow into a stop string, else its end."""
    starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
    return next(starts, len(text))


class _Decoder:
    """Decodes only the tokens since the text last ended on a whole character."""

    def __init__(self, tokenizer: Tokenizer, *, mid_text: bool) -> None:
        self._decode = tokenizer.decode
        # SentencePiece drops the space that begins a text, so something is decoded in front. The
        # true previous token will not do: a stray byte would spoil the bytes that follow it.
        [self._filler] = tokenizer.ids(["."])
        self._front = self._filler if mid_text else []
        self._waiting: list[int] = []
        self._given = 0  # How many characters of the waiting tokens have been returned.

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text, start = self._text(), self._given
        whole = text.rstrip(_BROKEN)
        if whole == text:
            self._front, self._waiting, self._given = self._filler, [], 0
        elif len(self._waiting) > _MOST_WAITING:  # Noise, or tokens that all end mid-character.
            whole, self._waiting = text[:-1], self._waiting[-_MOST_PARTS:]
            self._given = len(self._text()) - 1
        else:
            self._given = max(start, len(whole))
        return whole[start:]

    def rest(self) -> str:
        """What is left when no more tokens come."""
        return self._text()[self._given :]

    def _text(self) -> str:
        return self._decode(self._front + self._waiting)[len(self._decode(self._front)) :]
