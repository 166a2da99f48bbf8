"""What the parties settle before training. All of it is public among them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from dpzv.config import Config
from dpzv.config.methods import OPEN_METHODS
from dpzv.config.schema import check_client_names
from dpzv.data.split import Counts
from dpzv.models.task import Task
from dpzv.privacy.plan import Finite, Noise, Plan, Probability, Stream
from dpzv.privacy.schedule import Schedule
from dpzv.record import Record
from dpzv.transport.messages import ProtocolError
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Link, Method

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Size = Annotated[int, Field(ge=0, lt=2**40)]

# Streams of releases that are not a client's. No client's name starts with "@".
HEAD = "@head"
LABELS = "@labels"

# How far a server may go where the config leaves the choice to it. Every default is far below.
_MOST_DIRECTIONS = 1024
_MOST_EPOCHS = 1000
_LARGEST_FACTOR = 1000.0


class EncoderInfo(Record):
    """The shape of a client's side."""

    width: Annotated[_Size, Field(gt=0)]
    columns: _Size  # in its file
    features: _Size  # after encoding
    per_unit: bool
    trainable: bool
    fitted: bool  # whether anything was fitted on its rows
    upload_noise: bool = False


class OpenPlan(Record):
    """The schedule of replies and the head's steps, from which `privacy` follows."""

    schedule: Schedule
    clients: tuple[str, ...]
    replies: Noise
    head: Noise
    head_steps: NonNegativeInt
    head_sample_rate: Annotated[Probability, Field(alias="head_rate")]
    label_epsilon: Finite | None = None
    delta: float
    epsilon: Finite | None = None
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


class TrainingSpec(Record):
    """What the server tells every client."""

    run: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
    method: Annotated[str, Field(max_length=32)]
    plan: OpenPlan
    counts: Counts
    directions: PositiveInt
    rate: _Positive
    start_gain: _Positive
    evaluations: tuple[NonNegativeInt, ...]  # the steps before which held-out rows are uploaded
    evaluated_rows: NonNegativeInt

    def method_for(self, client: str, offer: EncoderInfo) -> Method:
        link = Link(client, offer.width, self.directions, offer.per_unit, self.plan.schedule.seed)
        return method_class(self.method)(link)

    def require_fit(self, client: str, config: Config, counts: Counts) -> None:
        """A client's check, before it allocates anything by these numbers."""
        plan, schedule, train = self.plan, self.plan.schedule, config.train
        try:
            check_client_names(plan.clients)
            named = client in plan.clients
        except ValueError:
            named = False
        # An epoch has at most one step for each row.
        most_steps = train.steps or (train.epochs or _MOST_EPOCHS) * counts.train + 1
        points = self.evaluations
        fits = {
            "method": self.method in OPEN_METHODS and config.method in (None, self.method),
            "counts": self.counts == counts,
            "plan.clients": named,
            "plan.delta": plan.delta == config.privacy.delta,
            "plan.head_steps": plan.head_steps < 2**31,
            "plan.schedule.rows": schedule.rows == counts.train,
            "plan.schedule.batches": schedule.batches <= counts.train
            and schedule.batches * (train.batch_size or counts.train) >= counts.train,
            "plan.schedule.steps": schedule.steps <= most_steps,
            "plan.schedule.seed": schedule.seed == config.seed,
            "directions": self.directions
            == (train.directions or min(self.directions, _MOST_DIRECTIONS)),
            "rate": self.rate == (train.rate or min(self.rate, _LARGEST_FACTOR)),
            "start_gain": self.start_gain <= _LARGEST_FACTOR,
            "evaluations": len(set(points)) == len(points) <= 1000
            and all(step < schedule.steps for step in points),
            "evaluated_rows": self.evaluated_rows <= counts.validation + counts.test,
        }
        if wrong := [name for name, fit in fits.items() if not fit]:
            raise ProtocolError(
                f"the server's terms do not fit the matched rows or the config of client "
                f"{client!r}: {', '.join(wrong)}. Check that both run the same release of dpzv."
            )


class ServerSpec(Record):
    """The terms, and the rest of what the server fixes once."""

    terms: TrainingSpec
    task: Task
    offers: dict[str, EncoderInfo]
    own_features: NonNegativeInt
    head_hidden: NonNegativeInt
    head_rate: _Positive
    protects: Literal["labels", "labels and features", "nothing"]
    not_private_because: str | None = None
    method_reason: str | None = None

    @property
    def head_inputs(self) -> int:
        return self.own_features + sum(offer.width for offer in self.offers.values())
