"""How often the 95% interval of a difference holds the truth, in seeded simulations."""

import numpy as np
import pytest

from wenxin_appzoo.evaluation.paired import difference_of_means, difference_of_totals


def right_or_wrong(rng, rows, noise=1.0, lead=0.0):
    """Both models find the same rows hard. With little noise, they seldom disagree."""
    ease = rng.normal(size=rows)
    return difference_of_means(*(ease + rng.normal(it, noise, rows) > 0 for it in (0, lead)))


def continuous(rng, rows, lead=0.0):
    ease = rng.lognormal(size=rows)
    return difference_of_means(*(ease * rng.gamma(4, 0.25, rows) + it for it in (0, lead)))


def per_byte(rng, rows):
    sizes = rng.lognormal(5, 0.7, rows).round()
    bits = (sizes * rng.gamma(20, 0.1, rows) for _ in range(2))
    return difference_of_means(*bits, counts=(sizes, sizes))


def by_passage(rng, rows):
    """A model that misreads a passage fails most of its five questions."""
    passage = np.arange(rows) // 5
    scores = (rng.normal(size=rows // 5)[passage] + rng.normal(0, 0.3, rows) > 0 for _ in range(2))
    return difference_of_means(*scores, units=passage)


def f1(rng, rows, noise=1.0, lead=0.0):
    true = rng.random(rows) < 0.3
    evidence = 2.0 * true - 1 + rng.normal(0, 0.7, rows)

    def model(skill):
        found = evidence + skill * (2 * true - 1) + rng.normal(0, noise, rows) > 0
        right, either = 2.0 * (found & true), 1.0 * found + true
        return lambda kept: (right @ kept) / (either @ kept)

    return difference_of_totals(model(0), model(lead), rows)


def covered(trial, trials, truth=0.0, **settings):
    rng = np.random.default_rng(7)
    intervals = [trial(rng, **settings).interval or (0, 0) for _ in range(trials)]
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize(
    ("trial", "rows"),
    [(right_or_wrong, 200), (continuous, 200), (per_byte, 200), (by_passage, 200), (f1, 100)],
)
def test_between_equal_models_it_covers_zero_95_times_in_100(trial, rows):
    assert 0.935 < covered(trial, 1000, rows=rows) < 0.97


@pytest.mark.parametrize("trial", [right_or_wrong, f1])
def test_a_few_rows_that_differ_do_not_make_it_too_sure(trial):
    assert covered(trial, 600, rows=100, noise=0.1) > 0.95


def test_it_covers_a_real_difference_and_finds_it():
    assert 0.935 < covered(continuous, 1000, truth=0.3, rows=200, lead=0.3) < 0.975
    assert covered(right_or_wrong, 100, rows=400, lead=0.5) < 0.05
    assert covered(f1, 40, rows=400, lead=0.8) < 0.05


@pytest.mark.parametrize("size", [1, 0.25])
def test_as_in_the_exact_sign_test_it_takes_six_rows_that_all_agree(size):
    signs = [difference_of_means(np.zeros(80), size * (np.arange(80) < n)).sign for n in range(8)]
    assert signs == [0, 0, 0, 0, 0, 0, 1, 1]


def test_it_is_students_interval_for_evenly_spread_differences():
    """The differences -4 to 15 have the standard deviation 5.9161, and t(19) is 2.093."""
    found = difference_of_means(np.arange(20) * 7.0, np.arange(20) * 8.0 - 4)
    assert found.interval == pytest.approx((5.5 - 2.7688, 5.5 + 2.7688), abs=2e-3)


def test_a_few_rows_or_passages_are_too_few():
    assert difference_of_means(np.zeros(9), np.ones(9)) == (1, None, True)
    assert difference_of_means(np.zeros(90), np.ones(90), units=np.arange(90) // 10).too_few
    assert difference_of_totals(np.sum, np.mean, 29).too_few
