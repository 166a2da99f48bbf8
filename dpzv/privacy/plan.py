"""The frozen plan: the only source of the schedule, clip norms, noise and privacy events."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from dpzv.privacy.schedule import Schedule
from dpzv.record import Record

# Streams of releases that are not a client's. No client's name starts with "@".
HEAD = "@head"
LABELS = "@labels"

Neighbours = Literal["replace-one", "add-or-remove"]
_Finite = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Event(Record):
    """`count` Gaussian releases that one row takes part in, each with probability `rate`."""

    name: str
    noise_multiplier: _Finite
    count: NonNegativeInt
    rate: Annotated[float, Field(gt=0, le=1)] = 1.0


class Noise(Record):
    """Rows are clipped to L2 norm `clip`; the noise has std `multiplier * clip`."""

    clip: _Finite | None = None
    multiplier: _Finite = 0.0

    @property
    def std(self) -> float:
        return self.multiplier * (self.clip or 0.0)


class Plan(Record):
    schedule: Schedule
    clients: tuple[str, ...]
    replies: Noise
    head: Noise
    head_steps: NonNegativeInt
    head_rate: Annotated[float, Field(gt=0, le=1)]
    label_epsilon: _Finite | None = None  # set where labels are randomised once instead
    delta: float
    epsilon: _Finite | None = None  # None: no guarantee holds
    epsilon_claimed: _Finite | None = None  # what a formula that is not ours would report

    @property
    def limits(self) -> dict[str, int]:
        """How many releases each stream may make."""
        limits = dict.fromkeys(self.clients, self.schedule.steps) | {HEAD: self.head_steps}
        return limits if self.label_epsilon is None else limits | {LABELS: 1}

    def events(self, charged: Mapping[str, int] | None = None) -> list[Event]:
        """What the worst-off row bears once each stream has made `charged` releases."""
        counts = self.limits if charged is None else charged
        # A client knows its batch, so replies get no credit for sampling.
        uses = sum(self.schedule.uses(counts[client]) for client in self.clients)
        events = [
            Event(name="replies", noise_multiplier=self.replies.multiplier, count=uses),
            Event(
                name="head",
                noise_multiplier=self.head.multiplier,
                count=counts[HEAD],
                rate=self.head_rate,
            ),
        ]
        return [event for event in events if event.count and event.noise_multiplier]
