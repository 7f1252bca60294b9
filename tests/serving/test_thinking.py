"""Whether a served model thinks, and its reasoning apart from its answer."""

import httpx
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import wenxin_appzoo as wenxin
from tests.language import write_rows
from tests.servers import started
from tests.serving.tools import function
from tests.thinking import DATA, EMPTY, TEMPLATES, reply, set_up, user
from wenxin_appzoo.serving.client import Client


def test_a_request_chooses_whether_the_model_thinks(here):
    set_up(
        here, "{{ 'x' * 10**10 if messages[0].content == 'huge' }}{{ style }}" + TEMPLATES["qwen3"]
    )
    with started("serve", "model", "enable_thinking=false", "thread_num=1") as server:

        def ask(text="Q", **keys):
            body = {"messages": [user(text)], "max_tokens": 8, "seed": 0, **keys}
            url = f"{server.url}/v1/chat/completions"
            return httpx.post(url, json=body, trust_env=False, timeout=60).json()

        assert "more than 400 MB" in ask("huge")["error"]["message"]
        assert "not supported" in ask(chat_template_kwargs={"other": 1})["error"]["message"]
        plain, thinking = ask(), ask(chat_template_kwargs={"enable_thinking": True})
        assert plain["usage"]["prompt_tokens"] - thinking["usage"]["prompt_tokens"] == len(EMPTY)
        client = Client(server.url, settings={"enable_thinking": True, "max_new_tokens": 8})
        streamed = "".join(client.stream([user("Q")], seed=0))
        said = [each["choices"][0]["message"]["content"] for each in (thinking, plain)]
        assert streamed == said[0] != said[1]
        assert ask(enable_thinking=True)["choices"] == thinking["choices"]
        styled = ask(chat_template_kwargs={"style": "short"})["usage"]["prompt_tokens"]
        assert styled - plain["usage"]["prompt_tokens"] == len("short")


@pytest.mark.parametrize("layout", ["qwen3", "qwq", "ernie"])
def test_a_tuned_models_reasoning_comes_apart_from_its_answer_and_its_calls(here, layout):
    set_up(here, layout)
    tools, call = [function("f")], {"name": "f", "arguments": {}}
    replies = {"Q": reply("Yes.", "Hm {}"), "R": reply("", "Ask", tool_calls=[{"function": call}])}
    rows = [{"messages": [user(text), it], "tools": tools} for text, it in replies.items()]
    write_rows("sft.jsonl", rows)
    wenxin.train("sft.json", [f"{DATA}.epoch=130", "dataset_reader.dev_reader=null"])
    with started("serve", "run", "temperature=0", cwd=here) as server, server.client() as client:

        def ask(*messages):
            body, state = (
                {"model": "run", "messages": messages, "tools": tools},
                ChatCompletionStreamState(),
            )
            for chunk in client.chat.completions.create(**body, stream=True):
                state.handle_chunk(chunk)
            whole = client.chat.completions.create(**body)
            streamed, message = (
                it.choices[0].message for it in (state.current_completion_snapshot, whole)
            )
            assert (streamed.reasoning_content, streamed.content or None) == (
                message.reasoning_content,
                message.content,
            )
            return message, whole.usage.completion_tokens_details.reasoning_tokens

        (answered, tokens), (called, _) = ask(user("Q")), ask(user("R"))
        history = [user("Q"), answered, user("R")]
        assert client.chat.completions.create(model="run", messages=history, max_tokens=1).choices
        tagged = "".join(Client(server.url).stream([user("Q")], tools=tools))
    assert (answered.reasoning_content, answered.content) == ("Hm {}", "Yes.")
    assert tokens == len("<think>\n" * (layout == "qwen3") + "Hm {}\n</think>")
    assert (called.reasoning_content, called.content) == ("Ask", None)
    assert [(it.function.name, it.function.arguments) for it in called.tool_calls] == [("f", "{}")]
    assert tagged == "<think>\nHm {}\n</think>\n\nYes."
