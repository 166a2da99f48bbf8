"""From (ε, δ) to the noise of a plan. This happens once, before anything is released."""

import math
from collections.abc import Callable

from scipy.optimize import brentq

from dpzv.privacy import accounting
from dpzv.privacy.plan import Event, Neighbours, Noise, Plan
from dpzv.privacy.schedule import Schedule


def calibrate(draft: Plan, epsilon: float, head_share: float, paper: bool = False) -> Plan:
    """Fill in the noise multipliers of `draft`, so that the whole run is (ε, δ)-DP.

    The head gets `head_share` of μ², and the replies the rest. A share of 0 leaves the head
    without noise, and then no guarantee holds. `paper` sets the replies' noise by the published
    formula; the plan's `epsilon` is still the true one.
    """
    schedule, clients = draft.schedule, len(draft.clients)
    uses = clients * schedule.uses(schedule.steps)
    if head_share and not uses:
        head_share = 1.0
    mu = accounting.gaussian_mu(epsilon, draft.delta)
    reply_mu = mu * math.sqrt(1 - head_share)
    honest = reply_multiplier(uses, reply_mu) if uses else 0.0

    def planned(replies: float, head: float) -> Plan:
        return draft.model_copy(
            update={
                "replies": Noise(clip=draft.replies.clip, multiplier=replies),
                "head": Noise(clip=draft.head.clip, multiplier=head),
            }
        )

    head = 0.0
    if head_share:
        guess = 2 * draft.head_rate * math.sqrt(draft.head_steps / head_share) / mu
        head = least_noise(lambda z: planned(honest, z).events(), guess, epsilon, draft.delta)
    plan = planned(
        paper_multiplier(schedule, clients, reply_mu) if paper and uses else honest, head
    )
    return plan.model_copy(
        update={
            "epsilon": accounting.epsilon(plan.events(), plan.delta) if head else None,
            "epsilon_claimed": epsilon if paper else None,
        }
    )


def reply_multiplier(uses: int, mu: float) -> float:
    """A row in `uses` releases of sensitivity 2C costs μ = 2√uses / z."""
    return 2 * math.sqrt(uses) / mu


def paper_multiplier(schedule: Schedule, clients: int, mu: float) -> float:
    """The published σ = 2C√T / (Dμ) on a batch's mean (arXiv 2502.20565), as z on its sum.

    It takes credit for batches that the clients can see, so it holds for full batches only.
    """
    return 2 * math.sqrt(clients * schedule.steps) / (schedule.batches * mu)


def least_noise(
    events: Callable[[float], list[Event]],
    guess: float,
    epsilon: float,
    delta: float,
    neighbours: Neighbours = "replace-one",
) -> float:
    """The smallest multiplier z for which `events(z)` is (ε, δ)-DP."""

    def excess(log_z: float, coarseness: float = 3.0) -> float:
        return accounting.epsilon(events(math.exp(log_z)), delta, coarseness, neighbours) - epsilon

    low = high = math.log(guess)
    while excess(high) > 0:
        low, high = high, high + 0.3
    while excess(low) <= 0:
        low -= 0.3
    log_z = float(brentq(excess, low, high, xtol=3e-4))
    # The search ran on a coarse grid; the reported figure decides.
    while excess(log_z, 1.0) > 0:
        log_z += 1e-3
    return math.exp(log_z)
