"""The one-run bound: its arithmetic, its false alarms, and what is made of it."""

import math

import numpy as np
import pytest
from scipy.special import logit
from scipy.stats import beta, binom

from dpzv.audits.bound import (
    confidence_each,
    default_guesses,
    flip_coins,
    largest_refuted,
    lower_bound,
    p_value,
)
from dpzv.audits.verdict import common_fields
from dpzv.privacy.accounting import gaussian_mu


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "published"),
    [
        (100, 100, 75, 0.0, 0.702),
        (100, 100, 75, 1e-4, 0.699),
        (1000, 100, 75, 1e-4, 0.673),
        (100_000, 1510, 1439, 1e-5, 2.675),
    ],
)
def test_the_worked_examples_of_steinke_nasr_and_jagielski(
    canaries, guesses, correct, delta, published
):
    found = largest_refuted(canaries, guesses, correct, 0.95, delta)
    assert found == pytest.approx(published, abs=1e-3)


def test_without_delta_it_is_the_clopper_pearson_limit_and_delta_only_lowers_it():
    random = np.random.default_rng(0)
    for _ in range(15):
        guesses = int(random.integers(5, 400))
        correct, confidence = int(random.integers(1, guesses + 1)), random.uniform(0.6, 0.999)
        limit = max(logit(beta.ppf(1 - confidence, correct, guesses - correct + 1)), 0)
        pure, relaxed = (largest_refuted(1000, guesses, correct, confidence, d) for d in (0, 1e-4))
        assert pure == pytest.approx(limit, abs=1e-6)
        assert 0 <= relaxed <= pure
    assert largest_refuted(10, 10, 0, 0.95, 1e-5) == 0


@pytest.mark.parametrize("epsilon", [0.3, 1.0, 3.0])
def test_the_exact_false_alarm_rate_on_randomised_response_is_just_within_five_percent(epsilon):
    """This mechanism is the worst case, so the rate should come close."""
    counts = np.arange(301)
    alarms = [p_value(300, 300, correct, epsilon, 0.0) < 0.05 for correct in counts]
    rate = binom.pmf(counts[alarms], 300, 1 / (1 + math.exp(-epsilon))).sum()
    assert 0.025 < rate <= 0.05


@pytest.mark.slow
def test_false_alarms_on_simulated_mechanisms_of_known_epsilon():
    random, mu = np.random.default_rng(1), gaussian_mu(1.0, 1e-5)
    alarms = {"response": 0, "gaussian": 0}
    for _ in range(60):
        coins = random.random(200) < 0.5
        told = coins ^ (random.random(200) < 1 / (1 + math.e))
        for name, scores in ("response", told), ("gaussian", mu * coins + random.normal(size=200)):
            alarms[name] += lower_bound(scores, coins, 100, 0.8, 1e-5).epsilon > 1
    assert 3 <= alarms["response"] <= binom.ppf(0.99, 60, 0.2)
    assert alarms["gaussian"] == 0


@pytest.mark.parametrize("blank", [0.0, math.nan, math.inf])
def test_scores_that_tell_nothing_give_nothing_even_if_the_coins_are_sorted(blank):
    bound = lower_bound(np.full(400, blank), np.arange(400) >= 200, 200, 0.95, 1e-5)
    assert bound.epsilon == 0
    assert 80 < bound.correct < 120


def test_only_the_extreme_scores_are_guessed():
    scores, coins = [5, -9, 0, 7, -1, 1, 9], [0, 0, 1, 1, 1, 0, 1]
    assert [lower_bound(scores, coins, n, 0.9, 0).correct for n in (1, 2, 3, 5)] == [1, 2, 3, 3]
    assert [lower_bound(scores, coins, 3, 0.9, 0, tails).correct for tails in (0, 3)] == [2, 1]
    for guesses in 0, 8:
        with pytest.raises(ValueError, match="do not fit"):
            lower_bound(scores, coins, guesses, 0.9, 0)
    assert all(1 <= default_guesses(count) <= count for count in range(1, 300))


def test_coins_are_fair_and_fresh():
    first, second = flip_coins(10_000), flip_coins(10_000)
    assert abs(first.mean() - 0.5) < 0.035
    assert abs((first == second).mean() - 0.5) < 0.035
    assert (flip_coins(100, 3) == flip_coins(100, 3)).all()


def perfect(guesses, confidence):
    coins = np.arange(guesses) % 2
    return lower_bound(coins, coins, guesses, confidence, 1e-5)


def test_several_bounds_must_share_the_risk():
    each = confidence_each(0.95, 2)
    bounds = {"few": perfect(20, each), "many": perfect(200, each)}
    fields = common_fields("vertical", 1.0, 1e-5, 0.95, bounds)
    assert each == pytest.approx(0.975)
    assert fields["epsilon_lower_bound"] == bounds["many"].epsilon == bounds["many"].ceiling
    with pytest.raises(ValueError, match="would not have confidence"):
        common_fields("vertical", 1.0, 1e-5, 0.95, dict.fromkeys("ab", perfect(20, 0.95)))


@pytest.mark.parametrize(
    ("claimed", "guesses", "verdict", "words"),
    [
        (1.0, 200, "exceeded", "REFUTED"),
        (8.0, 200, "not exceeded", "could not have refuted"),
        (math.inf, 200, "no claim", "NOT private"),
        (1.0, 0, "not tested", "not tested"),
    ],
)
def test_verdicts(claimed, guesses, verdict, words):
    bounds = {"replies": perfect(guesses, 0.95)} if guesses else {}
    fields = common_fields("vertical", claimed, 1e-5, 0.95, bounds)
    assert fields["verdict"] == verdict
    assert words in " ".join(fields["summary"])
    assert "does not prove privacy" in fields["summary"][-1]
