"""The open protocol's plan: a schedule of replies to each client, and the private head's steps."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeInt

from dpzv.privacy.plan import Finite, Noise, Plan, Probability, Stream
from dpzv.privacy.schedule import Schedule
from dpzv.record import Record
from dpzv.vertical.spec import HEAD, LABELS


class OpenPlan(Record):
    schedule: Schedule
    clients: tuple[str, ...]
    replies: Noise
    head: Noise
    head_steps: NonNegativeInt
    head_sample_rate: Annotated[Probability, Field(alias="head_rate")]
    label_epsilon: Finite | None = None  # set where labels are randomised once, in place of noise
    delta: float
    epsilon: Finite | None = None  # None: no guarantee holds
    epsilon_claimed: Finite | None = None  # what a formula that is not ours would report

    @property
    def privacy(self) -> Plan:
        # A client knows its batch, so replies get no credit for sampling.
        steps, batches = self.schedule.steps, self.schedule.batches
        replies = Stream(event="replies", limit=steps, noise=self.replies, batches=batches)
        streams = dict.fromkeys(self.clients, replies)
        streams[HEAD] = Stream(
            event="head", limit=self.head_steps, noise=self.head, sample_rate=self.head_sample_rate
        )
        if self.label_epsilon is not None:
            streams[LABELS] = Stream(event="labels", limit=1)
        return Plan(
            streams=streams,
            delta=self.delta,
            epsilon=self.epsilon,
            label_epsilon=self.label_epsilon,
        )


def with_noise(draft: OpenPlan, epsilon: float, head_share: float, paper: bool = False) -> OpenPlan:
    """Fill in the noise multipliers of `draft`, so that the whole run is (ε, δ)-DP.

    The head gets `head_share` of μ², and the replies the rest. A share of 0 leaves the head
    without noise, and then no guarantee holds. `paper` sets the replies' noise by the published
    formula; the plan's `epsilon` is still the true one.
    """
    from dpzv.privacy import accounting
    from dpzv.privacy.calibration import calibrate, gaussian_multiplier

    schedule, clients = draft.schedule, len(draft.clients)
    uses = clients * schedule.uses(schedule.steps)
    shares = {"replies": 1 - head_share, "head": head_share} if uses else {"head": 1.0}
    reply_mu = accounting.gaussian_mu(epsilon, draft.delta) * math.sqrt(1 - head_share)
    if head_share:
        plan = calibrate(draft.privacy, epsilon, shares)
    else:
        plan = draft.privacy.with_multipliers({"replies": gaussian_multiplier(uses, reply_mu)})
    true = plan.epsilon
    if paper and uses:
        plan = plan.with_multipliers({"replies": paper_multiplier(schedule, clients, reply_mu)})
        true = accounting.epsilon(plan.events(), plan.delta) if head_share else None
    return draft.model_copy(
        update={
            "replies": plan.streams[draft.clients[0]].noise,
            "head": plan.streams[HEAD].noise,
            "epsilon": true,
            "epsilon_claimed": epsilon if paper else None,
        }
    )


def paper_multiplier(schedule: Schedule, clients: int, mu: float) -> float:
    """The published σ = 2C√T / (Dμ) on a batch's mean (arXiv 2502.20565), as z on its sum.

    It takes credit for batches that the clients can see, so it holds for full batches only.
    """
    return 2 * math.sqrt(clients * schedule.steps) / (schedule.batches * mu)
