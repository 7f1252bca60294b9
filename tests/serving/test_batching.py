"""Chunked prefill and prefix caching, counted in steps and tokens."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wenxin_appzoo as wenxin
from tests.language import write_decoder
from tests.servers import ask, started
from tests.stepping import finish, scores_of, steps, submit
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.kv_cache import Span
from wenxin_appzoo.serving.batching import GenerationEngine
from wenxin_appzoo.serving.options import Limits
from wenxin_appzoo.serving.prefix_cache import PrefixCache

TEXT = np.random.default_rng(0).integers(2, 258, 3000).tolist()
LONG = {"max_position_embeddings": 4000}


@pytest.fixture(scope="module", params=[{}, {"model_type": "mistral", "sliding_window": 300}])
def model(request, tmp_path_factory):
    return wenxin.load(write_decoder(tmp_path_factory.mktemp("long"), **LONG, **request.param))


@pytest.fixture
def fed(model, monkeypatch):
    """The tokens of each call of the network."""
    counts, states = [], model.runtime._model.states
    spy = lambda ids, *rest: counts.append(len(ids)) or states(ids, *rest)  # noqa: E731
    monkeypatch.setattr(model.runtime._model, "states", spy)
    return counts


def engine_of(model, **limits):
    return GenerationEngine(model.runtime, Limits(**limits))


def test_no_bit_of_a_reply_depends_on_the_batch_the_chunks_or_the_cache(model):
    prompts = [TEXT[:700], TEXT[:333] + TEXT[:90], TEXT[:700], TEXT[:701], TEXT[5:9], TEXT[:1]]
    alone = []
    for prompt in prompts:
        engine = engine_of(model, max_prefill_tokens=4000)
        alone.append(submit(engine, model, prompt, max_new_tokens=9, temperature=1, seed=0)[1])
        finish(engine)
    engine = engine_of(model, max_prefill_tokens=70, max_num_seqs=4)
    for _ in range(2):
        among = [submit(engine, model, p, max_new_tokens=9, temperature=1, seed=0) for p in prompts]
        finish(engine)
        for (_, found), expected in zip(among, alone, strict=True):
            np.testing.assert_allclose(scores_of(found), scores_of(expected), atol=1e-4)
            assert found == expected or not native.library
    assert [job.cached_tokens for job, _ in among] == [len(prompt) - 1 for prompt in prompts]


def test_prompt_lookup_changes_no_token_and_leaves_no_draft_in_the_cache(model):
    def served(lookup):
        engine = engine_of(model, max_prefill_tokens=70, max_num_seqs=3)
        settings = {"logit_bias": {"70": 100, "71": 100}, "temperature": 0.8, "max_new_tokens": 40}
        settings |= {"prompt_lookup_num_tokens": lookup, "stop": ["eeeeeeeee", "fffffffff"]}
        prompts, found = [TEXT[:9], TEXT[:9], TEXT[:290], [70, 71] * 9, TEXT[5:150]], []
        for _ in range(2):  # The second turn reads the first's reply from the prefix cache.
            jobs = [submit(engine, model, p, seed=n, **settings) for n, p in enumerate(prompts)]
            finish(engine)
            found, prompts = found + jobs, [job.prompt + job.reply.tokens + [9] for job, _ in jobs]
        return found

    drafting = served(5)
    for (job, found), (plain, expected) in zip(drafting, served(0), strict=True):
        assert job.reply.tokens == plain.reply.tokens and not plain.reply.drafted
        np.testing.assert_allclose(scores_of(found), scores_of(expected), atol=1e-4)
        assert found == expected or not native.library
    assert all(job.cached_tokens == len(job.prompt) - 2 for job, _ in drafting[5:])
    counts = np.sum([(job.reply.accepted, job.reply.drafted) for job, _ in drafting], axis=0)
    assert 0 < counts[0] < counts[1]


def test_a_short_request_takes_no_more_steps_behind_a_long_prompt(model, fed):
    engine = engine_of(model)
    long, _ = submit(engine, model, TEXT)
    steps(engine, 3)
    assert fed[0] == 128 > fed[1] > fed[2]  # Later tokens cost more.
    fed.clear()
    _, sent = submit(engine, model, TEXT[7:37], max_new_tokens=10)
    steps(engine, 10)
    assert sent[-1].finish_reason == "length" and not long.reply.tokens
    assert 39 < sum(fed) <= 39 + 10 * 16 and max(fed[1:]) <= 17


def test_neither_a_long_nor_a_middling_prompt_waits_for_good(model):
    engine = engine_of(model, max_prefill_tokens=64)
    long, _ = submit(engine, model, TEXT[:600], max_new_tokens=1)
    middling, _ = submit(engine, model, TEXT[1:150], max_new_tokens=1)
    steps(engine, 8)
    assert middling.reply.tokens and not long.reply.tokens
    for start in range(2, 900):  # More short ones than it can read.
        while len(engine.waiting) < 20:
            submit(
                engine,
                model,
                np.roll(TEXT, -7 * start - len(engine.waiting))[:40].tolist(),
                max_new_tokens=1,
            )
        steps(engine, 1)
        if long.reply.tokens:
            break
    assert long.reply.tokens and engine.waiting


@pytest.mark.parametrize("megabytes", [0, 10])
def test_a_prompt_is_read_once_for_all_its_choices(model, fed, megabytes):
    engine = engine_of(model, prefix_cache_mb=megabytes)
    for prompt in (TEXT[:500], TEXT[9:40]):
        fed.clear()
        jobs = [submit(engine, model, prompt, max_new_tokens=3)[0] for _ in range(4)]
        finish(engine)
        assert sum(fed) == len(prompt) - 1 + 4 * 3 and jobs[0].cached_tokens == 0


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.lists(st.integers(0, 2), min_size=1, max_size=9))),
    st.integers(0, 40),
)
def test_the_cache_gives_back_only_what_followed_the_same_tokens_and_keeps_its_bound(added, most):
    def states(scope, tokens):
        return [hash((scope, *tokens[: end + 1])) for end in range(len(tokens))]

    def held(scope, tokens, start=0):
        spans = cache.spans(scope, np.array(tokens), start)
        return [state for span in spans for state in span.keys.ravel().tolist()]

    cache, everything = PrefixCache(most), sum(len(tokens) for _, tokens in added) <= most
    for scope, tokens in added:
        whole = Span(*[np.array(states(scope, tokens)).reshape(1, 1, -1, 1)] * 2)
        cache.add(scope, np.array(tokens), whole.between, each=1)
        assert cache.bytes <= most and (held(scope, tokens) or not most)
    for scope, tokens in added:
        found = held(scope, tokens)
        assert found == states(scope, tokens)[: None if everything else len(found)]
        assert held(scope, tokens, 2) == found[2:]


def test_the_least_recently_used_goes_first():
    cache, span = PrefixCache(6), lambda a, b: Span(*[np.zeros((1, 1, b - a, 1))] * 2)
    for tokens in ([1, 2], [3, 4], [1, 2, 5], [6, 7]):
        cache.add(None, np.array(tokens), span, each=1)
    assert [len(list(cache.spans(None, np.array(it), 0))) for it in ([3], [1, 2, 5])] == [0, 2]


def cached(client, messages, **settings):
    answer = client.chat.completions.create(
        model="default", messages=messages, temperature=0, max_tokens=30, **settings
    )
    usage = answer.usage
    return SimpleNamespace(
        tokens=usage.prompt_tokens_details.cached_tokens,
        message=answer.choices[0].message,
        **vars(usage),
    )


def test_a_turn_reuses_the_last_with_its_reply_unless_it_has_another_salt(server):
    salted = {"extra_body": {"cache_salt": "a new one"}}
    with server.client() as client:
        first = cached(client, ask("coal"), n=2, **salted)
        turns = [*ask("coal"), first.message, *ask("sky")]
        second, apart = (
            cached(client, turns, **salted),
            cached(client, turns, extra_body={"cache_salt": "b"}),
        )
    assert (first.tokens, apart.tokens) == (0, 0) and second.message == apart.message
    assert second.tokens == first.prompt_tokens + len("black, mostly")
    assert 0 < server.metric("wenxin_prefix_cache_bytes") <= 1024 << 20


def test_without_a_cache_requests_share_nothing(decoder):
    with started("serve", decoder, "--prefix-cache-mb", 0) as server, server.client() as client:
        assert [cached(client, ask("coal")).tokens for _ in range(2)] == [0, 0]
        assert server.metric("wenxin_prefix_cache_bytes") == 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_request_asks_for_prompt_lookup_and_learns_what_was_accepted(server):
    asked = {"model": "default", "prompt": "aab", "n": 2, "seed": 0, "logprobs": 1}
    asked |= {"logit_bias": {"66": 100, "67": 100}, "max_tokens": 40}
    with server.client() as client:
        plain = client.completions.create(**asked)
        found = client.completions.create(**asked, extra_body={"prompt_lookup_num_tokens": 4})
    assert [it.text for it in found.choices] == [it.text for it in plain.choices]
    assert found.usage.completion_tokens == 80
    details = found.usage.completion_tokens_details
    accepted, rejected = details.accepted_prediction_tokens, details.rejected_prediction_tokens
    assert 0 < accepted == server.metric("wenxin_accepted_tokens_total")
    assert accepted + rejected == server.metric("wenxin_drafted_tokens_total")
