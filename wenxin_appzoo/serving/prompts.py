"""From a request's body to the replies that it asks for."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from wenxin_appzoo.data.assets import Assets
from wenxin_appzoo.data.conversations.template import why_too_large
from wenxin_appzoo.inference.generation.constraint import TokenBytes
from wenxin_appzoo.inference.generation.grammar import constrain
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.structure import Structure, require_usable
from wenxin_appzoo.inference.generation.thinking import ThinkingReader, TurnLayout
from wenxin_appzoo.inference.generation.tool_calls import BARE, CallFormat, CallReader, shows_tools
from wenxin_appzoo.serving.batching import Continuation
from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.images import ImageGate
from wenxin_appzoo.serving.messages import conversation_of
from wenxin_appzoo.serving.requests import ChatBody, CompletionBody, GenerationBody

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions.


@dataclass
class Choice:
    job: Continuation
    echo: str = ""
    thinking: ThinkingReader | None = None
    calls: CallReader | None = None
    most_calls: int | None = None
    only_echoes: bool = False  # The one token that ends its job is dropped.

    def __post_init__(self) -> None:
        if self.job.top_logprobs is not None:
            self.bytes_of = TokenBytes.of(self.job.assets).__getitem__

    def text_of(self, token: int) -> str:
        """A part of a character is escaped, so that no two tokens look alike."""
        return self.bytes_of(token).decode(errors="backslashreplace")


class PromptBuilder:
    """For the base, or for one `adapter`. `defaults` are keys of `inference.generation`.

    Unless it `shares`, only the choices of one request reuse each other's keys and values.
    """

    def __init__(
        self,
        assets: Assets,
        context: int,
        defaults: dict[str, Any],
        images: ImageGate,
        adapter: str | None = None,
        shares: bool = True,
    ) -> None:
        assert assets.template
        self._assets, self._template, self._context = assets, assets.template, context
        self._defaults = {"temperature": 1.0, **defaults}  # OpenAI's.
        self._images, self._adapter, self._shares = images, adapter, shares
        self._call_format = CallFormat.of(assets.template)
        self._shows_tools = shows_tools(assets.template)

    def chat(self, body: ChatBody, body_bytes: int) -> list[Choice]:
        options, tools = self._options(body, self._context), body.callable_tools
        structure = Structure.of(options, tools, body.parallel_tool_calls)
        format = self._format_of_calls(structure) if tools else None
        with _blaming("chat_template_kwargs"):
            template = self._template.given(body.chat_template_kwargs)
        with _blaming("messages"):
            conversation = conversation_of(body, bool(tools) and self._shows_tools)
            conversation = self._images.opened(conversation, body_bytes)
            if why := why_too_large(conversation):
                raise ValueError(why)
            if body_bytes > self._context:  # A token has at least a byte.
                self._refuse_if_huge(template.text.prompt(conversation), "messages")
            prompt = self._fitting(template.encode_prompt(conversation), "messages")
            pixels = [image.pixels() for image in conversation.images]
        layout, choices = TurnLayout.after(prompt, self._assets), []
        for job in self._jobs(body, prompt, options, structure, layout, pixels):
            choices.append(choice := Choice(job, thinking=ThinkingReader(layout)))
            if format:
                choice.calls = CallReader(format, {tool["function"]["name"] for tool in tools})
                choice.most_calls = None if body.parallel_tool_calls and format.several else 1
        return choices

    def completion(self, body: CompletionBody) -> list[Choice]:
        options, choices = self._options(body, _COMPLETION_TOKENS), []
        structure = Structure.of(options, [])
        for written in body.prompts:
            prompt = self._ids(written)
            text = written if isinstance(written, str) else self._assets.tokenizer.decode(prompt)
            for job in self._jobs(body, prompt, options, structure, TurnLayout()):
                job.prompt_scores = [] if body.echo and body.logprobs is not None else None
                choices.append(
                    Choice(job, text if body.echo else "", only_echoes=body.max_tokens == 0)
                )
        return choices

    def _options(self, body: GenerationBody, usual_tokens: int) -> Generation:
        usual: dict[str, Any] = {"max_new_tokens": usual_tokens}
        options = Generation(**usual | self._defaults | body.settings)
        require_usable(options, self._assets)
        return options

    def _format_of_calls(self, structure: Structure | None) -> CallFormat:
        """A forced call needs no form of the template's, since a grammar leads the model."""
        if structure and structure.must_call:
            return self._call_format or BARE
        if not (self._shows_tools and self._call_format):
            lack = (
                "does not write calls as JSON objects"
                if self._shows_tools
                else "leaves out the tools"
            )
            raise ApiError(
                400,
                f"This model's chat template {lack}. Force a call with tool_choice, or start the "
                "server with another --chat-template.",
                param="tools",
                code="unsupported_parameter",
            )
        return self._call_format

    def _ids(self, prompt: str | list[int]) -> list[int]:
        tokenizer = self._assets.tokenizer
        if isinstance(prompt, str):
            self._refuse_if_huge(prompt, "prompt")
            [prompt] = tokenizer.ids([prompt])
            if tokenizer.opens_with_bos and prompt[:1] != [tokenizer.bos_id]:
                prompt = [*tokenizer.wrap([])[0][:1], *prompt]
        if not prompt or not all(0 <= token < tokenizer.vocab_size for token in prompt):
            message = f"A prompt is a text, or token ids below {tokenizer.vocab_size}; not empty."
            raise ApiError(400, message, param="prompt")
        return self._fitting(prompt, "prompt")

    def _refuse_if_huge(self, text: str, key: str) -> None:
        """A tokenizer takes hundreds of bytes for each character."""
        if self._assets.tokenizer.surely_exceeds(text, self._context):
            raise self._too_long(f"more than {self._context}", key)

    def _fitting(self, prompt: list[int], key: str) -> list[int]:
        if len(prompt) >= self._context:
            raise self._too_long(str(len(prompt)), key)
        return prompt

    def _too_long(self, tokens: str, key: str) -> ApiError:
        message = (
            f"The prompt takes {tokens} tokens, which leaves no room for a reply in this server's "
            f"context of {self._context}. Shorten it."
        )
        return ApiError(400, message, param=key, code="context_length_exceeded")

    def _jobs(
        self,
        body: GenerationBody,
        prompt: list[int],
        options: Generation,
        structure: Structure | None,
        layout: TurnLayout,
        images: Sequence[np.ndarray] = (),
    ) -> Iterator[Continuation]:
        room = min(options.max_new_tokens or 1, self._context - len(prompt))
        # All images have the same token, so their pixels must tell two prompts apart.
        seen = tuple((it.shape, xxhash.xxh3_128_digest(it.tobytes())) for it in images)
        scope = (body.cache_salt, seen) if self._shares else object()
        for index in range(body.n):
            seed = None if options.seed is None else (options.seed + index) % 2**64
            constraint = (
                constrain(structure, self._assets, layout, self._call_format) if structure else None
            )
            yield Continuation(
                *(self._assets, prompt, replace(options, max_new_tokens=room, seed=seed), images),
                is_turn=isinstance(body, ChatBody),
                constraint=constraint,
                adapter=self._adapter,
                scope=scope,
                top_logprobs=body.alternatives,
            )


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"'{key}' cannot be used: {error}.", param=key) from None
