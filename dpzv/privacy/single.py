"""The frozen plan of one party that trains on its own records."""

import math
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from dpzv.privacy import accounting
from dpzv.privacy.calibration import least_noise
from dpzv.privacy.plan import Event, Neighbours, Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.schedule import Schedule
from dpzv.record import Record

STEPS = "@steps"  # the one stream of releases


class SinglePlan(Record):
    """The batches and the events both come from here, so they cannot disagree.

    The number of rows is public: it sets the sampling rate and the divisor.
    """

    rows: PositiveInt
    batch_size: PositiveInt
    steps: PositiveInt
    sampling: Literal["poisson", "shuffle"]
    seed: NonNegativeInt
    noise: Noise
    delta: float
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    @property
    def neighbours(self) -> Neighbours:
        """Removing a row from shuffled batches would move every row after it."""
        return "add-or-remove" if self.sampling == "poisson" else "replace-one"

    @property
    def rate(self) -> float:
        return min(self.batch_size / self.rows, 1.0)

    @property
    def divisor(self) -> float:
        """The expected size of a batch. The true size is secret."""
        if self.sampling == "poisson":
            return self.rate * self.rows
        return self.rows / self._schedule.batches

    def batch(self, step: int, random: SecretRandom) -> NDArray[np.int64]:
        if self.sampling == "shuffle":
            return self._schedule.batch(step)
        return random.poisson_sample(self.rows, self.rate)

    def events(self, charged: int) -> list[Event]:
        """What the worst-off row bears in the first `charged` steps."""
        multiplier = self.noise.multiplier
        if not charged or not multiplier:
            return []
        if self.sampling == "poisson":
            return [Event(name="steps", noise_multiplier=multiplier, count=charged, rate=self.rate)]
        # Shuffling earns no credit: a row is in one plain Gaussian release an epoch.
        uses = self._schedule.uses(charged)
        return [Event(name="steps", noise_multiplier=multiplier, count=uses)]

    def spent(self, charged: int, coarseness: float = 1.0) -> float | None:
        if self.epsilon is None or charged == self.steps:
            return self.epsilon
        so_far = accounting.epsilon(self.events(charged), self.delta, coarseness, self.neighbours)
        return min(so_far, self.epsilon)

    def calibrated(self, epsilon: float) -> "SinglePlan":
        """This plan, with the least noise for which all its steps are (ε, δ)-DP."""
        unit = self.model_copy(update={"noise": Noise(multiplier=1.0)})
        (event,) = unit.events(self.steps)
        multiplier, true = _calibrate(event, epsilon, self.delta, self.neighbours)
        noise = Noise(clip=self.noise.clip, multiplier=multiplier)
        return self.model_copy(update={"noise": noise, "epsilon": true})

    @property
    def _schedule(self) -> Schedule:
        batches = math.ceil(self.rows / self.batch_size)
        return Schedule(rows=self.rows, batches=batches, steps=self.steps, seed=self.seed)


@lru_cache(maxsize=64)
def _calibrate(
    event: Event, epsilon: float, delta: float, neighbours: Neighbours
) -> tuple[float, float]:
    """The multiplier for `event`, and the ε that it gives."""

    def events(multiplier: float) -> list[Event]:
        return [event.model_copy(update={"noise_multiplier": multiplier})]

    guess = max(event.rate * math.sqrt(event.count) / accounting.gaussian_mu(epsilon, delta), 0.7)
    multiplier = least_noise(events, guess, epsilon, delta, neighbours)
    return multiplier, accounting.epsilon(events(multiplier), delta, neighbours=neighbours)
