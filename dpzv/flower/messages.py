"""All that travels as Flower messages: a roll call, a launch, and one word in answer to each.

A party's error text can quote its table, so it stays in that party's log.
"""

from collections.abc import Mapping
from enum import StrEnum

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from dpzv.text import printable

NAME_KEY = "dpzv.name"  # the key of the node config that answers the roll call

_FIELDS, _SETTINGS = "dpzv", "dpzv-settings"
# Flower fails a message that is unanswered after 12 hours, and a launch is answered at the end.
_LAUNCH_SECONDS = 365 * 86_400.0
_LONGEST_REASON = 300


class Outcome(StrEnum):
    FINISHED = "finished"
    BAD_INPUT = "bad-input"
    FAILED = "failed"


def roll_call(node: int) -> Message:
    return Message(RecordDict(), node, MessageType.QUERY)


def launch(node: int, settings: Mapping[str, str | int | float], resume: bool) -> Message:
    records = {_FIELDS: ConfigRecord({"resume": resume}), _SETTINGS: ConfigRecord({**settings})}
    return Message(RecordDict({**records}), node, MessageType.TRAIN, ttl=_LAUNCH_SECONDS)


def read_launch(message: Message) -> tuple[dict[str, object], bool]:
    """The offered settings, and whether to resume."""
    records = message.content.config_records
    return dict(records[_SETTINGS]), records[_FIELDS]["resume"] is True


def answer(message: Message, word: str) -> Message:
    return Message(RecordDict({_FIELDS: ConfigRecord({"word": str(word)})}), reply_to=message)


def read_answer(reply: Message) -> str:
    """The empty string if there is none."""
    record = None if reply.has_error() else reply.content.config_records.get(_FIELDS)
    return "" if record is None else str(record.get("word", ""))


def flower_error(reply: Message) -> str | None:
    """Why Flower answered in place of the ClientApp, if it did."""
    if not reply.has_error():
        return None
    return f"Flower reports: {printable(str(reply.error.reason)[:_LONGEST_REASON])}"
