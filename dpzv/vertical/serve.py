"""The server's main thread while clients talk to it over gRPC: deadlines and stopping."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from dpzv.errors import InputError, RunError
from dpzv.transport.channel import Address
from dpzv.transport.codec import Traffic
from dpzv.transport.grpc_server import GrpcServer
from dpzv.transport.messages import Service
from dpzv.transport.tls import Identity
from dpzv.vertical.handshake import Handshake
from dpzv.vertical.matching import OverlapError

log = logging.getLogger("dpzv.server")

_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 20.0


class ClientGone(RunError):
    """Its text names a client and a deadline only, so the other clients may be told."""


@contextmanager
def listening(
    service: Service,
    clients: Sequence[str],
    traffic: Traffic,
    address: Address,
    identity: Identity | None,
    on_close: Callable[[str], None] | None = None,
) -> Iterator[GrpcServer]:
    """On a failure, clients hear public facts or a fixed text, never the error's own."""
    grpc_server, reason = GrpcServer(service, clients, traffic, address, identity, on_close), None
    try:
        mode = f"with mutual TLS, as {identity.names}" if identity else "WITHOUT encryption"
        log.info("listening on %s %s, for %s", grpc_server.address, mode, ", ".join(clients))
        yield grpc_server
    except OverlapError as error:
        reason = error.public
        raise
    except ClientGone as error:
        reason = str(error)
        raise
    except InputError:
        reason = "it cannot go on as it is set up, and its own log says why"
        raise
    finally:
        grpc_server.stop(reason)


def wait_for_clients(
    grpc_server: GrpcServer,
    handshake: Handshake,
    timeout: float,
    tick: Callable[[], None] = lambda: None,
    go_on_without: Callable[[str], bool] = lambda client: False,
) -> None:
    """Return once no client is awaited. One without progress for `timeout` seconds is gone."""
    while True:
        with grpc_server.lock:
            if grpc_server.failure is not None:
                raise grpc_server.failure
            if not (awaited := handshake.awaited()):
                return
            for client in awaited:
                if grpc_server.stalled_for(client) <= timeout:
                    continue
                deadline = grpc_server.deadlines[client]
                fault = "made no progress" if deadline.heard else "not been heard from"
                why = f"client {client!r} has {fault} for {timeout:g} s (network.timeout)"
                if not go_on_without(client):
                    again = "with --resume" if handshake.purpose == "train" else "again"
                    raise ClientGone(f"{why}. Once it is back, start every party {again}.")
                deadline.expired = True
                log.warning("%s. The others go on with its last embeddings.", why)
                grpc_server.changed.notify_all()
            tick()
        time.sleep(_POLL_SECONDS)


def drain(staying: Callable[[], Sequence[str]], timeout: float) -> None:
    """Give a client whose last answer was lost a chance to ask again."""
    deadline = time.monotonic() + min(timeout, _DRAIN_SECONDS)
    while staying() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
