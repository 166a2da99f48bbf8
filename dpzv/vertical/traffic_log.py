"""A client's own count of what it sent and received: a line for each message, never its contents.

A line is written before its message leaves, so a killed process counts too much, not too little.
Nothing that trains or resumes reads this file.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, ValidationError

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.record import Record
from dpzv.transport.codec import wire_size
from dpzv.transport.messages import PREDICT, Conversation

TRAFFIC_FILE = "traffic.jsonl"

Way = Literal["sent", "received"]


class _Line(Record):
    way: Way
    kind: str
    bytes: NonNegativeInt
    rows: NonNegativeInt = 0  # that a prediction describes. In training, the terms give them.


@dataclass
class Tally:
    messages: int = 0
    bytes: int = 0
    rows: int = 0


@dataclass(frozen=True)
class Counted:
    """By kind of message, in the order of first use."""

    sent: dict[str, Tally]
    received: dict[str, Tally]
    from_start: bool  # false if the run began under a release that kept no count
    unreadable: int  # lines, such as one that a crash tore


class TrafficLog:
    """Lines wait in memory until the run has a folder, since any file there marks it as begun."""

    def __init__(self, party: str, folder: Path | None = None) -> None:
        self._party, self._folder = party, folder
        self._waiting: list[str] = []
        self._file: storage.Lines | None = None
        self._warned = False

    def begin(self, folder: Path) -> None:
        """Create a new run's file, with all that was said on the way to its terms."""
        lines = [_header(from_start=True), *self._waiting, ""]
        storage.write_bytes(folder / TRAFFIC_FILE, "\n".join(lines).encode())
        self._folder, self._waiting = folder, []

    def counting(
        self, conversation: Conversation, predicted: Callable[[], int] = lambda: 0
    ) -> Conversation:
        """The same conversation. `predicted` tells how many rows a prediction's upload has."""
        with closing(conversation):
            try:
                request = next(conversation)
                while True:
                    rows = predicted() if request.kind == PREDICT else 0
                    self._add("sent", request.kind, wire_size(request), rows)
                    answer = yield request
                    del request  # an upload may be large, and the next is about to be made
                    self._add("received", answer.kind, answer.size)
                    request = conversation.send(answer)
            except StopIteration:
                return

    def _add(self, way: Way, kind: str, size: int, rows: int = 0) -> None:
        line = _line(way, kind, size, rows)
        if self._folder is None:
            self._waiting.append(line)
            return
        try:
            self._opened(self._folder).write(line)
        except RunError as error:  # a finished run may predict from a read-only folder
            if not self._warned:
                log = logging.getLogger(f"dpzv.{self._party}")
                log.warning("%s. This client's report will count too few bytes.", error)
            self._warned = True

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def _opened(self, folder: Path) -> storage.Lines:
        if self._file is None:
            path = folder / TRAFFIC_FILE
            if not path.exists():
                storage.write_bytes(path, f"{_header(from_start=False)}\n".encode())
            self._file = storage.Lines(path)
        return self._file


def read_traffic(folder: Path) -> Counted | None:
    """None if this client has kept no count."""
    path = folder / TRAFFIC_FILE
    tallies: dict[Way, defaultdict[str, Tally]] = {
        "sent": defaultdict(Tally),
        "received": defaultdict(Tally),
    }
    unreadable = 0
    try:
        with path.open("rb") as file:
            header = storage.check_version(path, json.loads(file.readline()))
            for text in file:
                try:
                    line = _Line.model_validate_json(text)
                except ValidationError:
                    unreadable += 1
                    continue
                tally = tallies[line.way][line.kind]
                tally.messages += 1
                tally.bytes += line.bytes
                tally.rows += line.rows
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(
            f"{path} is damaged. Restore it, or move it away to get a report without bytes."
        ) from error
    from_start = header.get("from_start") is True
    return Counted(dict(tallies["sent"]), dict(tallies["received"]), from_start, unreadable)


@lru_cache(maxsize=16)
def _line(way: Way, kind: str, size: int, rows: int) -> str:
    return json.dumps({"way": way, "kind": kind, "bytes": size} | ({"rows": rows} if rows else {}))


def _header(from_start: bool) -> str:
    return json.dumps({"format_version": storage.FORMAT_VERSION, "from_start": from_start})
