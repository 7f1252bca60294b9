"""Prompt lookup, against the same model without it. A tiny random model repeats itself often."""

import numpy as np
import pytest

import wenxin_appzoo as wenxin
from tests.language import write_decoder, write_rows
from tests.pictures import question, shape, write_picture_tasks
from tests.support import read
from wenxin_appzoo.api import infer
from wenxin_appzoo.common.errors import UserError
from wenxin_appzoo.kernels import kv_cache

LOOKUP = {"prompt_lookup_num_tokens": 6}
PROMPTS = [
    "abcabcabcabcab",
    "b",
    "the cat, the cat, the",
    "ab" * 34,
    "雪雪雪",
    "aaaaaaaxbbbbbbbxcccccccx",
]
LIST = {"type": "array", "items": {"enum": ["abc", "abd"]}, "minItems": 5}


def only(model, letters):
    return {str(token): 100 for token in model.assets.tokenizer.ids([letters])[0]}


def total(rows, key):
    return sum(row[f"{key}_tokens"] for row in rows)


def replies(rows):
    return [{key: row[key] for key in ("output", "finish_reason")} for row in rows]


@pytest.fixture(scope="module", params=[{}, {"model_type": "mistral", "sliding_window": 5}])
def model(request, tmp_path_factory):
    return wenxin.load(write_decoder(tmp_path_factory.mktemp("model"), **request.param))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.7, "top_p": 0.9, "seed": 1},
        {"frequency_penalty": 0.05, "presence_penalty": 0.3, "repetition_penalty": 1.1},
        {"stop": ["a" * 12, "b" * 12, "c" * 12], "temperature": 0.5, "seed": 2},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": LIST}}},
    ],
    ids=["greedy", "sampled", "penalties", "stop", "schema"],
)
def test_replies_are_the_same_batched_and_streamed(model, settings, monkeypatch):
    monkeypatch.setattr(kv_cache, "_LEAST_SPARE", 2)
    settings = {"max_new_tokens": 50, "logit_bias": only(model, "abc"), **settings}
    expected = model.predict(PROMPTS, **settings)
    found = model.predict(PROMPTS, **settings, **LOOKUP)
    assert replies(found) == expected
    assert 0 < total(found, "accepted") < total(found, "drafted")
    streamed = ["".join(model.stream(prompt, **settings, **LOOKUP)) for prompt in PROMPTS]
    assert streamed == [row["output"] for row in expected]


def test_each_accepted_token_saves_a_pass_and_no_limit_is_passed(model, monkeypatch):
    fed, states = [], model.runtime._model.states
    spy = lambda ids, *rest: fed.append(len(ids)) or states(ids, *rest)  # noqa: E731
    monkeypatch.setattr(model.runtime._model, "states", spy)
    settings = {"logit_bias": only(model, "a"), **LOOKUP}
    for most in (1, 2, 9, 30, 200):
        fed.clear()
        [row] = model.predict("a" * 20, max_new_tokens=most, **settings)
        length = min(most, 96 - fed[0])
        assert (row["output"], row["finish_reason"]) == ("a" * length, "length")
        assert len(fed) == length - row["accepted_tokens"]
        assert sum(fed[1:]) == len(fed) - 1 + row["drafted_tokens"]
    assert max(fed[1:]) == 7 and len(fed) < length / 3


def test_wrong_guesses_and_a_large_batch_get_fewer_drafts(model):
    noise = {"temperature": 100, "seed": 0, "max_new_tokens": 80, **LOOKUP}
    rows = model.predict(list("abcd"), logit_bias=only(model, "abcdefghijkl"), top_k=12, **noise)
    assert total(rows, "drafted") < 0.1 * 4 * 80
    mixed = {**noise, "temperature": 0.7, "logit_bias": only(model, "abc")}
    [alone], crowd = model.predict("abc", **mixed), model.predict(["abc"] * 16, **mixed)
    assert crowd[0]["drafted_tokens"] < alone["drafted_tokens"] / 2


def test_a_reply_to_an_image_is_the_same(here):
    write_picture_tasks(here)
    model, prompts = wenxin.load("model"), [[question(shape("red"))], "No image."]
    settings = {"max_new_tokens": 16, "logit_bias": only(model, "ab")}
    found = model.predict(prompts, **settings, **LOOKUP)
    assert replies(found) == model.predict(prompts, **settings)
    assert np.all([row["accepted_tokens"] for row in found])


def test_infer_counts_its_drafts_and_a_graph_says_that_it_has_none(here, said):
    write_decoder(here / "model")
    write_rows(here / "rows.jsonl", [{"prompt": prompt} for prompt in PROMPTS[:3]])
    config = {
        "dataset_reader": {"predict_reader": {"config": {"data_path": "rows.jsonl"}}},
        "inference": {"inference_model_path": "model", "output_path": "out.jsonl"},
    }
    config["inference"]["generation"] = {"max_new_tokens": 20, **LOOKUP}
    rows = read(infer(config))
    drafted, accepted = total(rows, "drafted"), total(rows, "accepted")
    assert accepted and f"drafted {drafted} tokens, of which {accepted} were" in said()

    wenxin.export("model", "graph", "paddle")
    graph = wenxin.load("graph", runtime="graph")
    found = graph.predict(PROMPTS[:3], max_new_tokens=20, **LOOKUP)
    assert replies(found) == replies(rows) and not total(found, "drafted")
    assert "prompt_lookup_num_tokens has no effect in a static graph" in said()
    with pytest.raises(UserError, match="prompt_lookup_num_tokens"):
        graph.predict("a", prompt_lookup_num_tokens=-1)
