"""Running llama.cpp's programs."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import httpx

from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.common.runtime import default_threads
from wenxin_appzoo.inference.gguf.file_types import QUANTIZER

SERVER = "llama-server"
_SKIP = "WENXIN_SKIP_GGUF_CHECK"
UNCHECKED = f"To export without this check, set {_SKIP}=1."
_LOOPBACK = "127.0.0.1"
_MOST_SECONDS = 1800  # To load a model, or for one answer.


class Refused(UserError):
    """llama-server has answered a request with an error."""


class Server:
    def __init__(self, client: httpx.Client) -> None:
        self._client = client

    @property
    def version(self) -> str:
        return str(self.ask("GET", "/props").get("build_info", "unknown"))

    def ids(self, text: str, add_bos: bool = False) -> list[int]:
        """`add_bos` if the file says so, as for a prompt."""
        return self.ask("POST", "/tokenize", content=text, add_special=add_bos)["tokens"]

    def prompt(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        return self.ask("POST", "/apply-template", messages=messages, tools=tools)["prompt"]

    def likeliest(self, ids: list[int], count: int, plain: int) -> dict[int, float]:
        """Log-probabilities. None come with half a character, so it must say `plain`."""
        answer = self._made_to_say(plain, ids, n_predict=1, n_probs=count)
        found = answer["completion_probabilities"][0]["top_logprobs"]
        return {it["id"]: it["logprob"] for it in found if _is_exact(it["logprob"])}

    def stops_at(self, token: int, ids: list[int]) -> bool:
        return self._made_to_say(token, ids, n_predict=2).get("stop_type") == "eos"

    def _made_to_say(self, token: int, ids: list[int], **settings: Any) -> dict[str, Any]:
        forced = {"logit_bias": [[token, 1e6]], "temperature": 0, "repeat_penalty": 1}
        return self.ask("POST", "/completion", prompt=ids, **forced, **settings)

    def ask(self, method: str, route: str, **body: Any) -> dict[str, Any]:
        answer = self._client.request(method, route, json=body or None)
        if answer.is_error:
            raise Refused(f"{SERVER} answers {route} with: {answer.text:.400}")
        return answer.json()


def why_unchecked() -> str | None:
    if os.environ.get(_SKIP, "0") not in ("", "0"):
        return f"{_SKIP} was set"
    return None if shutil.which(SERVER) else f"{SERVER} was not on the PATH"


@contextmanager
def serving(path: Path, context: int) -> Iterator[Server]:
    """On the CPU, whose results are the same everywhere, and which a run does not hold."""
    with socket.socket() as free:
        free.bind((_LOOPBACK, 0))
        port = free.getsockname()[1]
    key = secrets.token_hex(16)  # Other users of this machine must not reach the model.
    command = [SERVER, "--model", path, "--host", _LOOPBACK, "--port", port, "--ctx-size", context]
    command += ["--parallel", 1, "--threads", default_threads(), "--device", "none", "--jinja"]
    command += ["--flash-attn", "off", "--no-warmup", "--no-webui", "--offline"]
    client = httpx.Client(
        base_url=f"http://{_LOOPBACK}:{port}",
        headers={"Authorization": f"Bearer {key}"},
        timeout=_MOST_SECONDS,
        trust_env=False,  # No proxy.
    )
    with client, _running(command, LLAMA_API_KEY=key) as (process, output):
        try:
            _wait_for(process, client)
            yield Server(client)
        except httpx.TransportError as error:
            raise UserError(
                f"{SERVER} cannot run this export ({error}). It said:\n{_last_lines(output)}\n"
                f"Nothing was written. Upgrade llama.cpp. {UNCHECKED}"
            ) from None


def quantize(source: Path, target: Path, name: str) -> None:
    with _running([QUANTIZER, source, target, name, default_threads()]) as (process, output):
        if process.wait():
            raise UserError(
                f"{QUANTIZER} cannot make {name} of this model. It said:\n{_last_lines(output)}\n"
                "Nothing was written. Upgrade llama.cpp, or use --dtype q8_0."
            )


@contextmanager
def _running(
    command: list[Any], **variables: str
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    """Without the user's own settings of llama.cpp, which could change the model or the host."""
    inherited = {name: it for name, it in os.environ.items() if not name.startswith("LLAMA_")}
    with TemporaryFile("a+b") as output:
        try:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=inherited | variables,
            )
        except OSError as error:
            raise UserError(
                f"{command[0]} cannot be started ({error}). Install it again."
            ) from None
        try:
            yield process, output
        finally:
            process.kill()
            process.wait()


def _is_exact(logprob: float | None) -> bool:
    """llama.cpp takes it from a probability in fp32. It sends a NaN as null."""
    return logprob is not None and logprob > -80


def _wait_for(process: subprocess.Popen[bytes], client: httpx.Client) -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health", timeout=5).is_success:
                return
        if time.monotonic() > deadline:
            raise httpx.ConnectTimeout(f"it was not ready in {_MOST_SECONDS} seconds")
        time.sleep(0.05)
    raise httpx.ConnectError(f"it ended with status {process.returncode}")


def _last_lines(output: IO[bytes]) -> str:
    output.seek(0)
    lines = output.read().decode(errors="replace").splitlines()
    return "\n".join(f"  {line:.300}" for line in lines[-6:])
