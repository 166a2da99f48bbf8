"""A failure's text goes to its party's own log, and Flower learns only that there was one."""

import logging
import re
import sys
import traceback

from dpzv.errors import DpzvError, RunError
from dpzv.text import printable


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
    logging.getLogger("flwr").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], RunFailed))
