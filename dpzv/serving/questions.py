"""The "serve" message. Clients dial the server, so its questions travel as answers.

A client's message holds its reply to the last question, and waits for the next one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from dpzv.transport.messages import SERVE, Message, ProtocolError, as_octets, key_tensors
from dpzv.vertical.spec import ServerSpec, TrainingSpec

MOST_KEYS = 4096  # in one question
LONGEST_ID = 512  # in bytes
MOST_QUESTION_BYTES = 2**24  # it holds those even if JSON escapes every byte
IDLE_SECONDS = 5.0  # after so long, an empty question shows that the server is still there


class Status(IntEnum):
    """What a client says about one key."""

    LACKED = 0
    HELD = 1
    DECLINED = 2  # by its cap, whether it holds the row or not


@dataclass(frozen=True)
class Reply:
    statuses: bytes  # one for each key of the question
    uploads: Tensor  # [held keys, width], in the question's order

    def pack(self, terms: TrainingSpec) -> Message:
        tensors = {"statuses": as_octets(self.statuses), **terms.pack(self.uploads)}
        return Message(SERVE, tensors=tensors)

    @classmethod
    def unpack(cls, message: Message, spec: ServerSpec, client: str, keys: int) -> "Reply":
        statuses = message.octets("statuses")
        if len(statuses) != keys or max(statuses) > max(Status):
            raise ProtocolError(f"a {SERVE!r} message must hold 0, 1 or 2 for each of {keys} keys")
        return cls(statuses, spec.unpack(client, message, statuses.count(Status.HELD)))


def pack_question(keys: Sequence[str]) -> Message:
    return Message(SERVE, tensors=key_tensors(keys))


def unpack_question(message: Message) -> list[str]:
    keys = message.keys()
    if len(keys) > MOST_KEYS:
        raise ProtocolError(f"the server asks about {len(keys)} IDs at once, above {MOST_KEYS}")
    return keys
