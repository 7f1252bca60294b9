"""Many questions to a server with OpenAI's API, which may be slow, busy or misnamed."""

import asyncio
import json
import os
import ssl
import time
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import Any

import httpx

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.evaluation.background import result_of
from wenxin_appzoo.evaluation.scorer import Unscored

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 120.0
_TRIAL = 8  # So many failed questions, with no sign of a working server, end the run.
_ROUTE = "/chat/completions"
_KEY = "Check the key, and that `api_key_env` names its variable"
_REMEDIES = {401: _KEY, 403: _KEY, 404: "Check `url` and `model`", 405: "Check `url`"}


class Endpoint:
    """`body` has the keys of every request. Errors name the options of `Judge`."""

    def __init__(
        self,
        url: str,
        key_variable: str | None,
        body: dict[str, Any],
        *,
        concurrency: int,
        timeout: float,
        retries: int,
    ) -> None:
        self._url, self._key, self._body = _route_of(url), _key_in(key_variable), body
        self._concurrency, self._timeout, self._retries = concurrency, timeout, retries
        self._is_local = self._url.host in ("127.0.0.1", "localhost", "::1")
        self._is_there = False  # It has given a reply, or said that it is busy.

    def ask(self, questions: Sequence[str]) -> list[str | Unscored]:
        return result_of(self._ask_all(questions)) if questions else []

    @cached_property
    def _certificates(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()  # Slow to load.

    async def _ask_all(self, questions: Sequence[str]) -> list[str | Unscored]:
        waiting, trial = iter(enumerate(questions)), min(len(questions), _TRIAL)
        replies: dict[int, str | Unscored] = {}

        async def work() -> None:
            for index, question in waiting:
                replies[index] = await self._ask(client, question)
                if not self._is_there and len(replies) >= trial:
                    raise UserError(
                        f"no request to {self._url} has worked: {replies[index]}. Check `url` and "
                        "`model`, that the server is running, and that `timeout` is long enough"
                    )

        async with httpx.AsyncClient(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=None,  # Ours is for the whole request, however slowly it trickles in.
            limits=httpx.Limits(max_connections=None),
            verify=self._certificates,
            trust_env=not self._is_local,  # A proxy cannot reach this machine's loopback.
        ) as client:
            workers = [asyncio.create_task(work()) for _ in questions[: self._concurrency]]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
        return [replies[index] for index in range(len(questions))]

    async def _ask(self, client: httpx.AsyncClient, question: str) -> str | Unscored:
        body = json.dumps(self._body | {"messages": [{"role": "user", "content": question}]})
        wait, backoff = 0.0, _FIRST_WAIT
        for _ in range(self._retries + 1):
            await asyncio.sleep(min(wait, _LONGEST_WAIT))
            wait, backoff = backoff, 2 * backoff
            try:
                sent = client.post(self._url, content=body)
                response = await asyncio.wait_for(sent, self._timeout)
            except asyncio.TimeoutError:
                fault = f"no answer within {self._timeout:g} s"
            except httpx.HTTPError as error:
                fault = f"the connection failed with {type(error).__name__} {error}".strip()
            else:
                if response.status_code not in (408, 429) and not response.is_server_error:
                    return self._reply_in(response)
                self._is_there, fault = True, self._refusal(response)
                wait = _asked_wait(response.headers.get("Retry-After", ""), wait)
        return Unscored(fault)

    def _reply_in(self, response: httpx.Response) -> str | Unscored:
        if response.status_code in _REMEDIES or response.is_redirect:
            remedy = _REMEDIES.get(response.status_code, "Give the address that it redirects to")
            raise UserError(f"{self._url} gave {self._refusal(response)}. {remedy}")
        if not response.is_success:  # Perhaps only this question is too long.
            return Unscored(self._refusal(response))
        try:
            choice = response.json()["choices"][0]
            text, is_cut = choice["message"]["content"], choice.get("finish_reason") == "length"
        except (ValueError, LookupError, TypeError):
            return Unscored("the answer is not in the form of OpenAI's API")
        self._is_there = True
        if is_cut:  # A rating on the way to its verdict is not the verdict.
            return Unscored("the verdict was cut short, so raise `extra_body.max_tokens`")
        return self._without_key(text) if isinstance(text, str) else ""

    def _refusal(self, response: httpx.Response) -> str:
        reason = response.text
        with suppress(ValueError, LookupError, TypeError):
            reason = str(response.json()["error"]["message"])
        reason = " ".join(self._without_key(reason).split())[:200].rstrip(".")
        return f"HTTP {response.status_code}" + f", {reason}" * bool(reason)

    def _without_key(self, text: str) -> str:
        """A server may quote it, and our messages go to log files."""
        return text.replace(self._key, "***") if len(self._key) >= 8 else text


def _route_of(address: str) -> httpx.URL:
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
        raise ValueError("`url` is no web address. Write it as http://localhost:8000/v1")
    if url.userinfo:
        raise ValueError("`url` holds a password, which runs would save. Use `api_key_env`")
    return url.copy_with(path=(url.path.rstrip("/").removesuffix(_ROUTE) or "/v1") + _ROUTE)


def _key_in(variable: str | None) -> str:
    if variable is None:
        return ""
    if not (key := os.environ.get(variable, "").strip()):
        # What is not written like a variable may be the key itself.
        named = f" {variable}" if variable.isidentifier() and variable.isupper() else ""
        raise ValueError(
            f"the environment variable{named} that `api_key_env` names is not set. Export the key "
            "in it, and keep the key out of the config"
        )
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{variable} has characters that no key has. Copy the key again")
    return key


def _asked_wait(header: str, otherwise: float) -> float:
    """`Retry-After` gives seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return otherwise
