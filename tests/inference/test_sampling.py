import numpy as np
import pytest
from jsonschema import Draft202012Validator

from wenxin_appzoo.common.config.options import schema_of
from wenxin_appzoo.inference.generation.options import Generation
from wenxin_appzoo.inference.generation.sampling import Sampler

LOGITS = np.log([0.1, 0.4, 0.2, 0.3])


def picks(logits, count, prompt=(), **options):
    sampler = Sampler(Generation(**options), prompt)
    return [sampler.pick(np.asarray(logits)) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4, 2, 3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
)
def test_draws_follow_the_filtered_distribution(options, weights):
    shares = np.bincount(picks(LOGITS, 1500, seed=0, **options), minlength=4) / 1500
    assert list(shares > 0) == [weight > 0 for weight in weights]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.04)


@pytest.mark.parametrize("logits", [[3.0, 2.0, 1.8], [-2.0, -3.0, -3.5]])
def test_repetition_penalty_covers_prompt_and_reply_once(logits):
    assert picks(logits, 5, prompt=[0, 0], repetition_penalty=2) == [1, 2, 0, 0, 0]


def test_frequency_and_presence_penalties_cover_only_the_reply():
    assert picks([2.5, 1.0], 5, prompt=[0, 0], frequency_penalty=1) == [0, 0, 1, 0, 1]
    assert picks([2.5, 1.0], 4, prompt=[0, 0], presence_penalty=2) == [0, 1, 0, 0]


def test_a_seeded_reply_depends_on_its_seed_and_prompt_alone():
    flat = np.zeros(1000)
    alone = picks(flat, 8, [5], temperature=1, seed=1)
    batch = [Sampler(Generation(temperature=1, seed=1), prompt) for prompt in ([6], [5], [5, 0])]
    first, second, third = zip(*([s.pick(flat) for s in batch] for _ in range(8)), strict=True)
    assert list(second) == alone
    assert second not in (first, third)
    assert picks(flat, 8, [5], temperature=1, seed=0) != alone
    assert picks(flat, 8, [5], temperature=1) != picks(flat, 8, [5], temperature=1)


def test_logits_are_left_as_they_were():
    logits = LOGITS.copy()
    picks(logits, 3, [1], temperature=2, repetition_penalty=2, presence_penalty=1)
    assert np.array_equal(logits, LOGITS)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("logits", [[1.0, np.nan], [1.0, np.inf], [-np.inf, -np.inf]])
def test_broken_logits_are_an_error(logits, temperature):
    with pytest.raises(FloatingPointError, match="weights are damaged"):
        picks(logits, 1, temperature=temperature)


def test_a_masked_token_is_never_drawn():
    assert set(picks([-np.inf, 0.0, 0.0], 50, [0], temperature=9, repetition_penalty=2)) == {1, 2}


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [
        ("max_new_tokens", 1, 0),
        ("temperature", 0, -0.1),
        ("top_k", -1, -2),
        ("top_p", 1, 1.1),
        ("repetition_penalty", 0.5, 0),
        ("frequency_penalty", -2, 2.1),
        ("presence_penalty", 2, -2.1),
        ("stop", ["\n"], [""]),
        ("seed", None, -1),
    ],
)
def test_options_have_bounds(key, good, bad):
    validator = Draft202012Validator(schema_of(Generation))
    assert validator.is_valid({key: good})
    assert not validator.is_valid({key: bad})
