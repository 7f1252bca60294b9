"""The `<think>` block of a reply, and the part of it that a generation prompt may hold."""

import re
from typing import NamedTuple

from wenxin_appzoo.data.conversations.keys import Json
from wenxin_appzoo.data.conversations.rendering import ANOTHER

OPEN, CLOSE, KEY = "<think>", "</think>", "reasoning_content"
RESPONSE_TAGS = "<response>", "</response>"  # Around the answers of ERNIE's thinking models.
_EMPTY = re.compile(rf"\s*({OPEN}\s*)?{CLOSE}\n*")
_BEGUN = re.compile(rf"({OPEN}\s*)?({CLOSE}\s*)?\Z")
_RESPONSE = re.compile(r"<response>\n?(.*?)\n?</response>\n*", re.DOTALL)


class Thought(NamedTuple):
    """A reply, taken apart. `block` has the tags and the line breaks after them, or is empty."""

    block: str
    answer: str

    @classmethod
    def of_text(cls, text: str) -> "Thought":
        """A model whose prompt opens the block writes only its closing tag."""
        head, closed, rest = text.partition(CLOSE)
        is_opened = head.lstrip().startswith(OPEN)
        if not closed or (OPEN in head and not is_opened):
            return cls("", text)
        answer = rest.lstrip("\n")
        return cls(f"{OPEN}\n" * (not is_opened) + text[: len(text) - len(answer)].lstrip(), answer)

    @classmethod
    def of(cls, message: Json) -> "Thought":
        text, stated = message["content"], message.get(KEY, "").strip("\n")
        found, is_opened = cls.of_text(text), text.lstrip().startswith(OPEN)
        if is_opened and not found.block:
            raise ValueError(f"a reply opens {OPEN} and never closes it; add {CLOSE} and an answer")
        if not stated.strip():
            return found
        if is_opened and found.reasoning not in ("", stated.strip()):
            raise ValueError(f"a reply has reasoning both in {KEY} and in {OPEN} tags; keep one")
        return cls(f"{OPEN}\n{stated}\n{CLOSE}\n\n", found.answer if is_opened else text)

    @property
    def reasoning(self) -> str:
        return self.block.removeprefix(OPEN).rstrip("\n").removesuffix(CLOSE).strip()


def unwrapped(text: str) -> str:
    """A generated reply without the `<response>` tags that a template put around its answer."""
    answer = Thought.of_text(text).answer
    found = _RESPONSE.fullmatch(answer)
    return text.removesuffix(answer) + found[1] if found else text


def final_answer(text: str) -> str:
    return Thought.of_text(unwrapped(text)).answer


def begun_block(prompt: str) -> str:
    """What a generation prompt ends with: nothing, an opening tag, or an empty block."""
    found = _BEGUN.search(prompt[-64:])
    return found[0] if found else ""


def without_empty_block(reply: str) -> str:
    return reply[found.end() :] if (found := _EMPTY.match(reply)) else reply


def continuation(begun: str, reply: str, has_reasoning: bool) -> tuple[str, str]:
    """What must follow a prompt that ends with `begun`: the rest of an empty block, and the text.

    `reply` is what a template writes in the place of `begun`.
    """
    if has_reasoning:
        if CLOSE in begun:
            raise ValueError(
                "a reply has reasoning, but the chat template's prompt already closes <think>; "
                f"remove the reasoning, set config.enable_thinking to true, or {ANOTHER}"
            )
        if reply.startswith(begun):
            return "", reply[len(begun) :]
        return "", reply.lstrip().removeprefix(OPEN).lstrip()
    text = without_empty_block(reply)
    empty = reply[: len(reply) - len(text)]
    if CLOSE in begun:
        return "", text
    if empty.startswith(begun) or (empty and OPEN not in empty):
        return empty.removeprefix(begun), text
    return f"\n{CLOSE}\n\n", text
