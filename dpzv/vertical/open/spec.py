"""What the parties of the open protocol settle before training, and what that guarantees."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)
from torch import Tensor

from dpzv.config import Config
from dpzv.config.methods import OPEN_METHODS, is_external, public_name
from dpzv.config.schema import check_client_names
from dpzv.data.dataset import Matrix
from dpzv.data.split import Counts
from dpzv.privacy.plan import Plan
from dpzv.record import Record
from dpzv.transport.messages import Message, ProtocolError
from dpzv.vertical.open.cache import Cache
from dpzv.vertical.open.codecs import CODECS, Codec
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.base import Link, Method, Shape
from dpzv.vertical.open.plan import OpenPlan
from dpzv.vertical.spec import ClientManifest, ServerSpec, TrainingSpec

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Size = Annotated[int, Field(ge=0, lt=2**40)]

# How far a server may go where the config leaves the choice to it. No default goes further.
MOST_DIRECTIONS = 1024
_MOST_EPOCHS = 1000
_LARGEST_FACTOR = 1000.0

SHARED_DIRECTIONS = "shared-directions"  # the extension under which the terms may name them


class EncoderInfo(Record):
    """A client's offer: the shape of its side."""

    width: Annotated[_Size, Field(gt=0)]
    columns: _Size  # in its file
    features: _Size  # after encoding
    per_unit: bool  # a linear encoder, whose directions may each perturb one unit
    trainable: bool
    fitted: bool  # whether anything was fitted on its rows
    upload_noise: bool = False
    # Those of the offer's message. They serve to make the plan, and are not stored.
    extensions: Annotated[tuple[str, ...], Field(exclude=True)] = ()

    def shape(self, shared: bool) -> Shape:
        """Under upload noise the server could not read a unit's slope from the centre."""
        if not self.per_unit:
            return "dense"
        return "shared" if shared and not self.upload_noise else "unit"


class OpenTrainingSpec(TrainingSpec):
    plan: OpenPlan
    directions: PositiveInt
    learning_rate: Annotated[_Positive, Field(alias="rate")]
    start_gain: _Positive
    evaluations: tuple[NonNegativeInt, ...]  # the steps before which held-out rows are uploaded
    evaluated_rows: NonNegativeInt
    shared_directions: bool = False
    codec: Literal["int4", "int2"] | None = None  # for shared directions, if a config names none
    # Under a user's method, each client's for a row. A report can so count them without its code.
    differences: dict[str, _Size] = Field(default_factory=dict)

    @model_serializer(mode="wrap")
    def _without_unused_extensions(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A client that has not asked for them refuses these keys, whatever they hold."""
        later = "shared_directions", "codec", "differences"
        return {key: value for key, value in dump(self).items() if value or key not in later}

    @property
    def privacy(self) -> Plan:
        return self.plan.privacy

    def method_for(self, client: str, offer: EncoderInfo) -> Method:
        shape, seed = offer.shape(self.shared_directions), self.plan.schedule.seed
        return method_class(self.method)(Link(client, offer.width, self.directions, shape, seed))

    def codec_for(self, offer: EncoderInfo, stated: str | None) -> Codec:
        shared = offer.shape(self.shared_directions) == "shared"
        return CODECS[stated or (self.codec if shared else None) or "fp16"]

    def measurements(self, client: str, offer: EncoderInfo) -> int:
        """How many nearly linear measurements of one training row reach the server."""
        stored = self.differences.get(client)
        differences = self.count_differences(client, offer) if stored is None else stored
        schedule = self.plan.schedule
        return offer.width + schedule.uses(schedule.steps) * (offer.width + differences)

    def count_differences(self, client: str, offer: EncoderInfo) -> int:
        return self.method_for(client, offer).upload_entries(1) - offer.width

    def reveals_columns(self, client: str, offer: EncoderInfo) -> bool:
        """Given a measurement per column, a server that knows a few rows can solve for the rest."""
        return not offer.upload_noise and self.measurements(client, offer) >= offer.columns

    def learns(self, offers: Mapping[str, EncoderInfo]) -> tuple[str, str]:
        server = "Every row's embedding in the clear, which can reveal the client's columns."
        if all(offer.upload_noise for offer in offers.values()):
            server = "Every row's embedding, under the client's own noise and ε."
        if self.plan.epsilon is None:
            return server, "The common IDs, and replies that may reveal labels."
        if not self.plan.schedule.steps:
            return server, "The common IDs, and no reply."
        return (
            server,
            "The common IDs, and replies that tell no more of a label than ε allows.",
        )

    def findings(self) -> dict[str, Any]:
        return {"plan": self.plan.model_dump() | {"directions": self.directions}}

    def disclosure(self, client: str, offer: EncoderInfo) -> dict[str, Any]:
        return {
            "width": offer.width,
            "columns_used": offer.columns,
            "measurements": self.measurements(client, offer),
            "uploads_reveal_columns": self.reveals_columns(client, offer),
            "disclosed_bits_per_row": None,
        }

    def pack(self, upload: Tensor) -> dict[str, Tensor]:
        return {"embeddings": upload}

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
        points, rate = self.evaluations, self.learning_rate
        fits = {
            "method": self.method == public_name(config.method)
            if config.method
            else self.method in OPEN_METHODS,
            "differences": is_external(self.method) == (client in self.differences),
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
            == (train.directions or min(self.directions, MOST_DIRECTIONS)),
            "shared_directions": train.direction_shape in (None, "shared")
            or not self.shared_directions,
            "rate": rate == (train.rate or min(rate, _LARGEST_FACTOR)),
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


class OpenManifest(ClientManifest):
    """With the server's replies, it determines the encoder."""

    terms: OpenTrainingSpec
    offer: EncoderInfo
    secret: str  # the seed of the directions
    scale: float  # the size of a weight, by which updates are scaled
    backbone_gain: float = 1.0  # see `LayeredLearner.balancing_gain`


class OpenServerSpec(ServerSpec):
    terms: OpenTrainingSpec
    offers: dict[str, EncoderInfo]
    head_hidden: NonNegativeInt
    head_learning_rate: Annotated[_Positive, Field(alias="head_rate")]

    @property
    def widths(self) -> dict[str, int]:
        return {name: offer.width for name, offer in self.offers.items()}

    @property
    def head_width(self) -> int:
        """How many inputs the head has."""
        return self.own_features + sum(self.widths.values())

    @property
    def epsilon_claimed(self) -> float | None:
        return self.terms.plan.epsilon_claimed

    def guarantee(self) -> list[str]:
        plan = self.terms.plan
        if plan.epsilon is None:
            lines = [f"This run is NOT private: {self.not_private_because}."]
        else:
            what = "label" + ", and its features outside that group" * (self.protects != "labels")
            lines = [
                "All that any group of clients receives, whatever they send, is "
                f"(ε = {plan.epsilon:.4g}, δ = {plan.delta:g})-differentially private for "
                f"replacing one row's {what}. So are the encoders and the private head."
            ]
            if self.protects == "labels":
                lines.append(
                    "ε does not cover features: preprocessing or the split depends on them, or "
                    "clients backpropagate through them."
                )
        if is_external(method := self.terms.method):
            lines.append(
                f"The method {method} is not part of dpzv, so any guarantee rests on its code: a "
                "row's term of a reply must depend on no other row's label."
            )
        if all(offer.upload_noise for offer in self.offers.values()):
            return [*lines, "The server sees uploads only under each client's own noise and ε."]
        clear = "the server sees uploads in the clear, and they can reveal a client's columns"
        return [*lines, f"Not covered: {clear}."]

    def upload_limit(self, client: str, rows: int) -> int:
        return rows * self.offers[client].width

    def unpack(self, client: str, message: Message, rows: int) -> Tensor:
        return message.floats("embeddings", (rows, self.offers[client].width))

    def head_inputs(self, own: Tensor, uploads: Mapping[str, Tensor]) -> Tensor:
        cache = Cache(own, self.widths)
        for client, embeddings in uploads.items():
            cache.store(client, 0, embeddings)
        return cache.values

    def stored_inputs(self, own: Matrix, checkpoint: Mapping[str, Tensor]) -> Tensor:
        return checkpoint["cache"]
