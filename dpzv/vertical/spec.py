"""What the parties of a run fix once, under any protocol. Each protocol adds its own fields."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt
from torch import Tensor

from dpzv.config.methods import SEALED
from dpzv.data.dataset import Labels, Matrix, PartyDataset, Preprocessing
from dpzv.data.split import Counts
from dpzv.models.task import Task
from dpzv.privacy.plan import Plan
from dpzv.record import Record
from dpzv.transport.messages import Message

# Streams of releases that are not a client's. No client's name starts with "@".
HEAD = "@head"
LABELS = "@labels"

Protected = Literal["labels", "labels and features", "nothing"]

ANY_CLIENT = "any client"
HONEST_CLIENTS = "clients that follow the protocol"
NOT_COVERED = (
    "Not covered: metrics, the refit head and its predictions (keep them from the clients), "
    "which IDs are present, timing, and a run directory rolled back to an older copy."
)
_DATE_SPLIT = (
    "The rows were split by date, so clients learn which rows are the earlier ones, and ε does not "
    "cover that. The dates must not depend on the labels."
)


def protocol_of(method: str) -> Literal["open", "sealed"]:
    return "sealed" if method == SEALED else "open"


class TrainingSpec(Record):
    """The terms that the server tells every client. All of it is public among the parties."""

    run: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]
    method: Annotated[str, Field(max_length=200)]
    counts: Counts

    @property
    @abstractmethod
    def privacy(self) -> Plan: ...

    @property
    def holds_against(self) -> str:
        return ANY_CLIENT

    @abstractmethod
    def learns(self, offers: Mapping[str, Any]) -> tuple[str, str]:
        """In plain words, what the server learns from these clients, and what they learn."""

    @abstractmethod
    def findings(self) -> dict[str, Any]:
        """This protocol's own fields of a check's `Findings`."""

    @abstractmethod
    def disclosure(self, client: str, offer: Any) -> dict[str, Any]:
        """The fields of `PartyFindings` that say how much this client's uploads show."""

    @abstractmethod
    def pack(self, upload: Tensor) -> dict[str, Tensor]:
        """What a `Predictor` released, as a message's tensors."""


class ClientManifest(Record):
    """All that a client fixes once. `digest` tells it on resume whether its data changed."""

    terms: TrainingSpec
    offer: Record
    preprocessing: Preprocessing
    digest: str


class ServerSpec(Record):
    """The terms, and the rest of what the server fixes once."""

    terms: TrainingSpec
    task: Task
    offers: Mapping[str, Record]
    own_features: NonNegativeInt
    protects: Protected
    not_private_because: str | None = None
    method_reason: str | None = None
    split_by_date: bool = False

    @property
    @abstractmethod
    def epsilon_claimed(self) -> float | None:
        """An ε that was asked for, and does not hold."""

    @abstractmethod
    def guarantee(self) -> list[str]:
        """What holds and what does not, in the sentences that are particular to this protocol."""

    @abstractmethod
    def upload_limit(self, client: str, rows: int) -> int:
        """The tensor entries in which a finished client describes this many rows."""

    @abstractmethod
    def unpack(self, client: str, message: Message, rows: int) -> Tensor:
        """The reverse of `TrainingSpec.pack`."""

    @abstractmethod
    def head_inputs(self, own: Tensor, uploads: Mapping[str, Tensor]) -> Tensor:
        """[rows, inputs], from the server's own features and what each client sent."""

    @abstractmethod
    def stored_inputs(self, own: Matrix, checkpoint: Mapping[str, Tensor]) -> Tensor:
        """The same for the common rows, from the tensors of a finished server's checkpoint."""

    def statement(self, classes_stated: bool) -> list[str]:
        """The guarantee in plain words, as every report gives it."""
        lines = [*self.guarantee(), *[_DATE_SPLIT] * self.split_by_date, NOT_COVERED]
        if self.epsilon_claimed is not None:
            lines.insert(1, f"The claimed ε = {self.epsilon_claimed:.4g} does not hold.")
        if not classes_stated:
            lines.append("The class names were read from the label file, and treated as public.")
        return lines


class Alignment(Record):
    """What the matching found, and what the server made of its own table."""

    counts: Counts
    held: dict[str, int]  # how many rows each party has
    unlabelled: int
    preprocessing: Preprocessing
    notices: list[str]


@dataclass(frozen=True)
class AlignedRows:
    """The server's data on the common rows, in split order: training, validation, test."""

    keys: list[str]
    alignment: Alignment
    features: Matrix
    labels: np.ndarray
    digest: str

    @classmethod
    def of(
        cls, dataset: PartyDataset, labels: Labels, keys: list[str], alignment: Alignment
    ) -> "AlignedRows":
        rows, preprocessing = dataset.locate(keys), alignment.preprocessing
        values = labels.values[rows]
        extra = [values.tobytes(), labels.present[rows].tobytes(), (rows < 0).tobytes()]
        if labels.weights is not None:
            extra.append(labels.weights[rows].tobytes())
        digest = dataset.digest(preprocessing, rows, *extra, repr(labels.classes).encode())
        return cls(keys, alignment, dataset.encode(preprocessing, rows), values, digest)
