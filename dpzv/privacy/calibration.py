"""From (ε, δ) to the noise of a plan. This happens once, before anything is released."""

import math
from collections.abc import Mapping
from functools import lru_cache

from scipy.optimize import brentq

from dpzv.privacy import accounting
from dpzv.privacy.plan import Event, Neighbours, Plan


def calibrate(
    draft: Plan, epsilon: float, shares: Mapping[str, float], start: float | None = None
) -> Plan:
    """`draft` with the noise for which all its releases together are (ε, δ)-DP, and its true ε.

    `shares` gives each event its part of μ², the budget in Gaussian DP. The last one named gets
    the least noise that the accountant then allows, so it alone may take credit for sampling.
    The search for that begins at `start`, which moves the outcome in its fourth digit.
    """
    mu = accounting.gaussian_mu(epsilon, draft.delta)
    unit = {e.name: e for e in draft.with_multipliers(dict.fromkeys(shares, 1.0)).events()}
    *others, last = shares
    multipliers = {
        name: gaussian_multiplier(unit[name].count, mu * math.sqrt(shares[name]), draft.neighbours)
        for name in others
    }
    if start is None:
        scale = accounting.SENSITIVITY[draft.neighbours] * unit[last].sample_rate
        start = scale * math.sqrt(unit[last].count / shares[last]) / mu
    events = tuple(draft.with_multipliers(multipliers | {last: 1.0}).events())
    multipliers[last], true = _search(events, last, start, epsilon, draft.delta, draft.neighbours)
    return draft.with_multipliers(multipliers).model_copy(update={"epsilon": true})


def gaussian_multiplier(uses: int, mu: float, neighbours: Neighbours = "replace-one") -> float:
    """A row in `uses` releases of sensitivity s·C costs μ = s·√uses / z."""
    return accounting.SENSITIVITY[neighbours] * math.sqrt(uses) / mu


@lru_cache(maxsize=64)
def _search(
    events: tuple[Event, ...],
    name: str,
    start: float,
    epsilon: float,
    delta: float,
    neighbours: Neighbours,
) -> tuple[float, float]:
    """The smallest multiplier of event `name` for which `events` are (ε, δ)-DP, and their ε."""

    def cost(log_z: float, coarseness: float = 3.0) -> float:
        update = {"noise_multiplier": math.exp(log_z)}
        tried = [e.model_copy(update=update) if e.name == name else e for e in events]
        return accounting.epsilon(tried, delta, coarseness, neighbours)

    low = high = math.log(start)
    while cost(high) > epsilon:
        low, high = high, high + 0.3
    while cost(low) <= epsilon:
        low -= 0.3
    log_z = float(brentq(lambda log_z: cost(log_z) - epsilon, low, high, xtol=3e-4))
    # The search ran on a coarse grid; the reported figure decides.
    while (true := cost(log_z, 1.0)) > epsilon:
        log_z += 1e-3
    return math.exp(log_z), true
