"""The frozen plan: named streams of releases, with their clip norms, noise and privacy events."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from dpzv.record import Record

Neighbours = Literal["replace-one", "add-or-remove"]
Finite = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Probability = Annotated[float, Field(gt=0, le=1)]


class Event(Record):
    """`count` Gaussian releases, in each of which one row is with probability `sample_rate`."""

    name: str
    noise_multiplier: Finite
    count: NonNegativeInt
    sample_rate: Annotated[Probability, Field(alias="rate")] = 1.0


class Noise(Record):
    """Rows are clipped to L2 norm `clip`; the noise has std `multiplier * clip`."""

    clip: Finite | None = None
    multiplier: Finite = 0.0

    @property
    def std(self) -> float:
        return self.multiplier * (self.clip or 0.0)


class Stream(Record):
    """Up to `limit` releases of one kind, which the ledger counts from 0.

    Streams with the same `event` have the same noise and sample rate, and are reported as one.
    """

    event: str
    limit: NonNegativeInt
    noise: Noise = Noise()
    sample_rate: Probability = 1.0  # of secret Poisson sampling, the only kind that earns credit
    batches: PositiveInt = 1  # this many releases in a row are on distinct rows

    def uses(self, releases: int) -> int:
        """The most releases that one row is in, among the first `releases`."""
        return math.ceil(releases / self.batches)


class Plan(Record):
    streams: dict[str, Stream]
    delta: float
    neighbours: Neighbours = "replace-one"
    epsilon: Finite | None = None  # None: no guarantee holds
    label_epsilon: Finite | None = None  # set where labels are randomised once, in place of noise

    @property
    def limits(self) -> dict[str, int]:
        return {name: stream.limit for name, stream in self.streams.items()}

    def events(self, charged: Mapping[str, int] | None = None) -> list[Event]:
        """What the worst-off row bears once each stream has made `charged` releases."""
        counts = self.limits if charged is None else charged
        events: dict[str, Event] = {}
        for name, stream in self.streams.items():
            earlier = events[stream.event].count if stream.event in events else 0
            events[stream.event] = Event(
                name=stream.event,
                noise_multiplier=stream.noise.multiplier,
                count=earlier + stream.uses(counts[name]),
                sample_rate=stream.sample_rate,
            )
        return [event for event in events.values() if event.count and event.noise_multiplier]

    def with_multipliers(self, multipliers: Mapping[str, float]) -> "Plan":
        """This plan, with other noise on the events that are named."""

        def changed(stream: Stream) -> Stream:
            multiplier = multipliers.get(stream.event, stream.noise.multiplier)
            noise = Noise(clip=stream.noise.clip, multiplier=multiplier)
            return stream.model_copy(update={"noise": noise})

        streams = {name: changed(stream) for name, stream in self.streams.items()}
        return self.model_copy(update={"streams": streams})
