"""Running `wenxin serve` and `wenxin webui` for real, on loopback."""

import os
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.forking import Fork

# No proxy, and one TLS context: httpx would load the certificates for each request, even over HTTP.
DIRECT = {"trust_env": False, "verify": ssl.create_default_context()}


@dataclass
class Server:
    process: Fork | subprocess.Popen
    url: str
    log: Path

    def client(self, key="none"):
        direct = openai.DefaultHttpxClient(**DIRECT)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct
        )

    def langchain(self, **settings):
        from langchain_openai import ChatOpenAI  # Slow to import.

        address = {"base_url": f"{self.url}/v1", "api_key": "none", "max_retries": 0}
        return ChatOpenAI(
            model="default", http_client=httpx.Client(**DIRECT), **address, **settings
        )

    def request(self, method, path, **rest):
        return httpx.request(method, self.url + path, timeout=120, **DIRECT, **rest)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def started(*arguments, cwd=None, tracebacks=0, fork=True, **variables):
    """`fork=False` starts a new interpreter, as a user does."""
    arguments = [*map(str, arguments), "--port", "0"]
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        printed, log = Path(out.name), Path(err.name)
        if fork:
            process = Fork(["wenxin", *arguments], printed, log, cwd, **variables)
        else:
            command = [sys.executable, "-m", "wenxin_appzoo", *arguments]
            env = os.environ | variables
            process = subprocess.Popen(command, cwd=cwd, env=env, stdout=out, stderr=err)
        with process:
            try:
                eventually(lambda: "\n" in printed.read_text() or process.poll() is not None, 600)
                url = printed.read_text().partition("\n")[0]
                assert url, log.read_text()
                yield Server(process, url, log)
                assert log.read_text().count("Traceback") == tracebacks, log.read_text()
            finally:
                process.send_signal(signal.SIGTERM)
                try:
                    process.wait(30)
                finally:
                    process.kill()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def ask(text):
    return [{"role": "user", "content": text}]
