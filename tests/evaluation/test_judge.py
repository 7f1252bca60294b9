"""The judge, against a mock on loopback. tests/serving has it against `wenxin serve`."""

import json
import socket
import threading
import time
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.scoring import QUESTION, reply, score, scorers, scores
from wenxin_appzoo import UserError
from wenxin_appzoo.evaluation import endpoint

KEY = "sk-not-a-real-key"


class Handler(BaseHTTPRequestHandler):
    """`server.answer` gives a verdict, or a status, a body and headers, or None to hang up."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = body["messages"][0]["content"]
        self.server.asked.append(question)
        self.server.last = self.path, self.headers.get("Authorization"), body
        if (answer := self.server.answer(question)) is None:
            return
        if isinstance(answer, str):
            answer = 200, {"choices": [{"message": {"content": answer}}]}, {}
        with suppress(OSError):
            self.send_response(answer[0])
            for header in answer[2].items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(answer[1]).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    """Unless a test says otherwise, its verdict is the reply itself."""
    monkeypatch.setattr(endpoint, "_FIRST_WAIT", 0.01)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answer, url = [], str, f"127.0.0.1:{server.server_port}"
        server.judge = {"type": "Judge", "url": url, "prompt": "{completion}", "retries": 2}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def closed():
    """The address of a port of ours that takes no connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def refusal(status, message="no", **headers):
    return status, {"error": {"message": message}}, headers


def test_ratings_are_read_and_scaled_and_the_rest_unscored(mock, said):
    rated = {"2 faults. Rating: [[7]]": 0.7, "**评分：８分**": 0.8, '{"score": 2.5}': 0.25}
    rated |= {"9/10": 0.9, "八分": 0.8, "0": 0, "Not [[3]] but [[10]]": 1}
    rated |= dict.fromkeys(("I see 3 faults.", "[[11]]", "", "得分是十分重要的"))
    assert scores(mock.judge, [*map(reply, rated)]) == list(rated.values())
    assert "left 4 of 11 replies unscored" in said() and "11 is not from 0 to 10" in said()
    own = {"extract": "等级(.)", "min_score": 1, "max_score": 5}
    assert score(mock.judge | own, "等级四，得分：1") == 0.75
    mock.answer = lambda _: "<think>[[9]]</think>unsure"
    assert score(mock.judge, "a") is None
    choice = {"message": {"content": "[[9]] or"}, "finish_reason": "length"}
    mock.answer = lambda _: (200, {"choices": [choice]}, {})
    assert score(mock.judge, "a") is None and "cut short" in said()


def test_the_request_has_the_row_and_only_a_key_that_was_named(mock, closed, monkeypatch):
    for name, value in {"OPENAI_API_KEY": KEY, "http_proxy": closed, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    mock.answer = lambda _: "5"
    template = '{prompt}|{completion}|{reference}|{要点}|{Level}|{{x}}|{"a": 1}'
    row = reply("<think>a</think>{level}", "蓝", columns={"要点": ["色"], "level": 2})
    assert scores(mock.judge | {"prompt": template}, [row, row]) == [0.5, 0.5]
    assert mock.asked == ['天空是什么颜色？|{level}|蓝|["色"]|2|{x}|{"a": 1}']
    assert mock.last[:2] == ("/v1/chat/completions", None) and mock.last[2]["temperature"] == 0

    own = {"url": f"{mock.judge['url']}/v4/", "api_key_env": "OPENAI_API_KEY", "model": "m"}
    own |= {"prompt": None, "extra_body": {"temperature": None, "seed": 1}}
    score(mock.judge | own, "红", "蓝", prompt=[{"role": "system", "content": "简答"}, *QUESTION])
    path, key, body = mock.last
    assert (path, key) == ("/v4/chat/completions", f"Bearer {KEY}")
    assert body | {"messages": 0} == {"model": "m", "seed": 1, "messages": 0}
    assert all(it in mock.asked[-1] for it in ("system: 简答\n\nuser: 天空", "\n红\n", "\n蓝\n"))


def test_requests_overlap_up_to_the_limit_and_keep_their_order(mock):
    together, running, most = threading.Barrier(3, timeout=20), set(), []

    def answer(question):
        running.add(question)
        together.wait()
        time.sleep(0.02)
        most.append(len(running))
        running.remove(question)
        return question

    mock.answer = answer
    found = scores(mock.judge | {"concurrency": 3}, [reply(str(n)) for n in range(6)])
    assert found == [n / 10 for n in range(6)] and max(most) == 3


def test_passing_faults_are_retried_and_lasting_ones_unscored(mock, said):
    def answer(question):
        if question == "slow":
            time.sleep(3)
        if question == "late" and mock.asked.count("late") == 3:
            return "6"
        faults = {"busy": refusal(429), "long": refusal(400, "too long"), "gone": None}
        return faults.get(question, refusal(503))

    mock.answer, texts = answer, ["late", "busy", "down", "gone", "long"]
    assert scores(mock.judge, [*map(reply, texts)]) == [0.6, None, None, None, None]
    assert [mock.asked.count(it) for it in texts] == [3, 3, 3, 3, 1]
    assert "The scorer 'judge' left 4 of 5 replies unscored: HTTP 429" in said()
    listed = scorers(mock.judge | {"timeout": 0.3, "retries": 1})
    listed.score([reply("busy")])
    assert str(listed.score([reply("slow")])) == "[[nan]]"
    assert mock.asked.count("slow") == 2 and "no answer within 0.3 s" in said()


def test_retry_after_is_obeyed(mock, monkeypatch):
    monkeypatch.setattr(endpoint, "_LONGEST_WAIT", 0.3)
    waits = ["0.2", formatdate(time.time() + 600, usegmt=True)]
    mock.answer = lambda _: refusal(429, **{"Retry-After": waits.pop()}) if waits else "5"
    times, answer = [], mock.answer
    mock.answer = lambda question: times.append(time.monotonic()) or answer(question)
    assert score(mock.judge, "a") == 0.5
    assert times[1] - times[0] >= 0.3 and times[2] - times[1] >= 0.2


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (refusal(401, f"bad key {KEY}"), r"HTTP 401, bad key \*\*\*. Check the key"),
        (refusal(404, "no such model"), "HTTP 404, no such model. Check `url` and `model`"),
        (refusal(400, "no temperature"), "no request to .* has worked: HTTP 400, no temperature"),
        ((200, "<html>", {}), "not in the form of OpenAI's API"),
    ],
)
def test_a_wrong_setting_stops_the_run_early(mock, answer, message, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    mock.answer = lambda _: answer
    with pytest.raises(UserError, match=f"The scorer 'judge': .*{message}"):
        scores(mock.judge | {"api_key_env": "JUDGE_KEY"}, [reply(str(n)) for n in range(100)])
    assert len(mock.asked) < 20


def test_a_server_that_never_answers_stops_the_run(mock, closed):
    with pytest.raises(UserError, match=r"no request to .* has worked: the connection failed"):
        score(mock.judge | {"url": closed}, "a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "ftp://localhost"}, "no web address"),
        ({"url": f"http://me:{KEY}@localhost"}, "holds a password"),
        ({"api_key_env": "NO_SUCH_KEY"}, "variable NO_SUCH_KEY that `api_key_env` names is not"),
        ({"api_key_env": KEY}, "keep the key out of the config"),
        ({"prompt": "{reply}"}, "would not see the reply"),
        ({"prompt": "{completion} {rubric}"}, "dev.jsonl:3: .*{rubric}. Its columns are: q"),
        ({"max_score": 0}, "must be below"),
    ],
)
def test_bad_options_are_refused_before_any_request(options, message):
    with pytest.raises(UserError, match=message) as raised:
        scorers({"type": "Judge", "url": "localhost"} | options).check(reply("", columns={"q": 1}))
    assert KEY not in str(raised.value)
