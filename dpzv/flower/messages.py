"""All that travels as Flower messages: a query for a name, a launch, and a word in answer.

A party's error text can quote its table, so it stays in that party's log. Flower learns only that
there was a failure.
"""

import logging
import re
import sys
import traceback
from collections.abc import Mapping
from enum import StrEnum

from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from dpzv.errors import DpzvError, RunError
from dpzv.text import printable

NAME_KEY = "dpzv.name"  # the key of the node config that answers the query

_FIELDS, _SETTINGS = "dpzv", "dpzv-settings"
# Flower fails a message that is unanswered after 12 hours, and a launch is answered at the end.
_LAUNCH_SECONDS = 365 * 86_400.0
_LONGEST_REASON = 300


class Outcome(StrEnum):
    FINISHED = "finished"
    BAD_INPUT = "bad-input"
    FAILED = "failed"


def name_query(node: int) -> Message:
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


class RunFailed(RunError):
    """Flower keeps this text as the run's status, outside the log, so it is fixed."""

    def __init__(self) -> None:
        super().__init__("the dpzv run failed, and its log says why")


def show_failure(error: Exception) -> None:
    """Only a bug gets a traceback."""
    if isinstance(error, DpzvError):
        text = f"error: {without_flags(str(error))}"
    else:
        text = "".join(traceback.format_exception(error))
    print(printable(text), file=sys.stderr, flush=True)


def without_flags(text: str) -> str:
    """Errors from lower layers name the command line's flags, which are keys here."""
    text = re.sub(r"(?<!\S)--resume\b", "resume=true", text)
    return re.sub(r"(?<!\S)--(out|certs|insecure|server|set)\b", r"`\1`", text)


def hide_traceback() -> None:
    """An exception is the only way to mark a run as failed, and Flower logs each in full."""
    logging.getLogger("flwr").addFilter(_is_unreported)


def _is_unreported(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], RunFailed))
