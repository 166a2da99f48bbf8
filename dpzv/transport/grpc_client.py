"""The gRPC client: one stream, which it opens again with back-off whenever the link is lost."""

import logging
import math
import queue
import random
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from dpzv.errors import DpzvError, InputError, RunError
from dpzv.text import printable
from dpzv.transport import codec
from dpzv.transport.channel import DEAD_LINK_SECONDS, KEEPALIVE, NAME_KEY, NOTICES_KEY, Address
from dpzv.transport.deadlines import Direction, Progress
from dpzv.transport.messages import Caller, Message, ProtocolError
from dpzv.transport.tls import Identity, diagnose

import grpc  # isort: skip  (after `channel`, which quietens it)

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 2.0
_LONGEST_REASON = 600
_PROBE_INTERVAL = 10.0
_SHORTEST_PROBE, _LONGEST_PROBE = 3.0, 20.0


class LinkLost(RunError):
    pass


class NoAnswer(LinkLost):
    """The server is up, and neither answers nor says that another client makes progress."""


class NameInUse(InputError):
    pass


class ServerStopped(RunError):
    """The server ended the run on purpose, and said why."""

    is_echo = True


class Stream:
    """One connection, which has two deadlines while an answer is due.

    It ends once the server's process has shown no sign of life for `timeout` seconds, or once
    nothing has moved for `answer_timeout` seconds. `progress` is what earlier connections achieved.
    """

    def __init__(
        self,
        address: Address,
        name: str,
        identity: Identity | None,
        answer_timeout: float,
        timeout: float = math.inf,
        progress: Progress | None = None,
    ) -> None:
        self.timeout = timeout
        self.advanced = False  # beyond `progress`
        self._progress = progress or Progress()
        self._address, self._identity = address, identity
        self._channel = _connect(address, identity)
        self._outbox: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self._moved = self._probed = time.monotonic()
        self._asking = False
        self._timeout_error: LinkLost | None = None
        method = self._channel.stream_stream(f"/{codec.SERVICE}/{codec.METHOD}")
        requests = (self._timed("up", iter(frames)) for frames in iter(self._outbox.get, None))
        metadata = [(NAME_KEY, name), (NOTICES_KEY, "1")]
        self._call = method(chain.from_iterable(requests), metadata=metadata)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(answer_timeout,), daemon=True).start()

    @property
    def silence(self) -> float:
        """Seconds since the latest request, or since a later sign of life from the server."""
        return time.monotonic() - max(self._moved, self._probed)

    def ask(self, request: Message, limit: Callable[[str], int]) -> Message:
        self._outbox.put(codec.encode(request))
        self._moved, self._asking = time.monotonic(), True
        try:
            while (first := next(self._call)) == codec.WAIT_NOTICE:
                self._moved, self.advanced = time.monotonic(), True
            frames = self._timed("down", chain([first], self._call))
            answer = codec.decode(next(frames), frames, limit)
        except StopIteration:
            raise LinkLost("the server closed the stream") from None
        except grpc.RpcError as error:
            raise self._timeout_error or _translate(error) from None
        finally:
            self._asking = False
        if (answer.kind, answer.step) != (request.kind, request.step):
            raise ProtocolError(f"the server answered a {request.kind!r} message out of turn")
        self.advanced |= self._progress.answered(request)
        return answer

    def close(self) -> None:
        self._closed.set()
        self._outbox.put(None)
        self._channel.close()

    def _watch(self, answer_timeout: float) -> None:
        while self._timeout_error is None:
            if self._closed.wait(min(answer_timeout / 4, 0.25)):
                return
            if not self._asking:
                continue
            if (waited := time.monotonic() - self._moved) > answer_timeout:
                self._timeout_error = NoAnswer(f"has had no answer for {waited:.1f} s")
            elif self.silence > min(self.timeout / 2, _PROBE_INTERVAL):
                self._probe()
        self._call.cancel()

    def _probe(self) -> None:
        """Open a second connection, which does not queue behind this one's data.

        gRPC's own threads accept it, so a busy server does, and a paused one does not.
        """
        seconds = min(max(self.timeout - self.silence, _SHORTEST_PROBE), _LONGEST_PROBE)
        with _connect(self._address, self._identity) as channel:
            ready = grpc.channel_ready_future(channel)
            try:
                ready.result(seconds)
                self._probed = time.monotonic()
            except grpc.FutureTimeoutError:
                ready.cancel()
                if self._asking and self.silence > self.timeout:
                    self._timeout_error = LinkLost("it does not respond, as if paused or cut off")
            time.sleep(0.3)  # gRPC's watcher raises if the channel closes within its 0.2 s poll

    def _timed(self, direction: Direction, frames: Iterator[bytes]) -> Iterator[bytes]:
        """Pass on the frames of one message. Only a full frame's worth of bytes is movement."""
        size, own = 0, Progress()
        for frame in frames:
            size += len(frame)
            if own.carried(direction, size):
                self._moved = time.monotonic()
                self.advanced |= self._progress.carried(direction, size)
            yield frame


def run_client(
    caller: Caller,
    address: Address,
    identity: Identity | None,
    timeout: float,
    returning: bool,
    done: Callable[[], bool],
) -> None:
    """Hold the caller's conversation, through any outage shorter than `timeout` seconds.

    A `returning` caller may find its own dead link still open, so it waits for its name.
    Once `done` is true, a lost link no longer matters.
    """
    log = logging.getLogger(f"dpzv.{caller.name}")
    progress, reached = Progress(), False
    backoff, offline, name_wait, tls_fault, told = _FIRST_BACKOFF, 0.0, 0.0, None, False
    while True:
        opened, greeted = time.monotonic(), False
        stream = Stream(
            address, caller.name, identity, _answer_timeout(timeout), timeout - offline, progress
        )
        try:
            conversation = caller.converse()
            request = next(conversation)
            while True:
                answer = stream.ask(request, caller.limit)
                if not greeted:
                    log.info("connected to the server at %s", address)
                    greeted, stream.timeout = True, timeout
                request = conversation.send(answer)
        except StopIteration:
            return
        except (LinkLost, NameInUse) as error:
            if done():
                return
            if isinstance(error, NoAnswer):
                raise RunError(
                    f"client {caller.name!r} {error}, though the server at {address} is up. See "
                    "the server's log. If it needs so long, raise network.timeout. Then start this "
                    "client again, with --resume if it was training."
                ) from None
            # The server drops a dead link in time. One that outlasts that is another client's.
            if isinstance(error, NameInUse) and (
                not returning or min(timeout, 2 * DEAD_LINK_SECONDS) < name_wait
            ):
                raise
            problem = error
        finally:
            stream.close()
        lasted = time.monotonic() - opened
        # Only progress renews the deadline, so a link that always breaks at one place ends.
        if stream.advanced:
            backoff, offline, reached = _FIRST_BACKOFF, stream.silence, False
        else:
            offline, reached = offline + lasted, reached or greeted
        ended = time.monotonic()
        if greeted:
            returning, name_wait, tls_fault, told = True, 0.0, None, False
        elif isinstance(problem, NameInUse):
            name_wait += lasted
        elif lasted > min(max(timeout, _SHORTEST_PROBE), DEAD_LINK_SECONDS / 2):
            # A link that hung may have reached the server, which then holds this client's name.
            returning = True
        else:
            # A server that is just dying can mimic a TLS fault once, so it must show twice.
            earlier, tls_fault = tls_fault, diagnose(address, identity)
            if tls_fault is not None and tls_fault == earlier:
                raise InputError(f"client {caller.name!r}: {tls_fault}")
        if offline > timeout and isinstance(problem, LinkLost):
            raise RunError(
                f"client {caller.name!r} has not reached the server at {address}"
                f"{', or has got no further with it,' * reached} for {timeout:g} s "
                f"(network.timeout), and gave up after {offline + time.monotonic() - ended:.1f} s: "
                f"{problem}. Once the server is up, start this client again, with --resume if it "
                "was training."
            )
        if not told:
            log.info("no link to the server at %s; trying for %g s: %s", address, timeout, problem)
        told = True
        time.sleep(backoff * random.uniform(0.5, 1.0))
        backoff, spent = min(2 * backoff, _LONGEST_BACKOFF), time.monotonic() - ended
        offline += spent
        name_wait += spent * isinstance(problem, NameInUse)


def _answer_timeout(timeout: float) -> float:
    """How long a server that is up may say nothing.

    One without notices may wait `timeout` for each of another client's four opening messages.
    """
    return 4 * timeout + 10


def _connect(address: Address, identity: Identity | None) -> grpc.Channel:
    options = [*KEEPALIVE, ("grpc.use_local_subchannel_pool", 1)]
    if address.is_loopback:
        options.append(("grpc.enable_http_proxy", 0))
    if identity is None:
        return grpc.insecure_channel(str(address), options)
    secret = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.chain)
    return grpc.secure_channel(str(address), secret, options)


def _translate(error: Any) -> DpzvError:
    code = error.code().name
    reason = printable(str(error.details())[:_LONGEST_REASON]).replace("\n", " ")
    if code == "ABORTED":
        return ServerStopped(f"the server ended the run: {reason}")
    kinds = {
        "FAILED_PRECONDITION": InputError,
        "PERMISSION_DENIED": InputError,
        "ALREADY_EXISTS": NameInUse,
        "INVALID_ARGUMENT": ProtocolError,
    }
    if code in kinds:
        return kinds[code](f"the server refused this client: {reason}")
    if code == "UNIMPLEMENTED":
        return InputError(
            "the server at this address does not speak this version of dpzv's protocol"
        )
    return LinkLost(reason)
