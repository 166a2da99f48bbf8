"""The gRPC client: one stream, which it opens again with back-off whenever the link is lost."""

import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dpzv.errors import DpzvError, InputError, RunError
from dpzv.parties.messages import Caller, Message, ProtocolError
from dpzv.transport import codec
from dpzv.transport.channel import DEAD_LINK_SECONDS, KEEPALIVE, NAME_KEY, Address
from dpzv.transport.tls import Identity, diagnose

import grpc  # isort: skip  (after `channel`, which quietens it)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_LONGEST_REASON = 600


class LinkLost(RunError):
    pass


class NameInUse(InputError):
    pass


class ServerStopped(RunError):
    """The server ended the run on purpose, and said why."""

    is_echo = True


class Stream:
    """One connection. It ends if an answer is due and no frame moves for `patience` seconds."""

    def __init__(
        self, address: Address, name: str, identity: Identity | None, patience: float
    ) -> None:
        options = [*KEEPALIVE, ("grpc.use_local_subchannel_pool", 1)]
        if address.is_loopback:
            options.append(("grpc.enable_http_proxy", 0))
        if identity is None:
            self._channel = grpc.insecure_channel(str(address), options)
        else:
            secret = grpc.ssl_channel_credentials(identity.authority, identity.key, identity.chain)
            self._channel = grpc.secure_channel(str(address), secret, options)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        method = self._channel.stream_stream(f"/{codec.SERVICE}/{codec.METHOD}")
        self._moved, self._asking = time.monotonic(), False
        self._call = method(self._timed(iter(self._outbox.get, None)), metadata=[(NAME_KEY, name)])
        self._inbox = self._timed(self._call)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, args=(patience,), daemon=True).start()

    def ask(self, request: Message, limit: Callable[[str], int]) -> Message:
        self._moved, self._asking = time.monotonic(), True
        for frame in codec.encode(request):
            self._outbox.put(frame)
        try:
            answer = codec.decode(next(self._inbox), self._inbox, limit)
        except StopIteration:
            raise LinkLost("the server closed the stream") from None
        except grpc.RpcError as error:
            raise _translate(error) from None
        finally:
            self._asking = False
        if (answer.kind, answer.step) != (request.kind, request.step):
            raise ProtocolError(f"the server answered a {request.kind!r} message out of turn")
        return answer

    def close(self) -> None:
        self._closed.set()
        self._outbox.put(None)
        self._channel.close()

    def _watch(self, patience: float) -> None:
        while not self._closed.wait(min(patience / 4, 1.0)):
            if self._asking and time.monotonic() - self._moved > patience:
                self._call.cancel()

    def _timed(self, frames: Iterable[bytes]) -> Iterator[bytes]:
        for frame in frames:
            self._moved = time.monotonic()
            yield frame


def dial(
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
    answered: dict[str, int] = {}  # the latest step of each kind of message
    pause, offline, nameless, suspicion, told = _FIRST_PAUSE, 0.0, 0.0, None, False
    while True:
        opened, before, greeted = time.monotonic(), dict(answered), False
        # The server may itself wait `timeout` for another client before it answers this one.
        stream = Stream(address, caller.name, identity, 2 * timeout + 5)
        try:
            conversation = caller.converse()
            request = next(conversation)
            while True:
                answer = stream.ask(request, caller.limit)
                if not greeted:
                    log.info("connected to the server at %s", address)
                greeted, answered[answer.kind] = True, answer.step
                request = conversation.send(answer)
        except StopIteration:
            return
        except (LinkLost, NameInUse) as error:
            if done():
                return
            # The server drops a dead link in time. One that outlasts that is another client's.
            if isinstance(error, NameInUse) and (
                not returning or min(timeout, 2 * DEAD_LINK_SECONDS) < nameless
            ):
                raise
            problem = error
        finally:
            stream.close()
        if greeted:
            opened, returning, nameless, suspicion, told = time.monotonic(), True, 0.0, None, False
            # Only progress renews the deadline, so a link that always breaks at one place ends.
            if answered != before:
                pause, offline = _FIRST_PAUSE, 0.0
        elif isinstance(problem, LinkLost):
            # A link that hung may have reached the server, which then holds this client's name.
            returning |= time.monotonic() - opened > DEAD_LINK_SECONDS / 2
            # A server that is just dying can mimic a TLS fault once, so it must show twice.
            earlier, suspicion = suspicion, diagnose(address, identity)
            if suspicion is not None and suspicion == earlier:
                raise InputError(f"client {caller.name!r}: {suspicion}")
        if offline > timeout and isinstance(problem, LinkLost):
            raise RunError(
                f"client {caller.name!r} has not reached the server at {address} for {timeout:g} s "
                f"(network.timeout): {problem}. Once the server is up, start this client again, "
                "with --resume if it was training."
            )
        if not told:
            log.info("no link to the server at %s; trying for %g s: %s", address, timeout, problem)
        told = True
        time.sleep(pause * random.uniform(0.5, 1.0))
        pause, spent = min(2 * pause, _LONGEST_PAUSE), time.monotonic() - opened
        offline += spent
        nameless += spent * isinstance(problem, NameInUse)


def _translate(error: Any) -> DpzvError:
    code, reason = error.code().name, str(error.details())[:_LONGEST_REASON]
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
