"""What the parties settle before training. All of it is public among them."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from dpzv.data.split import Counts
from dpzv.methods import method_class
from dpzv.methods.base import Link, Method
from dpzv.models.task import Task
from dpzv.privacy.plan import Plan
from dpzv.record import Record

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Offer(Record):
    """The shape of a client's side."""

    width: PositiveInt
    columns: NonNegativeInt  # in its file
    features: NonNegativeInt  # after encoding
    per_unit: bool
    trainable: bool
    fitted: bool  # whether anything was fitted on its rows
    upload_noise: bool = False


class Terms(Record):
    """What the server tells every client."""

    run: str
    method: str
    plan: Plan
    counts: Counts
    directions: PositiveInt
    rate: _Positive
    start_gain: _Positive
    evaluations: tuple[NonNegativeInt, ...]  # the steps before which held-out rows are uploaded
    evaluated_rows: NonNegativeInt

    def method_for(self, client: str, offer: Offer) -> Method:
        link = Link(client, offer.width, self.directions, offer.per_unit, self.plan.schedule.seed)
        return method_class(self.method)(link)


class Usage(Record):
    """What a party reports about its process."""

    pid: int
    device: Annotated[str, Field(max_length=32)]
    peak_memory_bytes: NonNegativeInt
    peak_cuda_bytes: NonNegativeInt | None = None
    upload_epsilon: _Positive | None = None
    upload_delta: _Positive | None = None


class Setup(Record):
    """The terms, and the rest of what the server fixes once."""

    terms: Terms
    task: Task
    offers: dict[str, Offer]
    own_features: NonNegativeInt
    head_hidden: NonNegativeInt
    head_rate: _Positive
    protects: Literal["labels", "labels and features", "nothing"]
    not_private_because: str | None = None
    method_reason: str | None = None

    @property
    def head_inputs(self) -> int:
        return self.own_features + sum(offer.width for offer in self.offers.values())
