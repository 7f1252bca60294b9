"""Talking to a running server: ours, or any other with OpenAI's routes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.data.conversations.reasoning import CLOSE, OPEN


class Client:
    """`settings` are keys of `inference.generation`. With no `model`, the server's first."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._settings = dict(settings or {})
        with self._call("GET", "models") as response:
            served = {info["id"]: info for info in json.loads(response.read())["data"]}
        model = None if model == "default" and model not in served else model
        if not served or (model and model not in served):
            raise UserError(f"{self._url} does not serve '{model}'. It has: {', '.join(served)}.")
        self.info: dict[str, Any] = served[model or next(iter(served))]

    def stream(self, messages: list[dict[str, Any]], **settings: Any) -> Iterator[str]:
        body = {"model": self.info["id"], "messages": messages, "stream": True}
        for key, value in (self._settings | settings).items():
            body["max_tokens" if key == "max_new_tokens" else key] = value
        if (thinking := body.pop("enable_thinking", None)) is not None:
            body["chat_template_kwargs"] = {"enable_thinking": thinking}
        is_thinking = False
        for delta in self._deltas(body):  # With the tags that a local model would write.
            if reasoning := delta.get("reasoning_content"):
                yield f"{OPEN}\n" * (not is_thinking) + reasoning
                is_thinking = True
            if text := delta.get("content"):
                yield f"\n{CLOSE}\n\n" * is_thinking + text
                is_thinking = False

    def _deltas(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._call("POST", "chat/completions", body) as response:
            for line in response.iter_lines():
                data = line.removeprefix("data:").strip()
                if line.startswith("data:") and data != "[DONE]":
                    if "error" in (chunk := json.loads(data)):
                        raise UserError(_reason(data))
                    yield from (dict(choice["delta"]) for choice in chunk["choices"])

    def predict(self, item: str | list[str]) -> dict[str, Any]:
        """Our own servers name their route as their task."""
        with self._call("POST", self.info["task"], {"input": [item]}) as response:
            return json.loads(response.read())["data"][0]

    @contextmanager
    def _call(self, method: str, route: str, body: Any = None) -> Iterator[httpx.Response]:
        url = f"{self._url}/v1/{route}"
        try:
            is_local = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")
            with httpx.stream(
                method,
                url,
                json=body,
                headers=self._headers,
                timeout=httpx.Timeout(None, connect=10),
                trust_env=not is_local,  # A proxy cannot reach this machine's loopback.
            ) as response:
                if not response.is_success:
                    reason = _reason(response.read().decode(errors="replace"))
                    raise UserError(f"{url} answered {response.status_code}: {reason}")
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UserError(f"{url} does not answer ({error}). Is the server running?") from None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{url} does not answer as OpenAI's API does. Check --url.") from None


def _reason(text: str) -> str:
    try:
        return str(json.loads(text)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return text[:200]
