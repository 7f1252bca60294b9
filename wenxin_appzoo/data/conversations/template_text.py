"""What a chat template writes, and what a model must generate where it stops."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

from wenxin_appzoo.common.text import require_whole_characters
from wenxin_appzoo.data.conversations import reasoning
from wenxin_appzoo.data.conversations.images import ImageMarks
from wenxin_appzoo.data.conversations.keys import Json
from wenxin_appzoo.data.conversations.reasoning import CLOSE, KEY, OPEN, Thought
from wenxin_appzoo.data.conversations.rendering import ANOTHER, render
from wenxin_appzoo.data.conversations.turns import Conversation, Turn, turn
from wenxin_appzoo.data.tokenizers import Tokenizer

_MARK = "WenxinMark"
_ASKED = Conversation([turn("user", "?")])


class TemplateText:
    """Templates state nothing about themselves, so this finds out by having one write marks."""

    def __init__(
        self,
        templates: dict[str, str],
        tokenizer: Tokenizer,
        marks: ImageMarks | None,
        variables: dict[str, Any],
    ) -> None:
        self.templates, self._marks, self.stated = templates, marks, variables
        self.variables = variables | {
            key: value
            for key, value in tokenizer.settings.items()
            if key.endswith(("_token", "_special_tokens")) and value and type(value) in (str, list)
        }
        self.wraps_answers = False
        before, found, after = self._answered(_MARK).rpartition(_MARK)
        if not found:
            raise ValueError("it does not write the content of `messages`")
        self.wraps_answers = before.rstrip().endswith("<response>")
        self.end_id = _first_special(tokenizer, after.replace("</response>", ""))
        self.end = None if self.end_id is None else tokenizer.decode([self.end_id])
        self.thinks = any(OPEN in text or CLOSE in text for text in templates.values())
        self._writes_key = self._keeps_tags = self._writes_images = False
        with suppress(ValueError):
            self._writes_key = _MARK in self._answered("!", **{KEY: _MARK})
        with suppress(ValueError):
            before, found, _ = self._answered(f"{OPEN}\n{_MARK}\n{CLOSE}\n\n!").partition(_MARK)
            self._keeps_tags = bool(found) and CLOSE not in before.rpartition("?")[2]
        with suppress(ValueError):
            image = _case([{"role": "user", "content": [{"type": "image"}]}], [], True)
            self._writes_images = bool(marks and marks.are_in(*self._run([image])))

    def prompt(self, conversation: Conversation, check: bool = False) -> str:
        """The conversation, and the opening of a reply to it. `check` that nothing is left out."""
        return self._render([(conversation, True)], conversation if check else None)[0]

    def whole(self, conversation: Conversation) -> str:
        return self._render([(conversation, False)], conversation)[0]

    def exchange(self, conversation: Conversation, check: bool = False) -> tuple[str, str]:
        """The prompt for the reply that closes a conversation, and all through that reply's end."""
        cases = [(conversation.until(-1), True), (conversation, False)]
        asked, text = self._render(cases, conversation if check else None)
        return asked, "".join(text.rpartition(self.end)[:2]) if self.end else text

    def stem(self, prompt: str) -> str:
        """A prompt without the part of a `<think>` block that it may end with."""
        return prompt.removesuffix(reasoning.begun_block(prompt)) if self.thinks else prompt

    def reply(self, conversation: Conversation, prompt: str, written: str) -> tuple[str, str]:
        """The last turn, as it must follow `prompt`: the rest of an empty block, and the text.

        `prompt` and `written` are the conversation's `exchange`.
        """
        message, stem = conversation.turns[-1].message, self.stem(prompt)
        if message.get(KEY, "").strip() and not (self.thinks or self._writes_key):
            raise ValueError(
                f"the chat template leaves out {KEY}; give the reasoning's key null in "
                f"config.columns, put it at the start of the reply between {OPEN} and {CLOSE}, or "
                f"{ANOTHER}"
            )
        thought = Thought.of(message) if self.thinks else Thought("", message["content"])
        shown, stripped = self._as_written(message, thought)
        if shown != message:
            _, written = self.exchange(_with_last(conversation, shown))
        if not written.startswith(stem) or len(written) == len(stem):
            raise ValueError(
                f"the chat template does not write turn {len(conversation.turns)} as the model "
                f"would generate it, after the same prompt and with {self.end}; {ANOTHER}"
            )
        text = written[len(stem) :]
        if stripped:
            text = stripped + reasoning.without_empty_block(text)
        if not _holds(text, (thought.reasoning or message.get(KEY, "")) + thought.answer):
            what = "the text beside a tool call" if "tool_calls" in message else "part of a reply"
            hint = f"any {CLOSE} in its answer" if CLOSE in thought.answer else "that"
            raise ValueError(f"the chat template leaves out {what}; remove {hint}, or {ANOTHER}")
        if not self.thinks:
            return "", text
        return reasoning.continuation(prompt[len(stem) :], text, bool(thought.reasoning))

    def empty_length(self, prompt: str, written: str) -> int:
        """How much of an empty block follows `prompt` in `written`."""
        if not self.thinks:
            return 0
        rest = reasoning.without_empty_block(written[len(self.stem(prompt)) :])
        return max(0, len(written) - len(rest) - len(prompt))

    def empty_block_in(self) -> Literal["prompt", "reply"] | None:
        """Where the empty block of a reply without reasoning is closed, if there is one."""
        answered = Conversation([*_ASKED.turns, turn("assistant", "!")])
        prompt, written = self.exchange(answered)
        if CLOSE in reasoning.begun_block(prompt):
            return "prompt"
        with suppress(ValueError):  # Each row reports it.
            return "reply" if self.reply(answered, prompt, written)[0] else None
        return None

    def reads(self, name: str) -> bool:
        """Whether a caller can give it a variable of this name."""
        ours = {"messages", "tools", "add_generation_prompt", "documents", *self.variables}
        if not name.isidentifier() or name in ours - self.stated.keys():
            return False
        return any(re.search(rf"(?<![\w.]){name}\b", text) for text in self.templates.values())

    def writes_system(self, text: str) -> bool:
        return _holds(self.prompt(_ASKED), text)

    def _as_written(self, message: Json, thought: Thought) -> tuple[Json, str]:
        """The message with its reasoning where the template reads it, else the block apart."""
        if not thought.block:
            return message, ""
        bare = {key: value for key, value in message.items() if key != KEY}
        if self._writes_key and thought.reasoning and (KEY in message or not self._keeps_tags):
            stated = message[KEY] if message.get(KEY, "").strip() else thought.reasoning
            return {**bare, "content": thought.answer, KEY: stated}, ""
        if self._keeps_tags:
            return {**bare, "content": thought.block + thought.answer}, ""
        return {**bare, "content": thought.answer}, thought.block

    def _answered(self, content: str, **keys: str) -> str:
        reply = Turn({"role": "assistant", "content": content, **keys})
        return self._render([(Conversation([*_ASKED.turns, reply]), False)])[0]

    def _render(
        self, cases: list[tuple[Conversation, bool]], checked: Conversation | None = None
    ) -> list[str]:
        """Each case says whether a generation prompt follows it."""
        marked, names = _marked(checked) if checked else (None, [])
        whole = [*cases, (marked, False)] if marked else cases
        texts = self._run([_case(self._messages(each), each.tools, it) for each, it in whole])
        for number, name in enumerate(names):
            if f"{_MARK}{number}_" not in texts[-1]:
                raise ValueError(f"the chat template leaves out {name}; remove that, or {ANOTHER}")
        return [
            self._marks.emptied(text) if self._marks and each.images else text
            for (each, _), text in zip(cases, texts, strict=False)
        ]

    def _messages(self, conversation: Conversation) -> list[Json]:
        turns = conversation.turns
        if self.wraps_answers:  # A client sends a reply back as it was generated.
            turns = [_unwrapped(each) if each.role == "assistant" else each for each in turns]
        if not conversation.images:
            return [each.message for each in turns]
        if self._marks is None:
            raise ValueError("this model takes no images; remove them")
        return self._marks.messages(turns, as_parts=self._writes_images)

    def _run(self, cases: list[Json]) -> list[str]:
        name = "tool_use" if cases[0]["tools"] and "tool_use" in self.templates else "default"
        texts = render(self.templates[name], {**self.variables, "documents": None}, cases)
        for text in texts:
            require_whole_characters(text)
        return texts


def _case(messages: list[Json], tools: list[Json], prompt: bool) -> Json:
    return {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}


def _unwrapped(reply: Turn) -> Turn:
    return replace(reply, message={**reply.message, "content": reasoning.unwrapped(reply.text)})


def _first_special(tokenizer: Tokenizer, text: str) -> int | None:
    for token in tokenizer.ids([text])[0]:
        special = tokenizer.decode([token]) != tokenizer.decode([token], True)
        if special and (token != tokenizer.unk_id or token == tokenizer.eos_id):
            return token
    return None


def _with_last(conversation: Conversation, message: Json) -> Conversation:
    *earlier, last = conversation.turns
    return Conversation([*earlier, replace(last, message=message)], conversation.tools)


def _marked(conversation: Conversation) -> tuple[Conversation, list[str]]:
    """A template drops what it does not know. So each part gets a numbered mark, to look for."""
    turns = [
        replace(each, message=(deepcopy if "tool_calls" in each.message else dict)(each.message))
        for each in conversation.turns
    ]
    marked = Conversation(turns, deepcopy(conversation.tools))
    parts = list(_parts(marked))
    for number, (_, holder, key) in enumerate(parts):
        holder[key] = f"{holder[key]}{_MARK}{number}_"
    return marked, [name for name, _, _ in parts]


def _parts(conversation: Conversation) -> Iterator[tuple[str, Json, str]]:
    """Each text that a template must write: what it is called, what holds it, and its key."""
    yield from (("the tools", tool["function"], "name") for tool in conversation.tools)
    for each in conversation.turns:
        calls = [call["function"] for call in each.message.get("tool_calls", [])]
        yield from (("tool calls", call, "name") for call in calls)
        for arguments in (call["arguments"] for call in calls if each.learned):
            if arguments and isinstance(arguments, dict):
                yield "a tool call's arguments", arguments, next(reversed(arguments))
        # Some templates write either calls or text, so their model never saw both as context.
        if each.text.strip() and not calls:
            yield f"the {each.role} turn", each.message, "content"
        elif each.learned and Thought.of_text(each.text).answer.strip():
            yield "the text beside a tool call", each.message, "content"


def _holds(written: str, text: str) -> bool:
    """Whether all of `text` is there, in order. A template may trim it, escape it or add to it."""
    if text.strip() in written:
        return True
    rest = iter(written.casefold())
    return all(character in rest for character in "".join(text.casefold().split()))
