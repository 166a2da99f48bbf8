"""The frozen plan of one party that trains on its own records, and the hyperparameters with it.

Every setting that the config leaves open comes from public sizes: the rows, the mode and ε.
"""

import logging
import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from dpzv.errors import InputError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.privacy import accounting
from dpzv.privacy.calibration import calibrate
from dpzv.privacy.plan import Event, Neighbours, Noise, Plan, Stream
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.schedule import Schedule
from dpzv.record import Record

log = logging.getLogger("dpzv.finetune")

# Under Adam only the gradient's direction matters, so a clip below nearly every row's norm serves.
_GRADIENT_CLIP = 0.1
# The size of one zeroth-order step in each weight, for one direction.
_ZEROTH_STEP = {"full": 2e-5, "head": 1e-4, "top-k": 1e-4, "lora": 3e-4}
# Beyond this many steps, a step shrinks: noise must not carry the weights any further.
_ZEROTH_STEPS = 3000
_HEAD_LEARNING_RATE = 2.0
_ADAM = {"full": 5e-5, "head": 2e-4, "top-k": 2e-4, "lora": 5e-4}
_NOISY_ADAM = {"full": 1e-4, "head": 5e-4, "top-k": 5e-4, "lora": 2e-3}
_HEAD_ADAM = 0.3
_HEAD_DIRECTIONS = 256
# The last layer's share of a row's squared clip norm, beside the model's own weights.
_FIRST_ORDER_SHARE, _ZEROTH_ORDER_SHARE = 0.5, 0.9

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


class LastLayer(Record):
    """How the last layer is tuned beside the model's own weights."""

    share: Annotated[float, Field(gt=0, lt=1)]  # of a row's squared clip norm
    directions: int
    learning_rate: Annotated[float, Field(alias="rate")]


class Hyperparameters(Record):
    plan: SinglePlan
    directions: int
    # Then the plan clips to 1, in units of a norm that follows the rows.
    adaptive_clipping: Annotated[bool, Field(alias="adaptive")]
    # Otherwise it decays, and is in the units of `_default_learning_rate`.
    constant_learning_rate: Annotated[bool, Field(alias="constant")]
    learning_rate: Annotated[float, Field(alias="rate")]
    last_layer: LastLayer | None = None


def derive_hyperparameters(config: FinetuneConfig, rows: int) -> Hyperparameters:
    privacy, train, cached = config.privacy, config.train, config.caches_states
    beside = config.tunes_last_layer
    batch_size = min(train.batch_size or (4096 if cached else 128 if beside else 64), rows)
    if train.steps and train.epochs:
        log.warning(
            "train.steps = %s fixes the run's length, so train.epochs is unused", train.steps
        )
    if train.steps or train.epochs:
        steps = train.steps or max(round((train.epochs or 0) * rows / batch_size), 1)
    else:
        zeroth = 200 if beside else 1000
        steps = (
            100 if cached else max(3 * rows // batch_size, 100) if config.first_order else zeroth
        )
    adaptive = config.noisy and not config.first_order and privacy.clip is None
    clip = None if config.method in ("mezo", "sgd") else privacy.clip
    if config.noisy and clip is None:
        clip = 1.0 if adaptive else _GRADIENT_CLIP
    plan = SinglePlan(
        rows=rows,
        batch_size=batch_size,
        steps=steps,
        sampling=privacy.sampling or ("poisson" if config.noisy else "shuffle"),
        seed=config.seed,
        noise=Noise(clip=clip),
        delta=_delta(config, rows),
    )
    if config.noisy:
        plan = plan.calibrated(privacy.epsilon)
    if config.why_not_private:
        plan = plan.model_copy(update={"epsilon": None})
    usual = _HEAD_DIRECTIONS if cached else 1
    directions = 0 if config.first_order else train.directions or usual
    return Hyperparameters(
        plan=plan,
        directions=directions,
        adaptive_clipping=adaptive,
        constant_learning_rate=train.learning_rate is not None,
        learning_rate=train.learning_rate
        or train.rate * _default_learning_rate(config, steps, directions),
        last_layer=_last_layer(config, steps) if beside else None,
    )


def _last_layer(config: FinetuneConfig, steps: int) -> LastLayer:
    if config.first_order:
        rate = _HEAD_ADAM * math.sqrt(100 / max(steps, 100))
        return LastLayer(share=_FIRST_ORDER_SHARE, directions=0, learning_rate=rate)
    return LastLayer(
        share=_ZEROTH_ORDER_SHARE, directions=_HEAD_DIRECTIONS, learning_rate=_HEAD_LEARNING_RATE
    )


def _default_learning_rate(config: FinetuneConfig, steps: int, directions: int) -> float:
    """Adam's first rate, or how far the weights may wander in the whole zeroth-order run."""
    mode = config.chosen_tune
    if config.first_order:
        return (
            _HEAD_ADAM if config.caches_states else (_NOISY_ADAM if config.noisy else _ADAM)[mode]
        )
    if config.caches_states:
        return _HEAD_LEARNING_RATE
    return _ZEROTH_STEP[mode] * math.sqrt(min(steps * directions, _ZEROTH_STEPS) / 3)


def _delta(config: FinetuneConfig, rows: int) -> float:
    exponent, delta = config.privacy.delta_exponent, config.privacy.delta
    if exponent is not None:
        delta = rows**-exponent
        if not 1e-12 <= delta < 0.5:
            raise InputError(f"privacy.delta_exponent gives δ = {delta:.2g} for {rows:,} rows")
    if config.noisy and delta > 1 / rows:
        log.warning(
            "privacy.delta = %g is above 1/rows = %.2g. Such a δ allows whole rows to leak: "
            "choose a smaller one.",
            delta,
            1 / rows,
        )
    return delta
