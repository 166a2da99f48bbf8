"""What parties say to each other. proto/wire.proto gives the order and the contents."""

import json
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from dpzv.errors import InputError, RunError
from dpzv.text import quote

PROTOCOL_VERSION = 1

HELLO, BLIND, IDS, ROWS, OFFER = "hello", "blind", "ids", "rows", "offer"
FILL, STEP, EVALUATE, HOLDOUT, FINAL = "fill", "step", "evaluate", "holdout", "final"
LABELS, TARGETS, PROGRESS, SUMS, SCORES = "labels", "targets", "progress", "sums", "scores"
PREDICT, SERVE, BYE = "predict", "serve", "bye"

# Which of a party's byte counts each kind of message belongs to. The rest are "setup".
PURPOSES = dict.fromkeys(
    (FILL, STEP, FINAL, LABELS, TARGETS, PROGRESS, SUMS, SCORES), "training"
) | {
    EVALUATE: "evaluation",
    HOLDOUT: "evaluation",
}
# The plan cannot bound what is sent before it exists.
MOST_ID_BYTES = 2**30
# Their tensors are bytes. As floats, the same number of entries would take four times the memory.
ID_KINDS = (BLIND, IDS, ROWS)
# A flat JSON list of texts. Nested lists would take twenty times their size to parse.
_TEXTS = re.compile(rb'\[(?:\s*+"(?:[^"\\]++|\\.)*+"\s*+,?)*+\]')

_Model = TypeVar("_Model", bound=BaseModel)


@dataclass(frozen=True)
class Message:
    """An answer has the kind and step of its request."""

    kind: str
    step: int = 0
    fields: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    # How float tensors travel, all alike or by name. They arrive as float32.
    precision: str | Mapping[str, str] = "fp32"
    extensions: tuple[str, ...] = ()  # a peer of an earlier release does not see these
    size: int = field(default=0, compare=False)  # the bytes that a received message took

    def parse(self, model: type[_Model]) -> _Model:
        """The fields, with no conversion between types: neither "1" nor true is a number."""
        try:
            return model.model_validate_json(json.dumps(self.fields), strict=True)
        except RecursionError:
            why = "they are nested too deeply"
        except ValidationError as error:
            first = error.errors()[0]
            why = f"{quote('.'.join(map(str, first['loc'])))}: {first['msg']}"
        raise ProtocolError(f"the fields of a {self.kind!r} message are malformed: {why}")

    def floats(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._tensor(name, shape, torch.float32, "floats")

    def words(self, name: str, shape: Sequence[int]) -> Tensor:
        return self._tensor(name, shape, torch.uint64, "64-bit words")

    def octets(self, name: str) -> bytes:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype != torch.uint8:
            raise ProtocolError(f"a {self.kind!r} message must hold {name!r} as bytes")
        return tensor.numpy().tobytes()

    def keys(self) -> list[str]:
        content = self.octets("keys")
        try:
            keys: Any = json.loads(content.decode()) if _TEXTS.fullmatch(content) else [None]
            "".join(keys).encode()  # refuses anything but valid text
        except (ValueError, TypeError):
            keys = None
        # A repeated key would put one row into an upload twice, and charge it once.
        if not isinstance(keys, list) or len(set(keys)) < len(keys):
            raise ProtocolError(f"a {self.kind!r} message must hold 'keys' as distinct texts")
        return keys

    def _tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype, what: str) -> Tensor:
        tensor = self.tensors.get(name)
        if tensor is None or tensor.dtype != dtype or tensor.shape != tuple(shape):
            raise ProtocolError(
                f"a {self.kind!r} message must hold {name!r} as {what} of shape {list(shape)}"
            )
        return tensor


def as_octets(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def key_tensors(keys: Sequence[str]) -> dict[str, Tensor]:
    return {"keys": as_octets(json.dumps(list(keys), separators=(",", ":")).encode())}


def id_answer_limit(kind: str, keys: Sequence[str]) -> int:
    """The most bytes of IDs that a client which holds `keys` takes in such an answer."""
    if kind == ROWS:
        # The common rows are among its own. The slack lets a file that lost rows be named as such.
        return min(2 * len(json.dumps(list(keys))) + 2**24, MOST_ID_BYTES)
    return MOST_ID_BYTES if kind == BLIND else 0


class ProtocolError(RunError):
    """A peer broke the protocol. The text goes to that peer, so it holds public values only."""


class Refusal(InputError):
    """A client cannot take part as it is set up. The text goes to it, as above."""


# A client yields requests and is sent the answers.
Conversation = Generator[Message, Message, None]


class Service(Protocol):
    """The server, as a transport sees it. Calls never overlap."""

    def limit(self, client: str, kind: str) -> int:
        """The most tensor entries that such a message may hold."""

    def handle(self, client: str, message: Message) -> Message | None:
        """None means "not yet": ask again once another message has been handled."""


class Caller(Protocol):
    """A client, as a transport sees it."""

    name: str

    def limit(self, kind: str) -> int:
        """The most tensor entries that such an answer may hold."""

    def converse(self) -> Conversation:
        """From the greeting on. After a lost link it is called anew."""
