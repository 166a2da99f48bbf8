"""The first exchange on every link: versions, settings, and where the run stands."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import Field

from dpzv.config.settings import first_difference
from dpzv.record import Record
from dpzv.transport.messages import (
    BLIND,
    BYE,
    HELLO,
    IDS,
    MOST_ID_BYTES,
    OFFER,
    PREDICT,
    PROTOCOL_VERSION,
    ROWS,
    Message,
    ProtocolError,
    Refusal,
)
from dpzv.vertical.matching import Matching

Purpose = Literal["train", "check", "predict", "serve"]


class Hello(Record):
    protocol: int = PROTOCOL_VERSION
    purpose: Purpose
    settings: Annotated[dict[str, str], Field(max_length=256)]
    run: Annotated[str, Field(max_length=64)] | None = None  # that the client's files belong to


class Welcome(Record):
    matched: bool = False  # the common rows are settled
    filled: bool = False
    next_step: Annotated[int, Field(ge=0, lt=2**63)] = 0
    finished: bool = False


def greet(hello: Hello) -> Generator[Message, Message, Welcome]:
    answer = yield Message(HELLO, fields=hello.model_dump())
    return answer.parse(Welcome)


def admit(
    message: Message, purpose: Purpose, settings: Mapping[str, str], run: str | None
) -> Hello:
    """Check a client's greeting against the server's own purpose, settings and run."""
    version = message.fields.get("protocol")
    if version != PROTOCOL_VERSION:
        raise Refusal(
            f"the protocol version is {PROTOCOL_VERSION} at the server and {version!r:.20} at the "
            "client. Install the same release of dpzv on both."
        )
    hello = message.parse(Hello)
    if hello.purpose != purpose:
        raise Refusal(
            f"the server was started to {purpose} and the client to {hello.purpose}. Give both "
            "the same one of --check, --predict and --serve, or none."
        )
    if difference := first_difference(settings, hello.settings):
        key, ours, theirs = difference
        raise Refusal(
            f"the setting {key} is {ours} at the server and {theirs} at the client. "
            "The two configs must agree on it."
        )
    if hello.run is not None and hello.run != run:
        raise Refusal(
            "the client's --out folder belongs to another run than the server's. Point both at "
            "the same run's folders, or start both anew in empty ones."
        )
    return hello


log = logging.getLogger("dpzv.server")

_WITHOUT_STEPS = (HELLO, BLIND, IDS, ROWS, OFFER, PREDICT, BYE)


class Handshake(ABC):
    """`settings` has, for each client, what that client must agree with."""

    def __init__(
        self, purpose: Purpose, settings: Mapping[str, Mapping[str, str]], matching: Matching | None
    ) -> None:
        self.clients = tuple(settings)
        self.run: str | None = None
        self.rows: Message | None = None
        self.left: set[str] = set()  # clients that have said goodbye
        self.purpose = purpose
        self._settings = settings
        self._matching = matching
        self._greeted: set[str] = set()

    @abstractmethod
    def awaited(self) -> Sequence[str]:
        """The clients whose work is not done yet."""

    @abstractmethod
    def _settle(self, matching: Matching) -> Message:
        """Decide the rows, once every client's IDs are in."""

    @abstractmethod
    def _serve(self, client: str, message: Message) -> Message | None:
        """Any message that follows the matching."""

    @abstractmethod
    def _entries(self, client: str, kind: str) -> int:
        """The limit for such a message."""

    def _welcome(self, client: str, hello: Hello) -> Welcome:
        return Welcome(matched=self.rows is not None)

    def limit(self, client: str, kind: str) -> int:
        if client not in self._greeted:
            return 0
        return MOST_ID_BYTES if kind == IDS else self._entries(client, kind)

    def handle(self, client: str, message: Message) -> Message | None:
        if message.step and message.kind in _WITHOUT_STEPS:
            raise ProtocolError(f"a {message.kind!r} message must have the step 0")
        if message.kind == HELLO:
            self._greeted.discard(client)
            hello = admit(message, self.purpose, self._settings[client], self.run)
            welcome = self._welcome(client, hello)
            self._greeted.add(client)
            log.info("client %r joined", client)
            return Message(HELLO, fields=welcome.model_dump())
        if client not in self._greeted:
            raise ProtocolError("the first message must be a greeting")
        if message.kind == BYE:
            self.left.add(client)
            return Message(BYE)
        if message.kind == ROWS:
            # It would wait for itself, and no deadline runs for a client that waits.
            if self._matching is not None and client not in self._matching.overlaps:
                raise ProtocolError("a client must send its IDs before it asks for the rows")
            return self.rows
        if message.kind in (BLIND, IDS):
            return self._match(client, message)
        if self.rows is None:
            raise ProtocolError("the IDs are not matched yet")
        return self._serve(client, message)

    def _match(self, client: str, message: Message) -> Message:
        if self._matching is None:
            raise ProtocolError("the IDs are matched already")
        if message.kind == BLIND:
            return self._matching.blinded
        self._matching.receive(client, message)
        if len(self._matching.overlaps) == len(self.clients):
            self.rows, self._matching = self._settle(self._matching), None
        return Message(IDS)
