"""The server's side of the links: it puts each request's IDs to the clients, within a deadline."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from dpzv.serving.questions import IDLE_SECONDS, MOST_KEYS, Reply, Status, pack_question
from dpzv.transport.messages import HELLO, SERVE, Message, ProtocolError
from dpzv.vertical.handshake import Welcome, admit
from dpzv.vertical.spec import ServerSpec

log = logging.getLogger("dpzv.server")

State = Literal["up", "slow", "down"]

_WARNING_SECONDS = 60.0  # between two of a kind about one client


@dataclass(eq=False)
class Lookup:
    """One request's rows. `uploads` and `held` are as `FinishedServer.predict` takes them."""

    keys: Sequence[str]
    awaited: set[str]
    wake: Callable[[], object]
    uploads: dict[str, Tensor] = field(default_factory=dict)
    held: dict[str, list[int]] = field(default_factory=dict)

    def settle(self, client: str) -> None:
        if client in self.awaited:
            self.awaited.remove(client)
            if not self.awaited:
                self.wake()


@dataclass
class _Peer:
    """A connected client. It has one question at a time, and later lookups share the next."""

    queued: deque[Lookup] = field(default_factory=deque)
    asked: list[Lookup] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of the question that it owes a reply to
    waiting: Message | None = None  # its message, which the next question will answer
    since: float = field(default_factory=time.monotonic)  # when either of these began


class Dispatcher:
    """A `Service` for the gRPC threads, which call it under `lock`. Only keys go to a client."""

    lock: threading.Condition  # the transport's, once that listens

    def __init__(self, spec: ServerSpec, deadline: float) -> None:
        self.clients = tuple(spec.offers)
        self._spec, self._deadline = spec, deadline
        self._peers: dict[str, _Peer] = {}
        self._warned: dict[tuple[str, str], float] = {}

    def state(self, client: str) -> State:
        """No request waits for a client that is "slow", until it has caught up."""
        peer = self._peers.get(client)
        if peer is None:
            return "down"
        overdue = peer.waiting is None and time.monotonic() - peer.since > self._deadline
        return "slow" if overdue else "up"

    async def look_up(self, keys: Sequence[str]) -> Lookup:
        """What the clients say about these keys before the deadline."""
        loop, settled = asyncio.get_running_loop(), asyncio.Event()
        with self.lock:
            up = {client for client in self.clients if self.state(client) == "up"}
            lookup = Lookup(keys, up, lambda: loop.call_soon_threadsafe(settled.set))
            if not up:
                return lookup
            for client in up:
                self._peers[client].queued.append(lookup)
            self.lock.notify_all()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._deadline):
                    await settled.wait()
        finally:
            if lookup.awaited:
                self._abandon(lookup)
        return lookup

    def limit(self, client: str, kind: str) -> int:
        peer = self._peers.get(client)
        if kind != SERVE or peer is None or not peer.keys:
            return 0
        return len(peer.keys) + self._spec.upload_limit(client, len(peer.keys))

    def handle(self, client: str, message: Message) -> Message | None:
        if message.step:
            raise ProtocolError(f"a {message.kind!r} message must have the step 0")
        peer = self._peers.get(client)
        if peer is None:
            return self._admit(client, message)
        if message.kind != SERVE:
            raise ProtocolError(f"this server takes only {SERVE!r} messages after the greeting")
        if message is not peer.waiting:
            if peer.keys:
                self._receive(client, peer, message)
            peer.waiting, peer.since = message, time.monotonic()
        if not peer.queued and time.monotonic() - peer.since < IDLE_SECONDS:
            return None
        keys: set[str] = set()
        while peer.queued and len(keys) + len(peer.queued[0].keys) <= MOST_KEYS:
            peer.asked.append(peer.queued.popleft())
            keys.update(peer.asked[-1].keys)
        # Sorted, since the order of a request's rows may say something about them.
        peer.keys, peer.waiting, peer.since = sorted(keys), None, time.monotonic()
        return pack_question(peer.keys)

    def disconnect(self, client: str) -> None:
        """Its link has ended, so nobody need wait for it."""
        if peer := self._peers.pop(client, None):
            for lookup in (*peer.asked, *peer.queued):
                lookup.settle(client)

    def _admit(self, client: str, message: Message) -> Message:
        if message.kind != HELLO:
            raise ProtocolError("the first message must be a greeting")
        if admit(message, "serve", {}, self._spec.terms.run).run is None:
            raise ProtocolError("a client that serves must name its run")
        self._peers[client] = _Peer()
        log.info("client %r joined", client)
        return Message(HELLO, fields=Welcome(finished=True).model_dump())

    def _receive(self, client: str, peer: _Peer, message: Message) -> None:
        reply = Reply.unpack(message, self._spec, client, len(peer.keys))
        if Status.DECLINED in reply.statuses:
            self._warn(client, "declines IDs, as when it has reached its cap for the day")
        held = (
            key for key, its in zip(peer.keys, reply.statuses, strict=True) if its == Status.HELD
        )
        places = {key: place for place, key in enumerate(held)}
        uploads = reply.uploads.numpy()  # it picks a few rows several times faster
        for lookup in peer.asked:
            rows = [row for row, key in enumerate(lookup.keys) if key in places]
            if rows and client in lookup.awaited:
                lookup.held[client] = rows
                theirs = [places[lookup.keys[row]] for row in rows]
                lookup.uploads[client] = torch.from_numpy(uploads[theirs])
            lookup.settle(client)
        peer.asked, peer.keys = [], []

    def _abandon(self, lookup: Lookup) -> None:
        """A late reply is dropped, and keys that have not left yet never do."""
        with self.lock:
            late, lookup.awaited = lookup.awaited, set()
            for client in late:
                with suppress(ValueError):
                    self._peers[client].queued.remove(lookup)
                self._warn(client, f"has not answered within {self._deadline:g} s (serve.deadline)")

    def _warn(self, client: str, fault: str) -> None:
        now = time.monotonic()
        if now >= self._warned.get((client, fault), now):
            self._warned[client, fault] = now + _WARNING_SECONDS
            log.warning("client %r %s. Those rows are scored without it.", client, fault)
