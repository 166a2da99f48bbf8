"""The gRPC server: one thread for each client's stream, and one lock around the service."""

import errno
import logging
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from dpzv.errors import InputError
from dpzv.text import printable
from dpzv.transport import codec
from dpzv.transport.channel import DEAD_LINK_SECONDS, KEEPALIVE, NAME_KEY, NOTICES_KEY, Address
from dpzv.transport.codec import Traffic
from dpzv.transport.deadlines import Deadline
from dpzv.transport.messages import BYE, STEP, Message, ProtocolError, Refusal, Service
from dpzv.transport.tls import Identity, certificate_names

import grpc  # isort: skip  (after `channel`, which quietens it)
from grpc_health.v1 import health, health_pb2  # isort: skip

log = logging.getLogger("dpzv.server")

_SPARE_THREADS = 8
_SPARE_CALLS = 16  # pending ones, besides one for each client
_NOTICE_SECONDS = 1.0
_GRACE_SECONDS = 1.0
_ABORT_GRACE_SECONDS = 5.0  # a client hears why the run ended only when it next asks something
_STOP_REASON_SECONDS = 30.0  # for the owner to see a failure, and choose what clients are told
_BUSY_SECONDS = 1.0


class _Stopped(Exception):
    pass


class GrpcServer:
    """Hold `lock` to touch the service from outside, and notify `changed` after a change.

    An error in the service lands in `failure`. Its text may depend on labels, so clients never
    see it: they are told what the owner passes to `stop`. `on_close` is called under the lock
    when a client's stream has ended, before another can take its name.
    """

    def __init__(
        self,
        service: Service,
        clients: Sequence[str],
        traffic: Traffic,
        address: Address,
        identity: Identity | None,
        on_close: Callable[[str], None] | None = None,
    ) -> None:
        # Enter the bare lock: a condition is entered in Python, where Ctrl-C can leave it locked.
        self.lock = threading.Lock()
        self.changed = threading.Condition(self.lock)
        self.failure: BaseException | None = None
        self._service = service
        self._traffic = traffic
        self._on_close = on_close
        self._secure = identity is not None
        self._busy_seconds = 0.0
        self._stopped_clock: float | None = None
        self.deadlines = {client: Deadline(self._clock) for client in clients}
        self._live: set[str] = set()
        self._step_limits: dict[str, int] = {}
        self._pending = _PendingCalls(len(clients) + _SPARE_CALLS)
        self._stopping = threading.Event()
        self._reason: str | None = None
        self._server = grpc.server(
            ThreadPoolExecutor(2 * len(clients) + _SPARE_CALLS + _SPARE_THREADS),
            options=[*KEEPALIVE, ("grpc.so_reuseport", 0)],
        )
        handler = grpc.stream_stream_rpc_method_handler(self._exchange)
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(codec.SERVICE, {codec.METHOD: handler})]
        )
        self._health = health.HealthServicer()
        for name in "", codec.SERVICE:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        self._server.add_generic_rpc_handlers([_health_handler(self._health, self._pending)])
        self.address = Address(address.host, self._bind(address, identity))
        self._server.start()

    def stalled_for(self, client: str) -> float:
        """For how many seconds the server has waited for this client to make progress."""
        return self.deadlines[client].elapsed

    def stop(self, reason: str | None = None) -> None:
        """With a `reason` the clients end too. Without one they wait for the server's return."""
        self._reason = reason
        self._stopping.set()
        self._health.enter_graceful_shutdown()
        with self.lock:  # so no message is being handled once this returns
            self.changed.notify_all()
        grace = _ABORT_GRACE_SECONDS if reason else _GRACE_SECONDS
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
        client, kind = self._identify(context), None
        deadline = self.deadlines[client]
        # The name stays free until the first frame, so a stream that never greets blocks nobody.
        with self._pending.holding(context):
            first = next(frames, None)
            if first is None or not self._claim(client, context):
                return
        try:
            deadline.connected()
            while first is not None:
                parts = deadline.watching("up", chain([first], self._until_stopped(frames)))
                message, size = self._traffic.read(next(parts), parts, partial(self._limit, client))
                answer = yield from self._answer(client, message, size, context)
                kind = message.kind
                yield from deadline.watching("down", answer)
                del message, answer  # they may be large, and the next request far off
                first = next(frames, None)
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
            if self._on_close is not None:
                with self.lock:
                    self._on_close(client)
            with self._pending.changed:
                self._live.discard(client)
                self._pending.changed.notify_all()

    def _until_stopped(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        """A client in the middle of a long message hears of a stop at its next frame."""
        for frame in frames:
            if self._stopping.is_set():
                raise _Stopped
            yield frame

    def _identify(self, context: Any) -> str:
        client = str(dict(context.invocation_metadata()).get(NAME_KEY, ""))[:80]
        if self._secure:
            names = certificate_names(context.auth_context()["x509_pem_cert"][0])
            if client not in names:
                why = f"its certificate is for {names}, not for the name {client!r}"
                _refuse(context, client, "PERMISSION_DENIED", why)
        if client not in self.deadlines:
            why = f"{client!r} is an unknown name: the server's config has no such client"
            _refuse(context, client, "PERMISSION_DENIED", why)
        return client

    def _claim(self, client: str, context: Any) -> bool:
        """Take the name for this stream, unless the stream was cancelled meanwhile."""
        pending = self._pending
        with pending.changed:
            # The stream of a client that has just died may take a moment to close.
            pending.changed.wait_for(
                lambda: client not in self._live or context not in pending, 2.0
            )
            if context not in pending:
                return False
            if client in self._live:
                why = f"another client named {client!r} is already connected"
                _refuse(context, client, "ALREADY_EXISTS", why)
            self._live.add(client)
        return True

    def _limit(self, client: str, kind: str) -> int:
        """A step's limit is fixed by the plan, so reading one need not wait for another's."""
        if kind == STEP and (known := self._step_limits.get(client)):
            return known
        with self._locked(client):
            limit = self._service.limit(client, kind)
        if kind == STEP:
            self._step_limits[client] = limit
        return limit

    def _answer(
        self, client: str, message: Message, size: int, context: Any
    ) -> Generator[bytes, None, list[bytes]]:
        """Returns the answer's frames. Until then it yields notices of others' progress."""
        fresh, told, told_at = True, None, time.monotonic()
        while True:
            with self._locked(client):
                if (answer := self._handle(client, message)) is not None:
                    self.deadlines[client].answered(message)
                    self.changed.notify_all()
                    return self._traffic.answer(client, size, answer)
                if fresh:  # even an unanswered request may free another client
                    self.changed.notify_all()
                    fresh, told = False, self._renewals()
                self.changed.wait(0.25)
            if not context.is_active():
                raise grpc.RpcError
            if time.monotonic() - told_at > _NOTICE_SECONDS and self._renewals() != told:
                told, told_at = self._renewals(), time.monotonic()
                if NOTICES_KEY in dict(context.invocation_metadata()):
                    yield codec.WAIT_NOTICE

    def _handle(self, client: str, message: Message) -> Message | None:
        deadline, started, waits = self.deadlines[client], time.monotonic(), False
        if deadline.expired:
            raise ProtocolError(
                "the server has given up on this client, which made no progress within "
                "network.timeout. Start it again with --resume. If that is refused too, it has "
                "come back too often without getting further: restart the server with --resume."
            )
        self._stopped_clock = self._clock()
        try:
            answer = self._service.handle(client, message)
            waits = answer is None
            return answer
        finally:
            # Private matching keeps the interpreter for minutes, and no client is heard meanwhile.
            if (busy := time.monotonic() - started) > _BUSY_SECONDS:
                self._busy_seconds += busy
            self._stopped_clock = None
            if not waits:  # or a client could hold the run by repeating a costly message
                deadline.charge(busy)

    def _renewals(self) -> int:
        return sum(deadline.renewals for deadline in self.deadlines.values())

    @contextmanager
    def _locked(self, client: str) -> Iterator[None]:
        """Hold the lock for a client, and keep the service's errors from it."""
        with self.deadlines[client].paused():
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
            self._stopping.wait(_STOP_REASON_SECONDS)
            raise _Stopped

    def _require_running(self) -> None:
        if self.failure is not None or self._stopping.is_set():
            raise _Stopped

    def _clock(self) -> float:
        stopped = self._stopped_clock
        return time.monotonic() - self._busy_seconds if stopped is None else stopped


class _PendingCalls:
    """Calls whose first request has not arrived. Each holds one of the server's threads.

    Beyond `size` of them, a new one cancels the oldest, so idle calls keep no client out.
    """

    def __init__(self, size: int) -> None:
        self.changed = threading.Condition()
        self._size = size
        self._calls: list[Any] = []

    def __contains__(self, context: Any) -> bool:
        return context in self._calls

    @contextmanager
    def holding(self, context: Any) -> Iterator[None]:
        with self.changed:
            self._calls.append(context)
            if len(self._calls) > self._size:
                self._calls.pop(0).cancel()
                self.changed.notify_all()
        expiry = threading.Timer(DEAD_LINK_SECONDS, context.cancel)
        expiry.daemon = True
        expiry.start()
        try:
            yield
        finally:
            expiry.cancel()
            with self.changed:
                if context in self._calls:
                    self._calls.remove(context)


def _health_handler(
    servicer: health.HealthServicer, pending: _PendingCalls
) -> grpc.GenericRpcHandler:
    """The standard service, with its requests read as streams.

    On the wire that is the same, but gRPC would wait for a unary request with no deadline.
    """

    def request(requests: Iterator[Any], context: Any) -> Any:
        with pending.holding(context):
            first = next(requests, None)
        if first is None:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call holds no request")
        return first

    def check(requests: Iterator[Any], context: Any) -> Any:
        return servicer.Check(request(requests, context), context)

    def watch(requests: Iterator[Any], context: Any, send: Callable[[Any], None]) -> None:
        servicer.Watch(request(requests, context), context, send)

    # As on the servicer's own method: gRPC passes `send`, and an open watch needs no thread.
    vars(watch)["experimental_non_blocking"] = True
    coding = (
        health_pb2.HealthCheckRequest.FromString,
        health_pb2.HealthCheckResponse.SerializeToString,
    )
    methods = {
        "Check": grpc.stream_unary_rpc_method_handler(check, *coding),
        "Watch": grpc.stream_stream_rpc_method_handler(watch, *coding),
    }
    return grpc.method_handlers_generic_handler(health.SERVICE_NAME, methods)


def _refuse(context: Any, client: str, code: str, why: str) -> None:
    why = printable(why).replace("\n", " ")  # it may quote the client
    log.warning("refused client %r: %s", client, why)
    context.abort(grpc.StatusCode[code], why)
