"""What each kind of model does with a request."""

import time
from asyncio import to_thread
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wenxin_appzoo.api.prediction import Prediction
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.images.field import image_field
from wenxin_appzoo.inference.classification import ProbabilityInference
from wenxin_appzoo.inference.generation.inference import GenerationInference
from wenxin_appzoo.inference.generation.options import SettingError
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.serving.answers import Answer, ChatAnswer, Tokens
from wenxin_appzoo.serving.batching import GenerationEngine
from wenxin_appzoo.serving.classifying import ClassificationEngine, Texts
from wenxin_appzoo.serving.engine import Engine
from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.exchange import Handler, Json, RequestContext
from wenxin_appzoo.serving.images import ImageGate
from wenxin_appzoo.serving.metrics import Metrics
from wenxin_appzoo.serving.options import Limits
from wenxin_appzoo.serving.prompts import Choice, PromptBuilder
from wenxin_appzoo.serving.requests import (
    B,
    ChatBody,
    ClassifyBody,
    CompletionBody,
    GenerationBody,
    parse,
)

Reply = Json | AsyncIterator[Json]


class Service:
    """`facts` are what /v1/models says beyond OpenAI's keys."""

    handlers: dict[str, Handler]
    facts: Json
    image_route: str | None = None

    def __init__(self, name: str, engine: Engine[Any]) -> None:
        self.name, self.engine, self.metrics = name, engine, Metrics(engine)
        self.names = [name]  # Any others are its adapters.

    def require_name(self, name: str | None) -> str:
        if name in self.names:
            return str(name)
        if name not in (None, "default"):
            known = "', '".join(self.names)
            message = f"There is no model '{name:.200}' here. Ask for '{known}', or 'default'."
            raise ApiError(404, message, param="model", code="model_not_found")
        return self.name

    def _parse(self, kind: type[B], content: bytes) -> B:
        body = parse(kind, content)
        body.model = self.require_name(body.model)
        return body


class GenerationService(Service):
    def __init__(
        self,
        name: str,
        model: GenerationInference,
        limits: Limits,
        context: int,
        defaults: Json,
        adapters: Mapping[str, Prediction],
    ) -> None:
        super().__init__(name, engine := GenerationEngine(model.runtime, limits))
        self.metrics.watch_prefixes(engine.prefixes)
        self._prompters: dict[str | None, PromptBuilder] = {}
        for own, adapter in adapters.items():
            model.runtime.adapters.add(own, adapter.saved, adapter.assets)
            self.names.append(own)
        served: dict[str, Any] = {name: model, **adapters}
        for own, it in served.items():
            images = ImageGate(image_field(it.reader.options.config), it.assets, limits)
            sharing = own if own in adapters else None, limits.prefix_cache_mb > 0
            self._prompters[own] = PromptBuilder(it.assets, context, defaults, images, *sharing)
        self.handlers = {"/v1/chat/completions": self._chat, "/v1/completions": self._complete}
        self.facts = {"task": "generate", "max_model_len": context}
        if model.assets.images:
            self.image_route = "/v1/chat/completions"
            self.facts |= {"modalities": ["text", "image"], "sees": True}

    async def _chat(self, exchange: RequestContext, content: bytes) -> Reply:
        body = self._parse(ChatBody, content)
        self.engine.require_room(body.n)  # Before the work of tokenizing.
        with _refusing("messages"):  # Such as ones that take the template past its limits.
            choices = await to_thread(self._prompters[body.model].chat, body, len(content))
        return await self._answer(exchange, body, choices)

    async def _complete(self, exchange: RequestContext, content: bytes) -> Reply:
        body = self._parse(CompletionBody, content)
        self.engine.require_room(body.n * len(body.prompts))
        with _refusing("prompt"):
            choices = await to_thread(self._prompters[body.model].completion, body)
        return await self._answer(exchange, body, choices)

    async def _answer(
        self, exchange: RequestContext, body: GenerationBody, choices: list[Choice]
    ) -> Reply:
        exchange.user = body.user or ""
        exchange.submit([choice.job for choice in choices])
        kind = ChatAnswer if isinstance(body, ChatBody) else Answer
        answer = kind(str(body.model), choices, body.n)
        self.metrics.prompt_tokens.inc(answer.prompt_tokens)
        tokens = self._tokens(exchange, choices)
        if body.stream:
            return answer.chunks(tokens, bool(body.stream_options.include_usage))
        return await answer.whole(tokens)

    async def _tokens(self, exchange: RequestContext, choices: list[Choice]) -> Tokens:
        first, unfinished = True, len(choices)
        while unfinished:
            index, token = await exchange.result()
            if first:
                self.metrics.first_token.observe(time.perf_counter() - exchange.arrival)
            self.metrics.generated_tokens.inc()
            if token.finish_reason:
                self.metrics.drafted_tokens.inc(choices[index].job.reply.drafted)
                self.metrics.accepted_tokens.inc(choices[index].job.reply.accepted)
            first, unfinished = False, unfinished - bool(token.finish_reason)
            yield index, token


@contextmanager
def _refusing(key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        at_fault = error.key if isinstance(error, SettingError) else key
        raise ApiError(400, str(error), param=at_fault) from None


class ClassificationService(Service):
    _model: Any

    def __init__(self, name: str, model: Inference, limits: Limits) -> None:
        super().__init__(name, ClassificationEngine(model, limits))
        self._model, self._labels = model, getattr(model, "labels", [])
        self.handlers = {f"/v1/{model.task}": self._classify}
        self.facts = {"task": model.task, "labels": self._labels, "texts": model.reader.text_count}

    async def _classify(self, exchange: RequestContext, content: bytes) -> Json:
        body = self._parse(ClassifyBody, content)
        if body.top_k and not isinstance(self._model, ProbabilityInference):
            message = "'top_k' is for classifiers. Leave it out."
            raise ApiError(400, message, param="top_k", code="unsupported_parameter")
        items = [body.input] if isinstance(body.input, str) else body.input
        rows, usage = await self._predict(exchange, items)
        if isinstance(self._model, ProbabilityInference):
            rows = self._model.with_top_k(rows, body.top_k)
        listed = {"object": "list", "model": self.name, "labels": self._labels}
        return listed | {"data": rows, "usage": usage}

    async def _predict(
        self, exchange: RequestContext, items: Sequence[Any], **reading: Any
    ) -> tuple[list[Json], Json]:
        """Each item's prediction, and the tokens that were read."""
        self.engine.require_room(1)
        job = await to_thread(Texts, self._model, items, **reading)
        exchange.submit([job])
        tokens = sum(int(row.lengths.sum()) for row in job.rows)
        self.metrics.prompt_tokens.inc(tokens)
        _, predictions = await exchange.result()
        rows = enumerate(zip(predictions, job.truncated, strict=True))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return [{"index": index, **row, "truncated": cut} for index, (row, cut) in rows], usage
