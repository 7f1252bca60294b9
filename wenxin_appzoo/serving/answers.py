"""Replies in OpenAI's shapes. A whole answer is the sum of the pieces that a stream would send."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from wenxin_appzoo.inference.generation.tool_calls import Call
from wenxin_appzoo.serving.batching import Token
from wenxin_appzoo.serving.exchange import Json
from wenxin_appzoo.serving.logprobs import Scored
from wenxin_appzoo.serving.prompts import Choice

Tokens = AsyncIterator[tuple[int, Token]]  # Each with the index of its choice.


@dataclass
class Piece:
    index: int
    text: str = ""
    reasoning: str = ""
    scores: list[Scored] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None


class Answer:
    """For /v1/completions. Each prompt has `n` choices in a row."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, choices: list[Choice], n: int) -> None:
        self._choices, self._firsts = choices, [choice.job for choice in choices[::n]]
        self.prompt_tokens = sum(len(job.prompt) for job in self._firsts)
        self._counts, self._offsets = [0] * len(choices), [0] * len(choices)
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._heading = {"id": identity, "created": int(time.time()), "model": model}

    def whole_choice(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def chunk_choice(self, piece: Piece, first: bool) -> Json:
        return {"text": piece.text}

    def logprobs(self, piece: Piece, choice: Choice) -> Json:
        """A token's offset counts the characters that the choice's earlier tokens begin."""
        offsets = []
        for it in piece.scores:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += sum(byte >> 6 != 2 for byte in choice.bytes_of(it.token))
        known = [None if it.logprob is None else it for it in piece.scores]
        return {
            "tokens": [choice.text_of(it.token) for it in piece.scores],
            "token_logprobs": [it.logprob for it in piece.scores],
            "top_logprobs": [
                it and {choice.text_of(each.token): each.logprob for each in (*it.top, it)}
                for it in known
            ],
            "text_offset": offsets,
        }

    async def whole(self, tokens: Tokens) -> Json:
        sums = [Piece(index) for index in range(len(self._choices))]
        async for piece in self._pieces(tokens):
            total = sums[piece.index]
            total.text += piece.text
            total.reasoning += piece.reasoning
            total.scores += piece.scores
            total.calls, total.finish_reason = piece.calls, piece.finish_reason
        choices = [self._choice(total, self.whole_choice(total)) for total in sums]
        heading = {**self._heading, "object": self.whole_object}
        return {**heading, "choices": choices, "usage": self._usage()}

    async def chunks(self, tokens: Tokens, with_usage: bool) -> AsyncIterator[Json]:
        heading, begun = {**self._heading, "object": self.chunk_object}, 0
        async for piece in self._pieces(tokens):
            # OpenAI's client needs choices to begin in order, and doubles a first chunk's scores.
            blanks = range(begun, piece.index + bool(piece.scores))
            for each in (*map(Piece, blanks), piece):
                content = self.chunk_choice(each, first=each.index >= begun)
                yield {**heading, "choices": [self._choice(each, content)], "usage": None}
                begun = max(begun, each.index + 1)
        if with_usage:
            yield {**heading, "choices": [], "usage": self._usage()}

    async def _pieces(self, tokens: Tokens) -> AsyncIterator[Piece]:
        async for index, token in tokens:
            for piece in self._pieces_of(index, token):
                if piece.text or piece.reasoning or piece.scores or piece.finish_reason:
                    yield piece

    def _pieces_of(self, index: int, token: Token) -> Iterator[Piece]:
        choice, reason = self._choices[index], token.finish_reason
        if not self._counts[index]:
            scores = choice.job.prompt_scores
            first = Scored(choice.job.prompt[0], None)  # Nothing predicts it.
            yield Piece(index, choice.echo, scores=[] if scores is None else [first, *scores])
        if choice.only_echoes:
            yield Piece(index, finish_reason="length")
            return
        self._counts[index] += 1
        piece = Piece(index, token.text, "", [token.score] if token.score else [], [], reason)
        if choice.thinking:
            piece.reasoning, piece.text = choice.thinking.add(piece.text, is_last=bool(reason))
        if choice.calls:
            piece.text = choice.calls.add(piece.text)
        if choice.calls and reason:
            rest, calls = choice.calls.finish()
            piece.text, piece.calls = piece.text + rest, calls[: choice.most_calls]
            piece.finish_reason = "tool_calls" if calls and reason == "stop" else reason
        yield piece

    def _choice(self, piece: Piece, content: Json) -> Json:
        choice = self._choices[piece.index]
        logprobs = None if choice.job.top_logprobs is None else self.logprobs(piece, choice)
        ending = {"logprobs": logprobs, "finish_reason": piece.finish_reason}
        return {"index": piece.index, **content, **ending}

    def _usage(self) -> Json:
        prompt, completion = self.prompt_tokens, sum(self._counts)
        thought = sum(it.thinking.reasoning_tokens for it in self._choices if it.thinking)
        details, jobs = {"reasoning_tokens": thought}, [it.job for it in self._choices]
        if jobs[0].options.prompt_lookup_num_tokens:  # As OpenAI counts its predicted outputs.
            details["accepted_prediction_tokens"] = accepted = sum(it.reply.accepted for it in jobs)
            details["rejected_prediction_tokens"] = sum(it.reply.drafted for it in jobs) - accepted
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(it.cached_tokens for it in self._firsts)
            },
            "completion_tokens_details": details,
        }


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole_choice(self, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text, **_reasoning(piece)}
        if piece.calls:
            message |= {"content": piece.text or None, "tool_calls": list(map(_call, piece.calls))}
        return {"message": message}

    def chunk_choice(self, piece: Piece, first: bool) -> Json:
        delta: Json = {"role": "assistant"} if first else {}
        if piece.calls:
            delta["tool_calls"] = [{"index": i, **_call(c)} for i, c in enumerate(piece.calls)]
        return {"delta": {**delta, **_reasoning(piece), "content": piece.text}}

    def logprobs(self, piece: Piece, choice: Choice) -> Json:
        def entry(it: Scored) -> Json:
            spelled = {"token": choice.text_of(it.token), "bytes": list(choice.bytes_of(it.token))}
            return spelled | {"logprob": it.logprob}

        content = [entry(it) | {"top_logprobs": list(map(entry, it.top))} for it in piece.scores]
        return {"content": content, "refusal": None}


def _reasoning(piece: Piece) -> Json:
    return {"reasoning_content": piece.reasoning} if piece.reasoning else {}


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
