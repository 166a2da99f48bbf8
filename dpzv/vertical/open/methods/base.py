"""What a method adds to the one client loop and the one server.

`Method` behaves as DPZV does, and a subclass overrides what it does differently.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from dpzv.models.task import Task
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.plan import OpenPlan, with_noise
from dpzv.zeroth.estimators import DenseEstimator

_BATCHES = 8
_LARGEST_BATCH = 8192

Shape = Literal["shared", "unit", "dense"]  # of directions; `zeroth.estimators` has one class each


def batch_count(rows: int, batch_size: int | None) -> int:
    """How many batches an epoch has, under every method."""
    return math.ceil(rows / (batch_size or min(math.ceil(rows / _BATCHES), _LARGEST_BATCH)))


@dataclass(frozen=True)
class Defaults:
    """A method's settings where the config gives none, from simulations/tune.py."""

    epochs: float  # 0: the clients never train, whatever the config says
    directions: int = 1
    shifts: int = 0  # with shared directions, how many for each unit. 0: they are not shared
    rate: float = 1.0  # a multiple of the rule in `hyperparameters`
    clip: float = 1.0  # times √directions
    start_gain: float = 0.2  # a small random start lets training outweigh it
    head_share: float = 0.5
    head_rate: float = 1.0
    head_steps: int = 400


@dataclass(frozen=True)
class Tuning:
    """Defaults by the strength of the signal, training rows × μ."""

    weak: Defaults  # tuned at ε = 1 on MNIST, a signal of 14,000
    strong: Defaults  # at ε = 8, a signal of 90,000
    exact: Defaults | None = None  # without privacy, where the strong ones do not suit

    def at(self, signal: float) -> Defaults:
        if signal == math.inf:
            return self.exact or self.strong
        return self.weak if signal < 35_000 else self.strong


@dataclass(frozen=True)
class Link:
    """What one client and the server both know about their exchange."""

    client: str
    width: int
    directions: int
    shape: Shape
    seed: int


@dataclass(frozen=True)
class Pacing:
    """Asynchronous: a client waits only when it is `max_staleness` steps ahead of the slowest."""

    max_staleness: float

    def may_answer(self, step: int, uploads: Iterable[int]) -> bool:
        """`uploads` counts each client's steps that have reached the server."""
        return True

    def clock(self, answered: Collection[int]) -> float:
        """How far the run has come, from each client's count of replies."""
        return sum(answered) / len(answered)


class Upload(NamedTuple):
    """What a client sends about a batch."""

    embeddings: Tensor  # [rows, width]
    differences: Tensor | None = None


class Learner(Protocol):
    """A method's client side. `inputs` are the batch's [rows, features]."""

    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The embeddings [rows, width], and the differences if the method sends any."""

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        """For each trainable tensor, from the server's flat reply."""


class Method(ABC):
    """The class makes the choices of a whole run, and an instance serves one client."""

    tuning: ClassVar[Tuning]

    def __init__(self, link: Link) -> None:
        self.link = link

    # The plan

    @classmethod
    def trains_encoders(cls) -> bool:
        return bool(cls.tuning.weak.epochs)

    @classmethod
    def require_task(cls, task: Task) -> None:
        """Refuse a task that this method cannot learn."""
        return

    @classmethod
    def default_clip(cls, usual: float) -> float | None:
        """For a private run whose config states no clip norm."""
        return usual

    @classmethod
    def calibrate(cls, draft: OpenPlan, epsilon: float, head_share: float, paper: bool) -> OpenPlan:
        """`draft`, with whatever makes it ε-DP."""
        return with_noise(draft, epsilon, head_share, paper)

    @classmethod
    def keeps_rows_apart(cls, fitted: bool) -> bool:
        """Whether a row's features reach no other row's upload, so that an ε can cover them."""
        return not fitted

    # The client

    @abstractmethod
    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner: ...

    def optimiser(self, encoder: nn.Module, stated: str | None) -> str:
        return "sgd"

    def differences_shape(self, rows: int) -> tuple[int, ...] | None:
        return None

    def upload_entries(self, rows: int) -> int:
        return rows * self.link.width + math.prod(self.differences_shape(rows) or (0,))

    def reply_size(self, rows: int) -> int:
        return self.link.directions

    @property
    def replies_by_row(self) -> bool:
        return self.reply_size(2) > self.reply_size(1)

    def client_entries(self, rows: int, weights: int) -> int:
        """About how many float32 entries a client's step holds at once, at least."""
        return 4 * rows * self.link.width

    # The server

    @classmethod
    def pacing(cls, max_staleness: float) -> Pacing:
        return Pacing(max_staleness)

    @classmethod
    def head_estimator(cls, head: nn.Module, seed: int) -> DenseEstimator | None:
        """What stands in for the head's per-row gradients. None: they are exact."""
        return None

    @classmethod
    def head_step_bytes(cls, inputs: int, hidden: int, weights: int) -> tuple[int, int]:
        """About what a step of the head holds: for each sampled row, and for its noise."""
        return 32 * inputs + 40 * hidden, 24 * weights  # clipping and sums are in float64

    def server_entries(self, rows: int) -> int:
        """As `client_entries`, for `answer`, whose clipping and noise are in float64."""
        return 8 * rows * self.link.width

    @abstractmethod
    def answer(
        self, step: int, gradients: Tensor, upload: Upload, mechanism: GaussianMechanism
    ) -> Tensor:
        """The reply, from each row's loss gradient [rows, width] at this client's embedding.

        It must call `mechanism` exactly once, on values whose row i depends on row i alone, and
        let `gradients` reach the result in no other way.
        """
