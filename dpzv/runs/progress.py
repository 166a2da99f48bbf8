"""How far a run has come."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Progress(NamedTuple):
    phase: str
    done: int  # replies, over all clients
    total: int
    epsilon: float | None  # charged so far; None where no guarantee holds
    unit: str = "steps"


def ignore(progress: Progress) -> None:
    """For callers that show no progress."""


_SECONDS = 5.0
_TIME_SHARE = 0.05


class CheckpointTimer:
    """Every few seconds, but seldom enough that large checkpoints take little of the time."""

    def __init__(self) -> None:
        self._next = time.monotonic() + _SECONDS

    @property
    def due(self) -> bool:
        return time.monotonic() > self._next

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._next = started + max(_SECONDS, (time.monotonic() - started) / _TIME_SHARE)
