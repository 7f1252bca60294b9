"""/v1/embeddings, as OpenAI has it, and /v1/rerank, as Cohere has it."""

import base64
from typing import Any

import numpy as np

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.inference.inference import Inference
from wenxin_appzoo.inference.retrieval import EmbeddingInference, RerankerInference, best_first
from wenxin_appzoo.serving.errors import ApiError
from wenxin_appzoo.serving.exchange import Json, RequestContext
from wenxin_appzoo.serving.options import Limits
from wenxin_appzoo.serving.requests import MAX_DOCUMENTS, EmbeddingsBody, RerankBody
from wenxin_appzoo.serving.services import ClassificationService

_MOST_QUERY_CHARACTERS = 1 << 22


class EmbeddingService(ClassificationService):
    def __init__(self, name: str, model: EmbeddingInference, limits: Limits) -> None:
        super().__init__(name, model, limits)
        self.handlers = {"/v1/embeddings": self._embed}
        self.facts |= {"dimensions": model.dimensions}

    async def _embed(self, exchange: RequestContext, content: bytes) -> Json:
        body, model = self._parse(EmbeddingsBody, content), self._model
        exchange.user, size = body.user or "", body.dimensions or model.dimensions
        if size > model.dimensions:
            message = f"'dimensions' is {size}, but the vectors have {model.dimensions}."
            raise ApiError(400, message, param="dimensions")
        try:
            reader = model.reader.prompted(model.reader.prompt_named(body.prompt_name))
        except UserError as error:
            raise ApiError(400, str(error), param="prompt_name") from None
        rows, usage = await self._predict(exchange, _items(body.input), reader=reader)
        for row in rows:
            vector = model.shortened(np.array(row["embedding"], "<f4"), size)
            as_text = body.encoding_format == "base64"
            row["object"] = "embedding"
            row["embedding"] = base64.b64encode(vector).decode() if as_text else vector.tolist()
        return {"object": "list", "model": self.name, "data": rows, "usage": usage}


class RerankService(ClassificationService):
    def __init__(self, name: str, model: RerankerInference, limits: Limits) -> None:
        super().__init__(name, model, limits)
        self.handlers = {"/v1/rerank": self._rerank, **self.handlers}

    async def _rerank(self, exchange: RequestContext, content: bytes) -> Json:
        body = self._parse(RerankBody, content)
        texts = [it if isinstance(it, str) else it.text for it in body.documents]
        if len(body.query) * len(texts) > _MOST_QUERY_CHARACTERS:  # It is read with each one.
            message = f"'query' is too long for {len(texts)} documents. Shorten it, or send fewer."
            raise ApiError(400, message, param="query")
        pairs = [(body.query, text) for text in texts]
        rows, usage = await self._predict(exchange, pairs, param="documents")
        results = []
        for index in best_first(rows)[: body.top_n]:
            document = {"document": {"text": texts[index]}} if body.return_documents else {}
            rows[index]["relevance_score"] = rows[index].pop("score")
            results.append(rows[index] | document)
        return {"model": self.name, "results": results, "usage": usage}


SERVICES: dict[type[Inference], Any] = {
    EmbeddingInference: EmbeddingService,
    RerankerInference: RerankService,
}


def _items(given: str | list[Any]) -> list[Any]:
    items = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(items) > MAX_DOCUMENTS:
        message = f"'input' has {len(items)} texts, and {MAX_DOCUMENTS} are allowed. Split it."
        raise ApiError(400, message, param="input")
    return items
