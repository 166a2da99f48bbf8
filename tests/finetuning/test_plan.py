"""The plan's ε, against independent accountants, and the batches that it assumes."""

import math

import pytest
import torch
from opacus.accountants import PRVAccountant
from scipy.stats import norm

from dpzv.finetuning.plan import SinglePlan
from dpzv.privacy import accounting
from dpzv.privacy.plan import Event, Noise
from dpzv.privacy.randomness import SecretRandom


def plan(sampling, rows=1000, batch_size=50, steps=200):
    sizes = {"rows": rows, "batch_size": batch_size, "steps": steps}
    return SinglePlan(**sizes, sampling=sampling, seed=0, noise=Noise(clip=1.0), delta=1e-5)


def test_add_or_remove_gives_the_check_value():
    event = Event(name="steps", noise_multiplier=2.0, count=2000, rate=0.01)
    found = accounting.epsilon([event], 1e-5, neighbours="add-or-remove")
    assert found == pytest.approx(0.900, abs=2e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("epsilon", [0.5, 6.0])
def test_opacus_agrees_with_the_calibrated_plan(epsilon):
    calibrated, oracle = plan("poisson").calibrated(epsilon), PRVAccountant()
    oracle.history = [(calibrated.noise.multiplier, 0.05, 200)]
    assert 0.99 * epsilon < calibrated.epsilon <= epsilon
    assert oracle.get_epsilon(1e-5) == pytest.approx(epsilon, abs=0.03)


def test_shuffled_batches_get_no_credit_and_are_accounted_under_replace_one():
    shuffled = plan("shuffle", steps=190).calibrated(2.0)
    uses = torch.bincount(torch.cat([torch.tensor(shuffled.batch(s, None)) for s in range(190)]))
    (event,) = shuffled.events(190)
    assert (event.sample_rate, event.count, shuffled.neighbours) == (1, uses.max(), "replace-one")
    mu = 2 * math.sqrt(event.count) / event.noise_multiplier
    delta = norm.cdf(mu / 2 - 2 / mu) - math.exp(2) * norm.cdf(-mu / 2 - 2 / mu)
    assert 0.9e-5 < delta <= 1e-5


def test_poisson_batches_vary_as_the_accountant_assumes():
    random = SecretRandom(0)
    sizes = torch.tensor([len(plan("poisson").batch(s, random)) for s in range(600)]).double()
    assert sizes.mean().item() == pytest.approx(50, abs=1)
    assert sizes.var().item() == pytest.approx(47.5, rel=0.2)
