"""What renews a deadline: an answer to a new message, or one more full frame of a long one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from dpzv.transport.codec import FRAME_DATA
from dpzv.transport.messages import Message

Direction = Literal["up", "down"]

_CATCH_UPS = 3


class Progress:
    """The furthest that a conversation has come. Each method says whether it has come further."""

    def __init__(self) -> None:
        self._steps: dict[str, int] = {}  # the highest answered, by kind of message
        self._frames: dict[Direction, int] = {}  # the most in one message since the last new answer

    def answered(self, request: Message) -> bool:
        if further := request.step > self._steps.get(request.kind, -1):
            self._steps[request.kind] = request.step
            self._frames.clear()
        return further

    def carried(self, direction: Direction, size: int) -> bool:
        """`size` bytes of the current message have passed."""
        if further := size // FRAME_DATA > self._frames.get(direction, 0):
            self._frames[direction] = size // FRAME_DATA
        return further


class Deadline:
    """For how long the server has waited for one client to make progress.

    A client that comes back on a new link must repeat itself to catch up. That counts as progress
    a few times, and then only once it has come further than ever, so a loop of reconnections ends.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.expired = False  # the server has given up on the client
        self.heard = False  # something has come since its last progress
        self.renewals = 0
        self._clock = clock
        self._since = clock()
        self._paused: float | None = None
        self._ever, self._lately = Progress(), Progress()
        self._catch_ups = _CATCH_UPS

    @property
    def elapsed(self) -> float:
        return self._now() - self._since

    def connected(self) -> None:
        if self._catch_ups:
            self._catch_ups -= 1
            self._lately, self.expired = Progress(), False

    def answered(self, request: Message) -> None:
        self._note(self._ever.answered(request), self._lately.answered(request))

    def watching(self, direction: Direction, frames: Iterable[bytes]) -> Iterator[bytes]:
        """Pass on the frames of one message."""
        size = 0
        for frame in frames:
            size += len(frame)
            self.heard |= direction == "up"
            self._note(self._ever.carried(direction, size), self._lately.carried(direction, size))
            yield frame

    def charge(self, seconds: float) -> None:
        """Count work that was done for this client during a pause."""
        self._since -= seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While the client waits for the server, or for another client."""
        self._paused = start = self._clock()
        try:
            yield
        finally:
            self._since += self._clock() - start
            self._paused = None

    def _note(self, further_than_ever: bool, further_than_lately: bool) -> None:
        if further_than_ever:
            self._catch_ups = _CATCH_UPS
        if further_than_lately:
            self._since, self.heard = self._now(), False
            self.renewals += 1

    def _now(self) -> float:
        paused = self._paused
        return self._clock() if paused is None else paused
