import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from dpzv.privacy import accounting
from dpzv.privacy.calibration import calibrate
from dpzv.privacy.plan import Event, Noise, Plan, Stream
from dpzv.privacy.schedule import Schedule, fingerprint
from dpzv.vertical.open.plan import OpenPlan, with_noise
from dpzv.vertical.spec import HEAD


def gaussian_epsilon(mu, delta):
    """Dong, Roth and Su's closed form, with no accountant."""

    def excess(eps):
        tail = math.exp(eps + stats.norm.logcdf(-mu / 2 - eps / mu))
        return stats.norm.cdf(mu / 2 - eps / mu) - tail - delta

    return optimize.brentq(excess, 0, 1e6)


def sampled_epsilon(z, rate, steps, delta):
    """Compose (1-q)N(0) + qN(+1) against (1-q)N(0) + qN(-1) by a plain FFT."""
    x = np.linspace(-10 * z, 10 * z, 400_001)
    p, q = ((1 - rate) * stats.norm.pdf(x, 0, z) + rate * stats.norm.pdf(x, s, z) for s in (1, -1))
    size, grid = 2**20, 2e-5
    slots = np.rint(np.log(p / q) / grid).astype(int) % size
    mass = np.fft.irfft(np.fft.rfft(np.bincount(slots, p / p.sum(), size)) ** steps)[: size // 2]
    losses = np.arange(size // 2) * grid
    return optimize.brentq(
        lambda eps: mass @ np.maximum(1 - np.exp(eps - losses), 0) - delta, 0, 10
    )


def draft(rows=60_000, batches=15, epochs=10, clients=4, head_rate=0.07):
    return OpenPlan(
        schedule=Schedule(rows=rows, batches=batches, steps=epochs * batches, seed=0),
        clients=tuple(f"c{n}" for n in range(clients)),
        replies=Noise(clip=1.0),
        head=Noise(clip=1.0),
        head_steps=100,
        head_rate=head_rate,
        delta=1e-5,
    )


def test_check_values():
    plain = Event(name="replies", noise_multiplier=10, count=25)
    sampled = Event(name="head", noise_multiplier=2, count=2000, rate=0.01)
    assert accounting.epsilon([plain], 1e-5) == pytest.approx(4.3772, abs=1e-3)
    assert accounting.epsilon([sampled], 1e-5) == pytest.approx(1.768, abs=2e-3)
    assert sampled_epsilon(2, 0.01, 2000, 1e-5) == pytest.approx(1.768, abs=1e-2)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.floats(0.05, 300), st.integers(1, 400), st.sampled_from([1e-3, 1e-5, 1e-9]))
def test_plain_releases_match_the_closed_form(z, count, delta):
    found = accounting.epsilon([Event(name="replies", noise_multiplier=z, count=count)], delta)
    exact = gaussian_epsilon(2 * math.sqrt(count) / z, delta)
    assert exact * (1 - 1e-6) <= found <= exact * 1.002


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0.001, 0.25, 1.0, 8.0, 100.0])
def test_calibration_spends_the_budget_and_no_more(epsilon):
    plan = with_noise(draft(), epsilon, 0.3)
    assert 0.98 * epsilon <= plan.epsilon <= epsilon
    assert plan.epsilon == accounting.epsilon(plan.privacy.events(), 1e-5)


def test_full_batch_plan_matches_the_closed_form():
    plan = with_noise(draft(head_rate=1.0), 1.0, 0.3)
    replies, head = plan.privacy.events()
    assert (replies.count, replies.sample_rate) == (
        40,
        1.0,
    )  # no credit for batches that clients see
    squares = [4 * event.count / event.noise_multiplier**2 for event in (replies, head)]
    assert gaussian_epsilon(math.sqrt(sum(squares)), 1e-5) == pytest.approx(1.0, abs=2e-3)
    assert squares[1] / sum(squares) == pytest.approx(0.3, abs=0.01)


def test_frozen_plan_gives_everything_to_the_head():
    plan = with_noise(draft(epochs=0), 1.0, 0.3)
    (head,) = plan.privacy.events()
    assert sampled_epsilon(head.noise_multiplier, 0.07, 100, 1e-5) == pytest.approx(1.0, abs=5e-3)


def test_published_formula_is_reported_at_its_true_epsilon():
    plan = with_noise(draft(batches=938), 1.0, 0.0, paper=True)
    assert (plan.epsilon, plan.epsilon_claimed) == (None, 1.0)  # the head has no noise
    assert accounting.epsilon(plan.privacy.events(), 1e-5) == pytest.approx(68, abs=1)
    assert with_noise(draft(batches=938), 1.0, 0.3, paper=True).epsilon > 50
    full = with_noise(draft(batches=1), 1.0, 0.3, paper=True)
    assert full.epsilon == pytest.approx(1.0, abs=2e-3)


def test_spent_rises_with_the_charges_and_counts_a_begun_epoch_whole():
    plan = with_noise(draft(), 1.0, 0.3)
    charges = [dict.fromkeys(plan.clients, steps) | {HEAD: 0} for steps in (0, 1, 15, 16)]
    none, first, epoch, more = (accounting.spent(plan.privacy, charged) for charged in charges)
    assert (
        none
        == 0
        < first
        == epoch
        < more
        < accounting.spent(plan.privacy, plan.privacy.limits)
        == plan.epsilon
    )


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 20), st.integers(0, 70), st.integers(0, 2**62))
def test_no_row_is_used_more_than_it_is_charged(rows, batches, steps, seed):
    schedule = Schedule(rows=rows, batches=min(batches, rows), steps=steps, seed=seed)
    uses = np.zeros(rows, int)
    for step in range(steps):
        batch = schedule.batch(step)
        assert 0 < len(set(batch)) == len(batch) <= schedule.largest_batch
        uses[batch] += 1
    assert uses.max() == schedule.uses(steps)


def test_schedule_is_part_of_the_stored_format():
    schedule = Schedule(rows=10, batches=3, steps=6, seed=7)
    assert [schedule.batch(step).tolist() for step in (0, 4)] == [[3, 4, 6, 9], [4, 5, 8]]
    assert fingerprint(schedule.batch(0)) != fingerprint(schedule.batch(3))


def test_any_streams_are_calibrated_to_their_shares():
    streams = {
        "a": Stream(event="sums", limit=2),
        "b": Stream(event="sums", limit=9, batches=4),
        "c": Stream(event="head", limit=1),
    }
    plan = calibrate(Plan(streams=streams, delta=1e-5), 1.0, {"sums": 0.8, "head": 0.2})
    assert [(event.name, event.count) for event in plan.events()] == [("sums", 5), ("head", 1)]
    squares = [4 * event.count / event.noise_multiplier**2 for event in plan.events()]
    assert 0.995 < gaussian_epsilon(math.sqrt(sum(squares)), 1e-5) <= plan.epsilon <= 1
    assert squares[1] / sum(squares) == pytest.approx(0.2, abs=0.005)


def test_the_chance_of_guessing_a_label():
    plain, sampled = (with_noise(draft(head_rate=rate), 1.0, 0.5).privacy for rate in (1.0, 0.07))
    # Two Gaussians μ = 0.268 apart are told apart at their midpoint.
    assert accounting.guess_chance(plain) == pytest.approx(stats.norm.cdf(0.268 / 2), abs=1e-3)
    assert accounting.guess_chance(sampled) == pytest.approx(0.553, abs=2e-3)
    randomised = Plan(streams={}, delta=1e-5, epsilon=1.0, label_epsilon=1.0)
    assert accounting.guess_chance(randomised) == pytest.approx(math.e / (1 + math.e))
    assert accounting.guess_chance(draft().privacy) is None
