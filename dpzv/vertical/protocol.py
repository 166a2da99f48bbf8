"""What a training protocol gives: its plan, a client's conversation and a server's handler.

The handshake, ID matching, transports, ledger and run directory serve any protocol. Each is a
folder here, whose `client.py` has a `CLIENT_SIDE` and whose `server.py` has a `SERVER_SIDE`.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from dpzv.config import Config
from dpzv.data.dataset import Matrix, PartyDataset, Preprocessing
from dpzv.data.split import Counts
from dpzv.models.custom import ModuleSource
from dpzv.models.task import Task
from dpzv.privacy.releases import Releases
from dpzv.record import Record
from dpzv.runs.directory import CheckpointStore, PartyFiles
from dpzv.runs.progress import Progress
from dpzv.runs.results import OwnImportance
from dpzv.transport.messages import Conversation, Message
from dpzv.vertical.handshake import Welcome
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.spec import AlignedRows, ClientManifest, ServerSpec, TrainingSpec

ENCODER_FILE = "encoder.safetensors"  # a finished client's weights
HEAD_FILE = "head.safetensors"  # the private head
REFIT_FILE = "refit.safetensors"


def client_side(protocol: str) -> "type[ClientSide]":
    """A client never imports the server's side, which needs the accountant."""
    side: type[ClientSide] = importlib.import_module(f"{__package__}.{protocol}.client").CLIENT_SIDE
    return side


def server_side(protocol: str) -> "type[ServerSide]":
    side: type[ServerSide] = importlib.import_module(f"{__package__}.{protocol}.server").SERVER_SIDE
    return side


class Predictor(ABC):
    """A finished client, which turns new rows into what it sends about them."""

    @abstractmethod
    def compute(self, matrix: Matrix) -> Tensor:
        """[rows, features] to [rows, n]. It spends nothing."""

    def release(self, computed: Tensor) -> Tensor:
        """What the server may see of that."""
        return computed


class ClientSide(ABC):
    """A client's part, from its offer to its last upload. Methods stand in the order of use.

    `local` says that this is a simulation, in which one user runs every party. Every `matrix` is
    [rows, features]: the common rows in split order, as `PartyDataset.encode` gives them.
    """

    manifest_type: ClassVar[type[ClientManifest]]

    def __init__(
        self,
        config: Config,
        dataset: PartyDataset,
        supplied: InMemoryInputs,
        local: bool,
        report: Callable[[Progress], None],
    ) -> None:
        self.name, self._config, self._dataset = dataset.party, config, dataset
        self._supplied, self._local, self._report = supplied, local, report

    @abstractmethod
    def make_offer(self, matrix: Matrix, preprocessing: Preprocessing, counts: Counts) -> Record:
        """What the server needs for its plan. All that this client can check comes first."""

    @property
    def extensions(self) -> tuple[str, ...]:
        """They go beside the offer, and name what the terms may hold beyond protocol 1."""
        return ()

    @abstractmethod
    def accept(self, answer: Message, counts: Counts) -> TrainingSpec:
        """The server's terms, unless they go beyond this client's config."""

    @abstractmethod
    def new_record(self, manifest: ClientManifest, matrix: Matrix) -> dict[str, Any]:
        """What a new run stores once. It holds this protocol's manifest as "enrolment"."""

    @abstractmethod
    def open(
        self, record: Mapping[str, Any], matrix: Matrix, store: CheckpointStore, new: bool
    ) -> None:
        """Create a new run's files, or go back to a stored run's checkpoint."""

    @abstractmethod
    def limit(self, kind: str) -> int:
        """The most tensor entries that such an answer may hold."""

    @abstractmethod
    def converse(self, welcome: Welcome) -> Conversation:
        """Train from where the run stands, and write `ENCODER_FILE` before the last upload."""

    @abstractmethod
    def importance(self, preprocessing: Preprocessing) -> OwnImportance | None:
        """Of its table's columns, once it has trained. It stays in this client's folder."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Called however the run ends, and even if `open` was not."""

    @abstractmethod
    def predictor(
        self, record: Mapping[str, Any], files: PartyFiles, stack: ExitStack
    ) -> Predictor:
        """Of a finished run. What it holds open is closed with `stack`."""


@dataclass
class ClientState:
    """Where one client stands, as far as every protocol needs to know."""

    usage: dict[str, Any] | None = None  # what it reported with its last upload
    lost: bool = False  # the run goes on without it

    @property
    def finished(self) -> bool:
        return self.usage is not None


class ServerSide(ABC):
    """The server's part. The class makes the plan, and an instance trains under it."""

    spec_type: ClassVar[type[ServerSpec]]

    head: nn.Module  # the private one
    clients: Mapping[str, ClientState]
    # The server reads and resets these two after each message, before the answer leaves.
    metrics: list[dict[str, Any]]  # rows for metrics.jsonl
    unsaved: bool = False  # a checkpoint is needed, as a client will not send this again

    @staticmethod
    def require_support(config: Config) -> None:
        """Refuse a config that this machine cannot train, before any client is awaited."""
        return

    @staticmethod
    @abstractmethod
    def read_offer(config: Config, client: str, message: Message) -> Record:
        """Raises a `Refusal` for a client that cannot take part as it is."""

    @staticmethod
    @abstractmethod
    def derive_plan(
        config: Config,
        counts: Counts,
        task: Task,
        offers: Mapping[str, Any],
        own_features: int = 0,
        own_fitted: bool = False,
        local: bool = False,
    ) -> ServerSpec:
        """From public sizes alone. `local` says that all parties share this machine."""

    @staticmethod
    @abstractmethod
    def device(config: Config) -> torch.device:
        """Where the heads run."""

    @staticmethod
    @abstractmethod
    def new_head(spec: Any, source: ModuleSource | None, device: torch.device) -> nn.Module:
        """The private head at its start. A user's own is refused here if it cannot be trained."""

    @staticmethod
    @abstractmethod
    def load_head(spec: Any, source: ModuleSource | None, files: PartyFiles) -> nn.Module:
        """The private head of a finished run."""

    @abstractmethod
    def __init__(
        self, config: Config, spec: Any, rows: AlignedRows, head: nn.Module, releases: Releases
    ) -> None:
        """`spec` is what `derive_plan` gave, and `head` what `new_head` did."""

    @abstractmethod
    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and fields of a checkpoint."""

    @abstractmethod
    def restore(self, tensors: Mapping[str, Tensor], fields: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def welcome(self, client: str) -> Welcome:
        """Where a client that joins again must go on."""

    @abstractmethod
    def limit(self, client: str, kind: str) -> int:
        """The most tensor entries that the plan allows in such a message."""

    @abstractmethod
    def handle(self, client: str, message: Message) -> Message | None:
        """None means "not yet": it is asked again once another message has been handled."""

    def can_spare(self, client: str) -> bool:
        """Whether the run could end well with what this client has sent so far."""
        return False

    @abstractmethod
    def progress(self) -> Progress:
        """Its `epsilon` is for the server to fill in."""

    @abstractmethod
    def finish(self) -> None:
        """Complete the private head, once no client is awaited."""

    @property
    @abstractmethod
    def inputs(self) -> Tensor:
        """[rows, inputs] for both heads, in split order. The server's own features come first."""

    @abstractmethod
    def steps(self, party: str) -> tuple[int, int]:
        """How many releases were made for a client or the head, and how many a crash lost."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """This protocol's own fields of a `VerticalResult`."""
