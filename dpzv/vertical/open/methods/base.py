"""What a method adds to the one client loop and the one server."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor, nn

from dpzv.privacy.mechanisms import GaussianMechanism

_BATCHES = 8
_LARGEST_BATCH = 8192


def batch_count(rows: int, batch_size: int | None) -> int:
    """How many batches an epoch has, under every method."""
    return math.ceil(rows / (batch_size or min(math.ceil(rows / _BATCHES), _LARGEST_BATCH)))


@dataclass(frozen=True)
class Defaults:
    """A method's settings where the config gives none, from simulations/tune.py."""

    epochs: float  # 0: the clients never train, whatever the config says
    directions: int = 1
    rate: float = 1.0  # a multiple of the rule in `vertical.open.plan`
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
    per_unit: bool
    seed: int


class Learner(Protocol):
    """A method's client side. `inputs` are the batch's [rows, features]."""

    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """The embeddings [rows, width], and the differences if the method sends any."""

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        """For each trainable tensor, from the server's flat reply."""


class Method(ABC):
    tuning: ClassVar[Tuning]
    synchronous: ClassVar[bool] = False  # a step waits for every client's upload
    backpropagates: ClassVar[bool] = False  # then ε cannot cover the clients' features
    replies_by_row: ClassVar[bool] = False  # rather than with K scalars
    zeroth_order_head: ClassVar[bool] = False
    randomises_labels: ClassVar[bool] = False  # and adds no other noise

    def __init__(self, link: Link) -> None:
        self.link = link

    @abstractmethod
    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner: ...

    def differences_shape(self, rows: int) -> tuple[int, ...] | None:
        return None

    def reply_size(self, rows: int) -> int:
        return self.link.directions

    def client_entries(self, rows: int, weights: int) -> int:
        """About how many float32 entries a client's step holds at once, at least."""
        return 4 * rows * self.link.width

    @abstractmethod
    def server_entries(self, rows: int) -> int:
        """The same for `answer`, whose clipping and noise are in float64."""

    @abstractmethod
    def answer(
        self, step: int, gradients: Tensor, differences: Tensor | None, mechanism: GaussianMechanism
    ) -> Tensor:
        """The reply, from each row's loss gradient [rows, width] at this client's embedding.

        It must call `mechanism` exactly once, on values whose row i depends on row i alone, and
        let `gradients` reach the result in no other way.
        """
