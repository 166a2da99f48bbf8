"""From privacy events to ε, by dp_accounting's privacy loss distributions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

import dp_accounting
from dp_accounting.pld import PLDAccountant

from dpzv.privacy.plan import Event, Neighbours, Plan

# Past this ε the accountant's exponentials overflow.
_LARGEST_PLD_EPSILON = 500.0
# In clip norms. The accountant applies it, so z is the noise's std over C.
SENSITIVITY = {"replace-one": 2, "add-or-remove": 1}
_RELATIONS = {
    "replace-one": dp_accounting.NeighboringRelation.REPLACE_ONE,
    "add-or-remove": dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE,
}


def epsilon(
    events: Sequence[Event],
    delta: float,
    coarseness: float = 1.0,
    neighbours: Neighbours = "replace-one",
) -> float:
    """An upper bound on ε at `delta`, for replacing one row, or for adding or removing one.

    `coarseness` widens the accountant's grid: faster, and a slightly higher bound.
    """
    if not events:
        return 0.0
    if accountant := _accountant(events, delta, coarseness, neighbours):
        return float(accountant.get_epsilon(delta))
    return gaussian_epsilon(SENSITIVITY[neighbours] * _mu((1.0, e) for e in events), delta)


def spent(plan: Plan, charged: Mapping[str, int], coarseness: float = 1.0) -> float | None:
    """The ε of a plan's first `charged` releases, or None where the plan gives no guarantee."""
    if plan.epsilon is None or plan.label_epsilon is not None or charged == plan.limits:
        return plan.epsilon
    return min(plan.epsilon, epsilon(plan.events(charged), plan.delta, coarseness, plan.neighbours))


def guess_chance(plan: Plan) -> float | None:
    """The best chance of guessing one coin-flip label, for someone who knows all the others.

    It is (1 + δ(0)) / 2, where δ(0) is the total variation distance between the two outcomes.
    """
    if plan.epsilon is None:
        return None
    if plan.label_epsilon is not None:
        return 1 / (1 + math.exp(-plan.label_epsilon))
    events = plan.events()
    if all(event.sample_rate == 1 for event in events):
        mu = SENSITIVITY[plan.neighbours] * _mu((1.0, e) for e in events)
        return NormalDist().cdf(mu / 2)
    accountant = _accountant(events, plan.delta, 3.0, plan.neighbours)
    return min((1 + float(accountant.get_delta(0.0))) / 2, 1.0) if accountant else 1.0


def gaussian_mu(target_epsilon: float, delta: float) -> float:
    """The μ of the Gaussian-DP guarantee that is exactly (ε, δ)."""
    if math.isinf(target_epsilon):
        return math.inf
    return 1 / float(dp_accounting.get_sigma_gaussian(target_epsilon, delta))


def gaussian_epsilon(mu: float, delta: float) -> float:
    return float(dp_accounting.get_epsilon_gaussian(1 / mu, delta))


def _accountant(
    events: Sequence[Event], delta: float, coarseness: float, neighbours: Neighbours
) -> PLDAccountant | None:
    """One that has composed `events`, on a grid that suits them. None if it would overflow."""
    sensitivity = SENSITIVITY[neighbours]
    rough = gaussian_epsilon(sensitivity * _mu((e.sample_rate, e) for e in events), delta)
    worst = max(gaussian_epsilon(sensitivity / e.noise_multiplier, delta) for e in events)
    if max(rough, worst) > _LARGEST_PLD_EPSILON:
        return None
    accountant = PLDAccountant(
        _RELATIONS[neighbours],
        value_discretization_interval=5e-4 * coarseness * max(rough, worst / 10, 0.01),
    )
    for event in events:
        release = dp_accounting.GaussianDpEvent(event.noise_multiplier)
        if event.sample_rate < 1:
            release = dp_accounting.PoissonSampledDpEvent(event.sample_rate, release)
        accountant.compose(release, event.count)
    return accountant


def _mu(rated: Iterable[tuple[float, Event]]) -> float:
    """For a sensitivity of one clip norm. Below a rate of 1 it is good only for sizing the grid."""
    return math.sqrt(sum(e.count * (rate / e.noise_multiplier) ** 2 for rate, e in rated))
