"""A conversation as token ids, in the same way for training and generation."""

from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.conversations.exchanges import exchanges
from wenxin_appzoo.data.conversations.images import ImageMarks
from wenxin_appzoo.data.conversations.rendering import ANOTHER
from wenxin_appzoo.data.conversations.sandbox import MOST_CHARACTERS
from wenxin_appzoo.data.conversations.template_source import choose_templates
from wenxin_appzoo.data.conversations.template_text import TemplateText
from wenxin_appzoo.data.conversations.turns import Conversation
from wenxin_appzoo.data.images import ImageRef, ImageSettings
from wenxin_appzoo.data.tokenizers import Tokenizer

MOST_TURNS = 1000
_CONTEXT_CHARACTERS = 64
_CHARACTERS_AT_ONCE = 250_000  # A tokenizer takes up to 500 bytes for each.

_Pieces = dict[tuple[str, str], list[int]]  # The ids of a text, by what precedes it and itself.


class Kind(IntEnum):
    """What a token is to the loss. All but the first belong to a reply that is learned."""

    CONTEXT = 0
    PROMPT = 1  # All since the reply before it.
    EMPTY_THINK = 2
    REPLY = 3


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    kinds: np.ndarray
    images: dict[int, ImageRef] = field(default_factory=dict)  # By their first token's place.

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class _Span:
    """Where a reply lies in a text: from its generation prompt through its end token."""

    start: int
    stop: int
    learned: bool
    ends_before: int  # The end tokens up to and including that of the reply before it.
    empty_think: int = 0  # In characters.


class ChatTemplate:
    """A faulty template is a UserError. A conversation that it cannot take is a ValueError.

    A conversation's images are opened ones. `stops` are the model's own end tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stated: str | None = None,
        images: ImageSettings | None = None,
        *,
        stops: Collection[int] = (),
        enable_thinking: bool | None = None,
        default_system: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        # Rows repeat their system prompt and role markers. A batch would wake threads, at a cost.
        self._tokenized = lru_cache(32)(lambda text: tokenizer.ids([text])[0])
        self._marks = ImageMarks(tokenizer, images) if images else None
        self.defaults = {"enable_thinking": enable_thinking, "default_system": default_system}
        templates = choose_templates(tokenizer, stated, **self.defaults)
        self._text_with = partial(TemplateText, templates, tokenizer, self._marks)
        try:
            self.text = self._text_with({})
            if default_system and not self.text.writes_system(default_system):
                raise ValueError("it leaves out config.default_system")
        except ValueError as error:
            raise UserError(
                f"The chat template cannot be used: {error}. Correct it, or {ANOTHER}."
            ) from None
        self.end_ids = frozenset(i for i in (self.text.end_id, tokenizer.eos_id) if i is not None)
        self._stops = self.end_ids.union(stops)
        self._variants: dict[bool, ChatTemplate] = {}

    def thinking(self, enabled: bool | None) -> "ChatTemplate":
        """The same template, with another `enable_thinking`. None leaves it as it is."""
        if enabled is None:
            return self
        if enabled not in self._variants:
            self._variants[enabled] = self._with({"enable_thinking": enabled})
        return self._variants[enabled]

    def given(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        """The same template, with these variables. One that it does not read is a ValueError."""
        if variables.keys() <= {"enable_thinking"}:
            return self.thinking(variables.get("enable_thinking"))
        for name in variables.keys() - {"enable_thinking"}:
            if not self.text.reads(name):
                raise ValueError(f"'{name:.80}' is not supported by this chat template")
        return self._with(variables)

    def _with(self, variables: Mapping[str, Any]) -> "ChatTemplate":
        variant = copy(self)
        variant.text, variant._variants = self._text_with(self.text.stated | dict(variables)), {}
        return variant

    def encode_prompt(self, conversation: Conversation) -> list[int]:
        return next(self._sequences(conversation.context(), prompt=True)).ids.tolist()

    def encode(self, conversation: Conversation) -> Iterator[Tokens]:
        """The sequences that teach a conversation's learned replies, of which it closes with one.

        Each reply follows just the prompt that generation would give it. So one sequence holds
        them all, unless the template rewrites history. That of the last reply comes last.
        """
        if self.text.end is None:
            raise UserError(
                "The chat template ends a reply with no special token, so a model would never "
                "learn to stop. Put {{ eos_token }} after each reply, in config.chat_template."
            )
        return self._sequences(conversation, prompt=False)

    def encode_whole(self, conversation: Conversation) -> list[int]:
        """All that it writes, with whatever follows the last end token."""
        text = self.text.whole(conversation)
        return self._ids(text, 0, len(text), {})

    def rough_length(self, conversation: Conversation) -> int:
        """Of the last reply's sequence, without images. It takes one pass of the template."""
        _, text = self.text.exchange(conversation)
        return len(self._ids(text, 0, len(text), {}))

    def last_reply(self, conversation: Conversation) -> str:
        """The last turn, as a model would generate it after the others."""
        asked, written = self.text.exchange(conversation)
        return written[len(self.text.stem(asked)) :].removesuffix(self.text.end or "")

    def _sequences(self, conversation: Conversation, prompt: bool) -> Iterator[Tokens]:
        """A text is cut where each reply begins, since a prompt for generation would end there."""
        if why := why_too_large(conversation):
            raise ValueError(why)
        tokens = partial(self._tokens, known={})
        # The text so far, and the replies that are still in it as they were first written.
        text, spans, images = "", list[_Span](), list[ImageRef]()

        def rewritten_by(new: str) -> Iterator[Tokens]:
            """The replies that `new` does not keep are learned now, in the text that they had."""
            lost: list[_Span] = []
            while spans and not new.startswith(text[: spans[-1].stop]):
                lost.insert(0, spans.pop())
            while lost and not lost[-1].learned:
                lost.pop()
            if lost:
                yield tokens(text[: lost[-1].stop], _as_context(spans) + lost, images)

        replies = exchanges(self.text, conversation, check=not prompt) if self.text.end else ()
        for so_far, (asked, written, empty, reply) in replies:
            yield from rewritten_by(asked)
            span = _Span(len(asked), len(written), False, text.count(self.text.end or ""))
            if so_far.turns[-1].learned:
                whole = asked + empty + reply
                own = replace(span, stop=len(whole), learned=True, empty_think=len(empty))
                if len(so_far.turns) == len(conversation.turns):
                    yield tokens(whole, [*spans, own], so_far.images)
                    return
                if whole == written:
                    span = own
                else:
                    yield tokens(whole, [*_as_context(spans), own], so_far.images)
            yield from rewritten_by(written)
            text, images = written, so_far.images
            if written.startswith(asked):
                spans.append(replace(span, empty_think=self.text.empty_length(asked, written)))
            elif written.startswith(stem := self.text.stem(asked)):
                spans.append(replace(span, start=len(stem)))
        if prompt:
            asked = self.text.prompt(conversation, check=True)
            yield from rewritten_by(asked)
            yield tokens(asked, spans, conversation.images)

    def _tokens(
        self,
        text: str,
        spans: list[_Span],
        images: list[ImageRef],
        known: _Pieces,
    ) -> Tokens:
        ids: list[int] = []
        cuts, done = list[list[int]](), 0
        for span in spans:
            cuts.append([])
            for stop in (span.start, span.start + span.empty_think, span.stop):
                ids += self._ids(text, done, stop, known)
                cuts[-1].append(len(ids))
                done = stop
        ids += self._ids(text, done, len(text), known)
        tokens = Tokens(np.array(ids, np.int32), np.zeros(len(ids), np.int8))
        after_ends = np.flatnonzero(tokens.ids == self.text.end_id) + 1
        for span, (start, answer, stop) in zip(spans, cuts, strict=True):
            if not span.learned:
                continue
            if early := self._stops.intersection(ids[start : stop - 1]):
                token = self._tokenizer.decode([min(early)])
                raise ValueError(f"a reply contains {token}, which would end it early; remove that")
            earlier = after_ends[after_ends <= start][: span.ends_before]
            tokens.kinds[earlier.max(initial=0) : start] = Kind.PROMPT
            tokens.kinds[start:answer], tokens.kinds[answer:stop] = Kind.EMPTY_THINK, Kind.REPLY
        return self._filled(tokens, images) if images else tokens

    def _filled(self, tokens: Tokens, images: list[ImageRef]) -> Tokens:
        """With each image's tokens between its marks."""
        assert self._marks
        ids, kinds, placed, added = tokens.ids, tokens.kinds, {}, 0
        for place, image in zip(self._marks.places(ids.tolist(), len(images)), images, strict=True):
            at, filling = place + added, self._marks.tokens(image.size)
            ids, kinds = np.insert(ids, at, filling), np.insert(kinds, at, [0] * len(filling))
            placed[at] = image
            added += len(filling)
        return Tokens(ids, kinds, placed)

    def _ids(self, text: str, start: int, stop: int, known: _Pieces) -> list[int]:
        """Turn by turn, so that the next sequence finds its history `known`."""
        ids, end = [], self.text.end or ""
        while start < stop:
            found = text.find(end, start, stop) if end else -1
            cut = stop if found < 0 else found + len(end)
            if cut > (most := start + _CHARACTERS_AT_ONCE):
                cut = space if (space := text.rfind(" ", most - 1000, most)) > 0 else most
            piece = text[max(0, start - _CONTEXT_CHARACTERS) : start], text[start:cut]
            if piece not in known:
                known[piece] = self._continued(*piece)
            ids += known[piece]
            start = cut
        return ids

    def _continued(self, before: str, piece: str) -> list[int]:
        """The ids that continue `before`. Alone, a piece might gain a leading space."""
        if self.text.end and (at := before.rfind(self.text.end)) > 0:
            before = before[at:]  # No token spans a special one.
        for context in (before, "\n", ""):
            known, whole = self._tokenized(context), self._tokenized(context + piece)
            if whole[: len(known)] == known:  # Else a token spans the cut.
                break
        return whole[len(known) :]


def why_too_large(conversation: Conversation) -> str | None:
    """Past these limits, the template and the tokenizer would take minutes and gigabytes."""
    turns = conversation.turns
    if len(turns) > MOST_TURNS:
        return f"{len(turns):,} turns are more than the limit of {MOST_TURNS:,}; remove some"
    size = sum(len(str(value)) for each in turns for value in each.message.values())
    if (size := size + len(str(conversation.tools))) > MOST_CHARACTERS:
        return f"{size:,} characters are more than the limit of {MOST_CHARACTERS:,}; shorten it"
    return None


def _as_context(spans: list[_Span]) -> list[_Span]:
    return [replace(span, learned=False) if span.learned else span for span in spans]
