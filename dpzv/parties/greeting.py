"""The first exchange on every link: versions, settings, and where the run stands."""

from collections.abc import Generator, Mapping
from typing import Annotated, Literal

from pydantic import Field

from dpzv.config.settings import first_difference
from dpzv.parties.messages import HELLO, PROTOCOL_VERSION, Message, Refusal
from dpzv.record import Record

Purpose = Literal["train", "check", "predict"]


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
            "the same one of --check and --predict, or neither."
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
