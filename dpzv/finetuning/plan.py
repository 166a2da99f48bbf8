"""The frozen plan of one party that trains on its own records."""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from dpzv.privacy import accounting
from dpzv.privacy.calibration import calibrate
from dpzv.privacy.plan import Event, Neighbours, Noise, Plan, Stream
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
    def sample_rate(self) -> float:
        return min(self.batch_size / self.rows, 1.0)

    @property
    def divisor(self) -> float:
        """The expected size of a batch. The true size is secret."""
        if self.sampling == "poisson":
            return self.sample_rate * self.rows
        return self.rows / self._schedule.batches

    def batch(self, step: int, random: SecretRandom) -> NDArray[np.int64]:
        if self.sampling == "shuffle":
            return self._schedule.batch(step)
        return random.poisson_sample(self.rows, self.sample_rate)

    @property
    def privacy(self) -> Plan:
        """Shuffling earns no credit: a row is in one plain Gaussian release an epoch."""
        poisson = self.sampling == "poisson"
        stream = Stream(
            event="steps",
            limit=self.steps,
            noise=self.noise,
            sample_rate=self.sample_rate if poisson else 1.0,
            batches=1 if poisson else self._schedule.batches,
        )
        return Plan(
            streams={STEPS: stream},
            delta=self.delta,
            neighbours=self.neighbours,
            epsilon=self.epsilon,
        )

    def events(self, charged: int) -> list[Event]:
        """What the worst-off row bears in the first `charged` steps."""
        return self.privacy.events({STEPS: charged})

    def spent(self, charged: int, coarseness: float = 1.0) -> float | None:
        return accounting.spent(self.privacy, {STEPS: charged}, coarseness)

    def calibrated(self, epsilon: float) -> "SinglePlan":
        """This plan, with the least noise for which all its steps are (ε, δ)-DP."""
        stream, mu = self.privacy.streams[STEPS], accounting.gaussian_mu(epsilon, self.delta)
        start = max(stream.sample_rate * math.sqrt(stream.uses(self.steps)) / mu, 0.7)
        plan = calibrate(self.privacy, epsilon, {stream.event: 1.0}, start)
        return self.model_copy(update={"noise": plan.streams[STEPS].noise, "epsilon": plan.epsilon})

    @property
    def _schedule(self) -> Schedule:
        batches = math.ceil(self.rows / self.batch_size)
        return Schedule(rows=self.rows, batches=batches, steps=self.steps, seed=self.seed)
