"""The gRPC server: one thread for each client's stream, and one lock around the service."""

import errno
import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from dpzv.errors import InputError
from dpzv.parties.messages import BYE, Message, ProtocolError, Refusal, Service
from dpzv.transport import codec
from dpzv.transport.channel import KEEPALIVE, NAME_KEY, Address
from dpzv.transport.tls import Identity, certificate_names
from dpzv.transport.traffic import Traffic

import grpc  # isort: skip  (after `channel`, which quietens it)
from grpc_health.v1 import health, health_pb2, health_pb2_grpc  # isort: skip

log = logging.getLogger("dpzv.server")

_SPARE_THREADS = 8
_GRACE_SECONDS = 1.0
_TELLING_SECONDS = 5.0  # a client hears why the run ended only when it next asks something
_VERDICT_SECONDS = 30.0  # for the owner to see a failure, and choose what clients are told
_DEAF_SECONDS = 1.0


class _Stopped(Exception):
    pass


class Hub:
    """Hold `lock` to touch the service from outside, and notify it after a change.

    An error in the service lands in `failure`. Its text may depend on labels, so clients never
    see it: they are told what the owner passes to `stop`.
    """

    def __init__(
        self,
        service: Service,
        clients: Sequence[str],
        traffic: Traffic,
        address: Address,
        identity: Identity | None,
    ) -> None:
        self.lock = threading.Condition(threading.Lock())
        self.failure: BaseException | None = None
        self._service = service
        self._traffic = traffic
        self._secure = identity is not None
        self._deaf = 0.0
        self._heard = dict.fromkeys(clients, self._clock())
        self._waiting: set[str] = set()
        self._live: set[str] = set()
        self._names = threading.Condition()
        self._stopping = threading.Event()
        self._reason: str | None = None
        self._server = grpc.server(
            ThreadPoolExecutor(2 * len(clients) + _SPARE_THREADS),
            options=[*KEEPALIVE, ("grpc.so_reuseport", 0)],
        )
        handler = grpc.stream_stream_rpc_method_handler(self._exchange)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(codec.SERVICE, {codec.METHOD: handler})]
        )
        self._health = health.HealthServicer()
        for name in "", codec.SERVICE:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.address = Address(address.host, self._bind(address, identity))
        self._server.start()

    def silence(self, client: str) -> float:
        """For how many seconds the server has waited for this client's next message."""
        return 0.0 if client in self._waiting else self._clock() - self._heard[client]

    def stop(self, reason: str | None = None) -> None:
        """With a `reason` the clients end too. Without one they wait for the server's return."""
        self._reason = reason
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        with self.lock:  # so no message is being handled once this returns
            self.lock.notify_all()
        grace = _TELLING_SECONDS if reason else _GRACE_SECONDS
        self._server.stop(grace).wait(grace + 5.0)

    def _bind(self, address: Address, identity: Identity | None) -> int:
        try:
            # gRPC gives no reason when it cannot bind, and is content with half of "localhost".
            for family, kind, _, _, target in socket.getaddrinfo(*address, type=socket.SOCK_STREAM):
                try:
                    with socket.socket(family, kind) as trial:
                        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                        trial.bind(target)
                except OSError as error:
                    if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                        raise
            if identity is None:
                return int(self._server.add_insecure_port(str(address)))
            credentials = grpc.ssl_server_credentials(
                [(identity.key, identity.chain)], identity.authority, require_client_auth=True
            )
            return int(self._server.add_secure_port(str(address), credentials))
        except (OSError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot listen on {address}: {reason}. Choose another.") from error

    def _exchange(self, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        client, kind = self._admit(context), None
        frames = self._hearing(client, frames)
        try:
            for first in frames:
                message, size = self._traffic.read(first, frames, partial(self._limit, client))
                answer, kind = self._answer(client, message, size, context), message.kind
                yield from answer
        except (Refusal, ProtocolError) as error:
            # A link that breaks in the middle of a message can look like a short message.
            if context.is_active():
                code = "FAILED_PRECONDITION" if isinstance(error, Refusal) else "INVALID_ARGUMENT"
                _refuse(context, client, code, str(error))
        except _Stopped:
            code = "ABORTED" if self._reason else "UNAVAILABLE"
            context.abort(grpc.StatusCode[code], self._reason or "the server is stopping")
        except grpc.RpcError:
            pass
        except Exception as error:  # gRPC would send its text to the client
            log.warning("cannot read a message of client %r: %r", client, error)
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the server cannot read this message")
        finally:
            if kind not in (None, BYE) and not self._stopping.is_set():
                log.info("the link to client %r ended before its work did", client)
            with self._names:
                self._live.discard(client)
                self._names.notify_all()

    def _hearing(self, client: str, frames: Iterator[bytes]) -> Iterator[bytes]:
        """Each frame is a sign of life, so a long upload on a slow link is not silence."""
        for frame in frames:
            self._heard[client] = self._clock()
            yield frame

    def _admit(self, context: Any) -> str:
        client = str(dict(context.invocation_metadata()).get(NAME_KEY, ""))[:80]
        if self._secure:
            names = certificate_names(context.auth_context()["x509_pem_cert"][0])
            if client not in names:
                why = f"its certificate is for {names}, not for the name {client!r}"
                _refuse(context, client, "PERMISSION_DENIED", why)
        if client not in self._heard:
            why = f"{client!r} is an unknown name: the server's config has no such client"
            _refuse(context, client, "PERMISSION_DENIED", why)
        with self._names:
            # The stream of a client that has just died may take a moment to close.
            if not self._names.wait_for(lambda: client not in self._live, timeout=2.0):
                why = f"another client named {client!r} is already connected"
                _refuse(context, client, "ALREADY_EXISTS", why)
            self._live.add(client)
        return client

    def _limit(self, client: str, kind: str) -> int:
        with self._turn(client):
            return self._service.limit(client, kind)

    def _answer(self, client: str, message: Message, size: int, context: Any) -> list[bytes]:
        with self._turn(client):
            fresh = True
            while (answer := self._handle(client, message)) is None:
                if fresh:  # even an unanswered request may free another client
                    self.lock.notify_all()
                fresh = False
                self.lock.wait(0.25)
                if not context.is_active():
                    raise grpc.RpcError
                self._require_running()
            self.lock.notify_all()
            return self._traffic.answer(client, size, answer)

    def _handle(self, client: str, message: Message) -> Message | None:
        started = time.monotonic()
        try:
            return self._service.handle(client, message)
        finally:
            # Private matching keeps the interpreter for minutes, and no client is heard meanwhile.
            if (busy := time.monotonic() - started) > _DEAF_SECONDS:
                self._deaf += busy

    @contextmanager
    def _turn(self, client: str) -> Iterator[None]:
        """Hold the lock for a client, and keep the service's errors from it."""
        self._waiting.add(client)
        try:
            with self.lock:
                try:
                    self._require_running()
                    yield
                    return
                except (Refusal, ProtocolError, grpc.RpcError):
                    raise
                except _Stopped:
                    pass
                except Exception as error:
                    self.failure = error
            self._stopping.wait(_VERDICT_SECONDS)
            raise _Stopped
        finally:
            self._heard[client] = self._clock()
            self._waiting.discard(client)

    def _require_running(self) -> None:
        if self.failure is not None or self._stopping.is_set():
            raise _Stopped

    def _clock(self) -> float:
        return time.monotonic() - self._deaf


def _refuse(context: Any, client: str, code: str, why: str) -> None:
    log.warning("refused client %r: %s", client, why)
    context.abort(grpc.StatusCode[code], why)
