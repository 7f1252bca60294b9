"""The official client against the real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import wenxin_appzoo as wenxin
from tests.forking import forked
from tests.language import FACTS
from tests.servers import ask
from tests.serving.tools import CALL, TOOLS
from tests.support import shell

NOISY = {"temperature": 4.0, "max_tokens": 40}
DEEP_TOOL = (
    b'{"messages": [{"role": "user", "content": "a"}], '
    b'"tools": [{"function": {"name": "f", "parameters": %b}}]}' % (b"[" * 600 + b"]" * 600)
)


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """A stream is put together by the client's own accumulator."""

    def chat(messages, **settings):
        settings = {"model": "tiny", "messages": messages, "temperature": 0, **settings}
        if request.param == "whole":
            return client.chat.completions.create(**settings)
        state = ChatCompletionStreamState()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(**settings, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return chat


def text_of(answer):
    return answer.choices[0].message.content


def test_a_lora_run_answers_in_the_template_that_it_was_trained_with(chat):
    for thing, colour in FACTS.items():
        answer = chat(ask(thing))
        assert (text_of(answer), answer.choices[0].finish_reason) == (colour, "stop")
        # A token a byte, and three special ones; the reply's end token counts.
        prompt, reply = len(f"u>{thing}a>".encode()) + 3, len(colour.encode()) + 1
        usage = answer.usage
        assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, reply)
        assert usage.total_tokens == prompt + reply


def test_sampled_replies_are_those_of_the_python_api(chat, talker):
    model = wenxin.load(talker)
    shared = {"temperature": 4.0, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.3}
    extra = {"top_k": 30, "repetition_penalty": 1.2, "min_p": 0.05, "logit_bias": {"70": 3}}
    replies = [
        text_of(chat(ask("雪"), seed=seed, max_completion_tokens=40, extra_body=extra, **shared))
        for seed in range(8)
    ]
    assert len(set(replies)) > 4
    for seed, reply in enumerate(replies):
        assert reply == model.generate("雪", seed=seed, max_new_tokens=40, **shared, **extra)


def test_without_a_seed_replies_vary_and_with_one_each_choice_has_its_own(chat):
    assert len({text_of(chat(ask("sky"), **NOISY)) for _ in range(6)}) > 1
    answer = chat(ask("sky"), n=3, seed=-5, **NOISY)
    alone = [chat(ask("sky"), seed=seed, **NOISY) for seed in (-5, -4, -3)]
    assert [choice.message.content for choice in answer.choices] == list(map(text_of, alone))
    assert answer.usage.completion_tokens == sum(a.usage.completion_tokens for a in alone)
    assert answer.usage.prompt_tokens == alone[0].usage.prompt_tokens


@pytest.mark.parametrize(
    ("thing", "settings", "text", "reason"),
    [
        ("coal", {"stop": ", m"}, "black", "stop"),
        ("coal", {"stop": ["ly", "ack"]}, "bl", "stop"),
        ("coal", {"stop": ["mostly!"]}, "black, mostly", "stop"),
        ("雪", {"stop": "😀"}, "白", "stop"),
        ("coal", {"max_tokens": 4}, "blac", "length"),
        ("coal", {"max_tokens": 4, "stop": "ack"}, "blac", "length"),
    ],
)
def test_a_reply_ends_where_it_should_and_says_why(chat, thing, settings, text, reason):
    answer = chat(ask(thing), **settings)
    assert (text_of(answer), answer.choices[0].finish_reason) == (text, reason)


def test_the_context_cuts_a_reply_and_refuses_a_prompt(chat):
    answer = chat(ask("x" * 392), max_tokens=100, temperature=50, seed=0)
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 400)
    with pytest.raises(openai.BadRequestError, match="takes 400 tokens") as refusal:
        chat(ask("x" * 393))
    assert refusal.value.code == "context_length_exceeded"


def test_replies_are_the_same_alone_and_among_others(chat):
    asked = [(thing * (1 + i * 5 % 17), i % 2 * 3.0) for i, thing in enumerate([*FACTS] * 4)][:24]

    def reply(request):
        return text_of(chat(ask(request[0]), temperature=request[1], seed=1, max_tokens=60))

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(reply, asked)) == list(map(reply, asked))


def test_a_tool_is_called_and_its_result_is_read(chat):
    [choice] = chat(ask("rain?"), tools=TOOLS).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "ok")
    assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL
    result = {"role": "tool", "tool_call_id": call.id, "content": "dry"}
    for settings in ({}, {"tool_choice": "none"}):
        answer = chat([*ask("rain?"), choice.message, result], tools=TOOLS, **settings)
        assert text_of(answer) == "No."


def test_langchain_runs_a_tool_that_the_model_chose(server):
    model = server.langchain(temperature=0).bind_tools(TOOLS)
    [call] = (called := model.invoke("rain?")).tool_calls
    assert {"name": call["name"], "arguments": call["args"]} == CALL
    result = {"role": "tool", "tool_call_id": call["id"], "content": "dry"}
    assert model.invoke([*ask("rain?"), called, result]).content == "No."


def test_a_call_that_is_cut_short_stays_text(chat):
    [choice] = chat(ask("rain?"), tools=TOOLS, max_tokens=12).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content == 'ok\n<c>{"name'


def test_tool_choice_none_hides_the_tools(chat):
    hidden = chat(ask("sky"), tools=TOOLS, tool_choice="none")
    assert hidden.usage.total_tokens == chat(ask("sky")).usage.total_tokens


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_texts_or_ids_and_add_no_template(client, talker):
    prompts = [f"<s>u>{thing}</s><s>a>" for thing in ("sky", "雪")]
    settings = {"model": "default", "temperature": 0}
    for prompt in (prompts, wenxin.load_tokenizer(talker).ids(prompts)):
        answer = client.completions.create(prompt=prompt, **settings)
        assert [choice.text for choice in answer.choices] == ["blue", "白😀"]
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (20, 13)
    chunks = list(client.completions.create(prompt=prompts[1], echo=True, stream=True, **settings))
    assert [chunk.choices[0].text for chunk in chunks] == [prompts[1], "白", "😀", ""]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "stop"]


def test_the_model_is_listed_and_no_other_is_served(client, chat):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 400)]
    assert client.models.retrieve("tiny").modalities == ["text"]
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="Ask for 'tiny'"):
        chat(ask("sky"), model="gpt-4")


@pytest.mark.parametrize(
    "fault",
    [
        {"top_logprobs": 2},
        {"top_logprobs": 21, "logprobs": True},
        {"logit_bias": {"258": 1}},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {"5": 101}},
        {"min_p": 2},
        {"top_k": -2},
        {"modalities": ["audio"]},
        {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"enable_thinking": "no"}},
        {"chat_template_kwargs": {"messages": []}},
        {"tools": [{"type": "web_search"}]},
        {"temprature": 1},
        {"temperature": -1},
        {"temperature": "hot"},
        {"top_p": float("nan")},
        {"max_tokens": 0},
        {"max_tokens": 3, "max_completion_tokens": 4},
        {"stop": [""]},
        {"stream_options": {"other": True}},
        {"messages": []},
        {"messages": [{"role": "user", "contents": "hi"}]},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": "hi", "images": ["a.png"]}]},
        {"messages": [{"role": "king", "content": "hi"}]},
        {"messages": ask([{"type": "image_url", "image_url": {"url": "data:,"}}])},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fault):
    body = json.dumps({"messages": ask("sky"), **fault})
    response = server.request("POST", "/v1/chat/completions", content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == next(iter(fault)) and error["message"]


def test_values_that_ask_for_nothing_are_taken(chat):
    neutral = {"logprobs": False, "response_format": {"type": "text"}, "stop": None, "tools": []}
    neutral |= {"metadata": {"a": "b"}, "service_tier": "flex", "store": True}
    neutral |= {"prompt_cache_key": "a", "extra_body": {"top_k": -1}}
    assert text_of(chat(ask([{"type": "text", "text": "sky"}]), user="ann", **neutral)) == "blue"
    assert chat([{"role": "system", "content": "sky"}], max_tokens=1).usage.prompt_tokens == 10


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[]", 400),
        ("POST", "/v1/completions", b"[" * 100_000, 400),
        ("POST", "/v1/completions", b'{"prompt": "\xff"}', 400),
        ("POST", "/v1/completions", b'{"prompt": "\\ud83d"}', 400),
        ("POST", "/v1/completions", b'{"prompt": ""}', 400),
        ("POST", "/v1/completions", b'{"prompt": [258]}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "n": 1000000000}', 400),
        ("POST", "/v1/chat/completions", DEEP_TOOL, 400),
        ("POST", "/v1/completions", b" " * (2 << 20) + b"{}", 413),
        ("GET", "/v1/completions", b"", 405),
        ("POST", "/v1/classify", b"{}", 404),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_every_error_has_openais_shape(server, method, path, content, status):
    response = server.request(method, path, content=content)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_metrics_count_requests_and_tokens(server, chat):
    names = ("requests_total", "prompt_tokens_total", "generated_tokens_total")
    names += ("first_token_seconds_count",)
    before = [server.metric(f"wenxin_{name}") for name in names]
    chat(ask("sky"))
    after = [server.metric(f"wenxin_{name}") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [1, 10, 5, 1]


def test_chat_talks_to_a_running_server(server):
    lines = f"printf '%s\\n' coal clear {'x' * 400} 雪"
    done = shell(
        "sh", "-c", f"{lines} | wenxin chat default --url {server.url} temperature=0 'stop=[\",\"]'"
    )
    assert done.stdout == "black\n\n白😀\n" and "leaves no room" in done.stderr
    refused = forked("wenxin", "chat", "other", "--url", server.url, check=False)
    assert refused.returncode == 2 and "It has: tiny" in refused.stderr
