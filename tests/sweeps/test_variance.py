import itertools

import numpy as np
import pytest
from scipy import optimize, stats

from dpzv.sweeps.variance import correlate, regress

NAMES = ("batch_size", "steps", "learning_rate")


@pytest.mark.parametrize("seed", range(4))
def test_coefficients_and_errors_match_a_general_solver(seed):
    random = np.random.default_rng(seed)
    factors = np.exp(random.normal([4, 6, -8], 1, (6 + 3 * seed, 3))).T
    outcomes = np.array([0.2, -0.1, 0.3]) @ np.log(factors) + random.normal(0, 0.1, len(factors[0]))

    def model(x, constant, *slopes):
        return constant + np.array(slopes) @ np.log(x)

    best, covariance = optimize.curve_fit(model, factors, outcomes, np.ones(4))
    fit = regress(outcomes, dict(zip(NAMES, factors, strict=True)))
    found = [fit.coefficients[name] for name in NAMES]
    assert [each.estimate for each in found] == pytest.approx(best[1:], rel=1e-4)
    errors = np.sqrt(np.diag(covariance))[1:]
    assert [each.standard_error for each in found] == pytest.approx(errors, rel=1e-4)
    assert fit.r2 == pytest.approx(np.corrcoef(model(factors, *best), outcomes)[0, 1] ** 2)


def test_a_factor_that_does_not_vary_is_left_out():
    outcomes, steps = [0.1, 0.5, 0.4, 0.9], [10, 20, 40, 80]
    line = stats.linregress(np.log(steps), outcomes)
    fit = regress(outcomes, {"batch_size": [8] * 4, "steps": steps})
    expected = {"estimate": line.slope, "standard_error": line.stderr}
    assert fit.as_dict()["coefficients"] == {"steps": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("factors", "reason"),
    [
        ({"steps": [5, 5, 5, 5]}, "do not vary"),
        ({"a": [1, 2, 1, 1], "b": [1, 1, 2, 1], "c": [1, 1, 1, 2]}, "at least 5 runs"),
        ({"batch_size": [8, 16, 32, 64], "steps": [400, 200, 100, 50]}, "vary together"),
        ({"batch_size": [8, 16, 32, 64], "steps": [375, 188, 94, 47]}, "vary together"),
    ],
)
def test_a_regression_says_why_it_cannot_be_estimated(factors, reason):
    assert reason in regress([0.1, 0.5, 0.4, 0.9], factors).reason


def test_the_correlation_matches_scipy_and_an_exact_count_of_shuffles():
    outcomes, bounds = np.array([0, 0, 0.2, 0.1, 0.7, 0.5]), np.array([0, 0.1, 0, 0.3, 0.9, 0.3])
    found, rho = correlate(outcomes, list(bounds)), stats.spearmanr(outcomes, bounds).statistic
    left, right = stats.rankdata(outcomes), stats.rankdata(bounds)
    shuffles = np.array([np.corrcoef(left, each)[0, 1] for each in itertools.permutations(right)])
    assert found.spearman == pytest.approx(rho)
    assert found.p_value == pytest.approx(np.mean(abs(shuffles) >= rho - 1e-9), abs=0.015)


@pytest.mark.parametrize(
    ("bounds", "reason"),
    [([0, 0, 0], "is 0 in every run"), ([0, 1, 2], "at least 4"), ([0, None, 1], "not measured")],
)
def test_a_correlation_says_why_it_cannot_be_estimated(bounds, reason):
    assert reason in correlate([0.1, 0.2, 0.3], bounds).reason
