"""The queue, the key, shutdown, and classifiers."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import httpx
import numpy as np
import openai
import pytest
from safetensors.numpy import load_file, save_file

import wenxin_appzoo as wenxin
from tests.forking import forked
from tests.language import write_decoder
from tests.servers import ask, eventually, started
from tests.serving.tools import TEMPLATE_WITH_TOOLS, function
from tests.support import ENCODER, reviews, write, write_encoder
from wenxin_appzoo.checkpoints.integrity import accept_changes
from wenxin_appzoo.cli import main
from wenxin_appzoo.common.errors import UserError

LONG = 1_000_000


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A random model whose end token is never the likeliest."""
    folder = write_decoder(
        tmp_path_factory.mktemp("endless"),
        head=True,
        tie_word_embeddings=False,
        max_position_embeddings=LONG,
    )
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"][1] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


def chat(client, text="a", **settings):
    return client.chat.completions.create(model="default", messages=ask(text), **settings)


def places(server):
    return server.metric("wenxin_running"), server.metric("wenxin_waiting")


def test_requests_join_a_running_batch_wait_for_a_place_and_free_it_by_leaving(endless):
    limits = ("--max-num-seqs", 2, "--max-queue", 1, "--max-model-len", LONG)
    with started("server", endless, "temperature=0", *limits) as server, server.client() as client:
        first = chat(client, stream=True)
        next(first)
        # Past the first size of the cache, and with a prompt of several chunks.
        joined = chat(client, "b" * 600, max_tokens=900).choices[0].message.content
        assert joined == wenxin.load(endless).generate("b" * 600, max_new_tokens=900)
        second, third = chat(client, stream=True), chat(client, stream=True)
        eventually(lambda: places(server) == (2, 1))
        with pytest.raises(openai.RateLimitError) as refusal:
            chat(client)
        assert refusal.value.code == "queue_full"
        first.close()
        next(third)
        second.close(), third.close()
        eventually(lambda: places(server) == (0, 0))
        with pytest.raises(openai.APITimeoutError):
            chat(client, timeout=1)
        eventually(lambda: server.metric("wenxin_requests_total", status="499") == 4)
        assert places(server) == (0, 0)


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.slow
def test_a_signal_lets_running_requests_finish_and_a_second_does_not(endless, signals):
    # A fork would skip the interpreter's exit, which follows the first signal.
    command = "serve", endless, "--max-model-len", LONG
    with started(*command, fork=signals == 2) as server, server.client() as client:
        stream = chat(client, stream=True, temperature=0, max_tokens=[2000, LONG][signals - 1])
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "Stopping" in server.log.read_text())
        if signals == 1:
            assert list(stream)[-1].choices[0].finish_reason == "length"
        else:
            server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 0
        with pytest.raises(httpx.ConnectError):
            server.request("GET", "/health")


def test_the_key_guards_all_but_health(endless):
    with started("serve", endless, WENXIN_API_KEY="sesame") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.request("GET", "/health").json() == {"status": "ok"}
        for method, path in (
            ("GET", "/metrics"),
            ("GET", "/v1/models"),
            ("POST", "/v1/completions"),
        ):
            assert server.request(method, path).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            chat(server.client("sesam"))
        assert (
            chat(server.client("sesame"), max_tokens=2, temperature=0).usage.completion_tokens == 2
        )
        with pytest.raises(openai.BadRequestError, match="leaves out the tools"):
            chat(server.client("sesame"), tools=[{"function": {"name": "f"}}])
        forced = chat(server.client("sesame"), tools=[function("f")], tool_choice="required")
        assert forced.choices[0].message.tool_calls[0].function.name == "f"
        port = server.url.rpartition(":")[2]
        taken = forked("wenxin", "serve", endless, "--port", port, check=False)
        assert taken.returncode == 2 and "Choose another --port" in taken.stderr


def test_only_the_named_origins_may_call_from_a_page(endless, server, tmp_path):
    def allowed(server, origin):
        asking = {"origin": origin, "access-control-request-method": "POST"}
        asking["access-control-request-headers"] = "authorization,x-stainless-os"
        before = server.request("OPTIONS", "/v1/completions", headers=asking)
        after = server.request("POST", "/v1/completions", headers={"origin": origin}, json={})
        return [it.headers.get("access-control-allow-origin") for it in (before, after)]

    flags = "--allowed-origins", "http://LocalHost:3000/", "--api-key", "sesame"
    flags += "--chat-template", write(tmp_path / "tools.jinja", TEMPLATE_WITH_TOOLS)
    with started("serve", endless, *flags) as opened:
        assert allowed(opened, "http://localhost:3000") == ["http://localhost:3000"] * 2
        assert allowed(opened, "http://localhost:3001") == [None, None]
        assert chat(opened.client("sesame"), tools=[function("f")], max_tokens=1).choices
    assert allowed(server, "http://localhost:3000") == [None, None]


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_huge_prompts_are_refused_in_little_memory(endless, route):
    prompts = ["雪a " * 380_000, *([[5] * 900_000, [5, "a"] * 250_000] * (route == "completions"))]
    bodies = [{"prompt": it} if route == "completions" else {"messages": ask(it)} for it in prompts]
    with started("serve", endless) as server, ThreadPoolExecutor(4) as pool:

        def peak():
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) >> 10

        before, post = peak(), partial(server.request, "POST", f"/v1/{route}")
        answers = list(pool.map(lambda body: post(json=body), bodies * 4))
        assert peak() - before < 150  # In MB. Tokenizing one whole takes over 300.
    assert {answer.status_code for answer in answers} == {400}
    assert answers[0].json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("key", [(), ("--api-key", "sesame")])
def test_an_open_address_without_a_key_is_warned_of(key, monkeypatch, said):
    """No such port is really opened, and the missing model ends the command."""
    monkeypatch.setattr(socket, "create_server", lambda at, **_: Mock(getsockname=lambda: at))
    assert main(["serve", "./none", "--host", "0.0.0.0", *key]) == 2
    assert ("with no API key" in said()) == (not key)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--max-num-seqs", 0], "max_num_seqs"),
        (["--max-model-len", 97], "has 96 positions"),
        (["temprature=1"], "unknown key"),
        (["runtime=graph"], "static graph"),
        (["--allowed-origins", "localhost"], "like http://localhost:3000"),
        (["output_path=x"], "no setting of a server"),
    ],
)
def test_a_setting_that_cannot_hold_stops_the_server(decoder, words, message):
    done = forked("wenxin", "serve", decoder, "--port", 0, *words, check=False)
    assert done.returncode == 2 and message in done.stderr


def test_a_classifier_answers_as_in_python_for_many_requests_at_once(task):
    wenxin.train(task)
    model, texts = wenxin.load("run"), [text for text, _ in reviews(60, seed=5)] + ["好" * 50]
    inputs = [texts[0], texts[:30], *([text] for text in texts[30:])]
    with started("serve", "run") as server, ThreadPoolExecutor(16) as pool:

        def classify(given, **more):
            return server.request("POST", "/v1/classify", json={"input": given, **more}).json()

        answers = list(pool.map(classify, inputs))
        assert classify([["a", "b"]])["error"]["message"] == "input[0]: this model takes one text."
        assert classify(["a"] * 257)["error"]["param"] == "input"
        assert classify("a", top_k=0)["error"]["param"] == "top_k"
        (ranked,), (plain,) = classify(texts[0], top_k=1)["data"], classify(texts[0])["data"]
        first = {"label": plain["label"], "probability": max(plain["probabilities"])}
        assert ranked == plain | {"top_k": [first]} and "top_k" not in plain
        with pytest.raises(openai.NotFoundError, match="answers POST /v1/classify"):
            chat(server.client())
    rows, expected = [row for a in answers for row in a["data"]], model.predict([texts[0], *texts])
    assert [row["label"] for row in rows] == [row["label"] for row in expected]
    np.testing.assert_allclose(
        *([r["probabilities"] for r in x] for x in (rows, expected)), atol=1e-5
    )
    assert [row["truncated"] for row in rows] == [False] * 61 + [True]
    assert answers[0]["labels"] == ["bad", "good"]
    assert answers[0]["usage"]["prompt_tokens"] == len(texts[0]) + 2


def test_a_reply_that_fails_gets_its_error_and_the_server_goes_on(tmp_path):
    folder = write_decoder(tmp_path, head=True, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][5] = np.inf
    save_file(weights, folder / "model.safetensors")
    with started("serve", folder, tracebacks=2) as server:

        def complete(token, **rest):
            body = {"prompt": [token], "max_tokens": 1, **rest}
            return server.request("POST", "/v1/completions", json=body)

        assert complete(5).json()["error"]["type"] == "server_error"
        assert '"server_error"' in complete(5, stream=True).text
        assert complete(6).json()["usage"]["completion_tokens"] == 1
        assert server.metric("wenxin_requests_total", status="500") == 2
        assert places(server) == (0, 0)


def test_a_model_with_one_segment_refuses_a_pair_wherever_it_meets_one(task):
    one = write_encoder(Path("one"), ENCODER | {"type_vocab_size": 1})
    wenxin.train(task, [f"model.pretrained={one}"])
    forked("wenxin", "export", "run", "--to", "foreign", "--format", "huggingface")
    Path("foreign/wenxin.json").unlink()  # Which says that it takes single texts.
    accept_changes(Path("foreign"))
    with pytest.raises(UserError, match="takes no pairs"):
        wenxin.load("foreign").predict([("好", "差")])
    with started("serve", "foreign") as server:
        response = server.request("POST", "/v1/classify", json={"input": ["好", ["好", "差"]]})
    assert response.status_code == 400 and "input[1]: This model has one" in response.text
    for name in ("train.tsv", "dev.tsv"):
        write(name, [("text_a", "text_b", "label"), *((a, a, b) for a, b in reviews(8))])
    with pytest.raises(UserError, match="takes no pairs"):
        wenxin.train(task, [f"model.pretrained={one}", "trainer.output_path=pairs"])
