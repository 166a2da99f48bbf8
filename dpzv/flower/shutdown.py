"""Telling the clients to end after a failure.

A client that cannot reach its server keeps trying for `network.timeout`, and until then its
SuperNode takes no other message, not even that of the run which resumes this one.
"""

import logging
import time
from collections.abc import Callable, Sequence

from dpzv.errors import InputError
from dpzv.transport.codec import Traffic
from dpzv.transport.messages import Message, Refusal
from dpzv.vertical.deployment import Endpoint
from dpzv.vertical.serve import listening

log = logging.getLogger("dpzv.server")

_POLL_SECONDS = 0.1


class _Refusing:
    """A service that refuses every message."""

    def __init__(self) -> None:
        self.told: set[str] = set()

    def limit(self, client: str, kind: str) -> int:
        return 0

    def handle(self, client: str, message: Message) -> Message | None:
        self.told.add(client)
        raise Refusal("the Flower run has ended early, and the server's log says why")


def shut_down_clients(
    endpoint: Endpoint, clients: Sequence[str], running: Callable[[], set[str]], seconds: float
) -> None:
    """Answer at the server's address until no client is still `running` and has not been told."""
    if not running():
        return
    log.info("telling %s that the run has ended", ", ".join(sorted(running())))
    closed, deadline = _Refusing(), time.monotonic() + seconds
    try:
        with listening(closed, clients, Traffic(), endpoint.address, endpoint.identity):
            while running() - closed.told and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    except InputError as error:
        log.warning("the clients will end by their own deadline: %s", error)
