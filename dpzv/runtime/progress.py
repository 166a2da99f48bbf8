"""How far a run has come."""

from typing import NamedTuple


class Progress(NamedTuple):
    phase: str
    done: int  # replies, over all clients
    total: int
    epsilon: float | None  # charged so far; None where no guarantee holds
    unit: str = "steps"


def ignore(progress: Progress) -> None:
    """For callers that show no progress."""
