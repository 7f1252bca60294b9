"""The official client, and LangChain, against a served SmolLM2."""

from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pytest
import transformers
from langchain_core.tools import tool
from pydantic import BaseModel, Field

from tests.servers import ask, started

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["the sea", "Rome", "soup", "trains", "a fox", "北京", "winter", "chess " * 150]


@pytest.fixture(scope="module")
def server():
    with started("serve", SMOLLM, "temperature=0") as server:
        yield server


@pytest.fixture(scope="module")
def chat(server):
    with server.client() as client:
        yield lambda text, **settings: client.chat.completions.create(
            model=SMOLLM, messages=ask(text), **settings
        )


def test_text_usage_and_logprobs_are_those_of_transformers_and_streams_join_to_them(chat):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    said = ""
    for text in (
        "请用中文重复：今天天气很好，我们去公园吧。",
        "Repeat after me: 😀🎉🚀😀🎉🚀",
        "Hi!",
    ):
        inputs = tokenizer.apply_chat_template(
            ask(text), add_generation_prompt=True, return_tensors="pt"
        )
        asked = inputs["input_ids"].shape[1]
        theirs = model.generate(
            **inputs,
            max_new_tokens=40,
            do_sample=False,
            return_dict_in_generate=True,
            output_logits=True,
        )
        ids = theirs.sequences[0, asked:]
        whole = chat(text, max_tokens=40, logprobs=True, top_logprobs=5)
        chunks, scores = chat(text, max_tokens=40, stream=True), whole.choices[0].logprobs.content
        assert len(scores) == len(ids) - (whole.choices[0].finish_reason == "stop")
        for ours, logits, token in zip(scores, theirs.logits, ids, strict=False):
            expected = logits[0].log_softmax(0)
            found = [it.logprob for it in (ours, *ours.top_logprobs)]
            np.testing.assert_allclose(
                found, [expected[token], *expected.topk(5).values], atol=2e-4
            )
        reply = whole.choices[0].message.content
        assert reply == tokenizer.decode(ids, skip_special_tokens=True)
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (asked, len(ids))
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == reply
        said += reply
    assert any("一" <= c <= "鿿" for c in said) and any(ord(c) > 0x1F000 for c in said)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 1.5, "seed": 7}], ids=["greedy", "seeded"]
)
def test_replies_are_the_same_alone_and_among_16(chat, settings):
    prompts = [f"{verb} {topic}." for verb in ("Write about", "Describe") for topic in TOPICS]

    def reply(prompt):
        return chat(prompt, max_tokens=32, **settings).choices[0].message.content

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(reply, prompts)) == list(map(reply, prompts))


class City(BaseModel):
    """A city."""

    name: str = Field(max_length=30)
    continent: Literal["Europe", "Asia"]


@tool
def weather(city: Literal["Paris", "北京"]) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}."


@pytest.fixture
def langchain(server):
    return server.langchain(max_tokens=60)


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_its_structured_output(langchain, method):
    city = langchain.with_structured_output(City, method=method).invoke("Describe Paris in JSON.")
    assert isinstance(city, City)


def test_langchain_binds_tools(langchain):
    bound = langchain.bind_tools([weather], tool_choice="any", strict=True)
    first, *rest = bound.stream("What is the weather in Paris?")
    for answer in (bound.invoke("What is the weather in Paris?"), sum(rest, first)):
        [call] = answer.tool_calls
        assert weather.invoke(call).content == "Rain in Paris."
