"""Starting a server on loopback, and timing a streamed reply from it."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

ROUTE = "/v1/chat/completions"
WENXIN = [sys.executable, "-m", "wenxin_appzoo"]


@dataclass
class Outcome:
    text: str = ""
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    first_token_seconds: float = 0.0
    seconds: float = 0.0


@asynccontextmanager
async def serving(command: Sequence[object]) -> AsyncIterator[httpx.AsyncClient]:
    """`command` is ours or llama.cpp's, which both take --port and answer at /health."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    address = {"base_url": f"http://127.0.0.1:{port}", "trust_env": False}
    # A pooled connection may be reused just as llama-server closes it.
    limits = httpx.Limits(max_keepalive_connections=0)
    with subprocess.Popen([*map(str, command), "--port", str(port)], **quiet) as server:
        try:
            async with httpx.AsyncClient(timeout=600, limits=limits, **address) as client:
                while not await _is_ready(client):
                    if server.poll() is not None:
                        sys.exit(f"This did not start: {' '.join(server.args)}")
                    await asyncio.sleep(0.2)
                await reply(client, "Hi", max_tokens=8)
                yield client
        finally:
            server.kill()


def body(prompt: str | list[dict[str, str]], **rest: object) -> dict[str, object]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"messages": messages, "temperature": 0, **rest}


async def reply(client: httpx.AsyncClient, prompt: Any, **rest: object) -> Outcome:
    outcome, began = Outcome(), time.perf_counter()
    asked = body(prompt, stream=True, stream_options={"include_usage": True}, **rest)
    async with client.stream("POST", ROUTE, json=asked) as response:
        response.raise_for_status()
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                outcome.seconds = time.perf_counter() - began
                outcome.first_token_seconds = outcome.first_token_seconds or outcome.seconds
                outcome.usage = chunk.get("usage") or outcome.usage
                for choice in (it for it in chunk["choices"] if not it["index"]):
                    outcome.text += choice["delta"].get("content") or ""
                    outcome.finish_reason = choice["finish_reason"]
    return outcome


async def _is_ready(client: httpx.AsyncClient) -> bool:
    with suppress(httpx.TransportError):
        return (await client.get("/health")).is_success
    return False
