"""Scores and biases. tests/parity holds the values to `transformers`."""

import numpy as np
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import wenxin_appzoo as wenxin
from tests.servers import ask


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def test_each_token_has_its_bytes_and_alternatives_whole_and_streamed(client):
    settings = {"model": "tiny", "messages": ask("雪"), "temperature": 0, "n": 2}
    settings |= {"logprobs": True, "top_logprobs": 3}
    whole, state = client.chat.completions.create(**settings), ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**settings, stream=True):
        state.handle_chunk(chunk)
    scores = whole.choices[0].logprobs.content
    assert all(it.logprobs.content == scores for it in state.current_completion_snapshot.choices)
    assert bytes(byte for it in scores for byte in it.bytes) == "白😀".encode()
    for it in scores:
        best, second, third = it.top_logprobs
        assert (best.token, best.logprob) == (it.token, it.logprob)
        assert 0 >= best.logprob > second.logprob > third.logprob


@pytest.mark.filterwarnings("ignore:deprecated")
def test_echo_scores_the_prompt_and_no_setting_changes_a_score(client, talker):
    prompt, model = "<s>u>" + "coal, " * 50 + "</s>雪", wenxin.load(talker)
    settings = {"temperature": 3, "seed": 0, "frequency_penalty": 1, "max_tokens": 3}
    answer = client.completions.create(
        model="tiny", prompt=prompt, echo=True, logprobs=1, **settings
    )
    [ids], found = model.assets.tokenizer.ids([prompt]), answer.choices[0].logprobs
    assert len(found.tokens) == len(ids) + 3 and found.token_logprobs[0] is None
    logits = model.runtime.start([400]).feed([ids], every_token=True).numpy().astype(float)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(
        found.token_logprobs[1 : len(ids)], expected[np.arange(len(ids) - 1), ids[1:]], atol=1e-5
    )
    assert max(found.top_logprobs[len(ids)].values()) == pytest.approx(expected[-1].max(), abs=1e-5)
    assert found.text_offset[:3] == [0, 3, 4] and found.text_offset[len(ids)] == len(prompt)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_harness_can_count_on_one_score_after_the_prompts_or_none(client):
    def scored(**settings):
        asked = {"model": "tiny", "prompt": [5, 6, 7], "echo": True, "logprobs": 1}
        return client.completions.create(**asked, **settings).choices[0].logprobs.token_logprobs

    assert scored(max_tokens=1, logit_bias={1: 100})[:-1] == scored(max_tokens=0)
    assert len(scored(max_tokens=0)) == 3


def test_a_bias_bans_or_forces_a_token(client, talker):
    def reply(letter, bias):
        [[token]] = wenxin.load_tokenizer(talker).ids([letter])
        settings = {"temperature": 0, "max_tokens": 4, "logit_bias": {token: bias}}
        answer = client.chat.completions.create(model="tiny", messages=ask("sky"), **settings)
        return answer.choices[0].message.content

    assert reply("b", 0) == "blue" and "b" not in reply("b", -100) and reply("z", 100) == "zzzz"
