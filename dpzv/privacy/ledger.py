"""The durable count of releases that a run may already have made.

The file is JSON lines, each followed by a hash of itself and of all the lines before it. The
first line names the plan. Each later one raises a stream's count. Counts never fall.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from dpzv import storage
from dpzv.errors import InputError, RunError

_NEVER_UNSPENT = (
    "Without it, the budget already spent is unknown, so this run cannot go on. Restore the "
    "current file, or count the run's whole ε as spent and start a new one."
)


def block_size(limit: int) -> int:
    """How many releases one write reserves. A crash skips at most this many."""
    return min(max(limit // 200, 1), 256)


class Account(Protocol):
    """A budget outside the run's folder, which must agree to each charge."""

    def open(self, charged: Mapping[str, int]) -> None:
        """Refuse a ledger that may not go on from these counts."""

    def reserve(self) -> None:
        """Called before each charge is written."""

    def record(self, stream: str, charged: int) -> None:
        """Called once it is on disk, and before anything is released under it."""

    def close(self) -> None: ...


class Ledger:
    def __init__(
        self, path: Path, run: str, limits: Mapping[str, int], account: Account | None = None
    ) -> None:
        """Open the ledger that `create` made for the same `run` and `limits`."""
        self._path = path
        self._account = account
        self._limits = dict(limits)
        records, torn = read_chain(path)
        if storage.check_version(path, records[0]) != _header(run, limits):
            raise InputError(f"the ledger {path} belongs to another run or plan. {_NEVER_UNSPENT}")
        self.charged = dict.fromkeys(limits, 0)
        for record in records[1:]:
            self.charged[record["stream"]] = record["charged"]
        if account is not None:
            account.open(self.charged)
        if torn:
            # The lost line may have reserved a block on any stream, so charge one on each.
            self.charged = {stream: self._next_block(stream) for stream in limits}
            records += [{"stream": s, "charged": count} for s, count in self.charged.items()]
        content, self._hash = chain(records)
        if torn:
            storage.write_bytes(path, content)
        with storage.writing(path):
            self._file = path.open("ab", buffering=0)

    @staticmethod
    def create(path: Path, run: str, limits: Mapping[str, int]) -> None:
        storage.write_bytes(path, chain([_header(run, limits)])[0])

    def reserve(self, stream: str, index: int) -> None:
        """Return only once release `index` of `stream` is charged on disk."""
        if not 0 <= index < self._limits[stream]:
            raise RunError(f"release {index} of {stream!r} is outside the privacy plan")
        while index >= self.charged[stream]:
            if self._account is not None:
                self._account.reserve()
            count = self._next_block(stream)
            line, digest = chain([{"stream": stream, "charged": count}], self._hash)
            with storage.writing(self._path):
                try:
                    extend_chain(self._file, line)
                except OSError:
                    self._file.close()  # taking the line back may have failed too
                    raise
            self._hash = digest
            if self._account is not None:
                self._account.record(stream, count)
            self.charged[stream] = count

    def close(self) -> None:
        self._file.close()
        if self._account is not None:
            self._account.close()

    def _next_block(self, stream: str) -> int:
        limit = self._limits[stream]
        return min(self.charged[stream] + block_size(limit), limit)


def chain(records: list[dict[str, Any]], digest: str = "") -> tuple[bytes, str]:
    """The lines that follow a line whose hash is `digest`, and the last one's hash."""
    lines = []
    for record in records:
        text = json.dumps(record, sort_keys=True)
        digest = hashlib.sha256((digest + text).encode()).hexdigest()[:16]
        lines.append(f"{text} {digest}\n")
    return "".join(lines).encode(), digest


def extend_chain(file: BinaryIO, lines: bytes) -> None:
    """Append durably. A failure leaves the file as it was."""
    size = file.seek(0, os.SEEK_END)
    try:
        storage.append(file, lines)
        os.fsync(file.fileno())
    except OSError:
        file.truncate(size)
        raise


def read_chain(path: Path) -> tuple[list[dict[str, Any]], bool]:
    """The whole records of a file, and whether a torn one follows them."""
    try:
        *lines, tail = path.read_bytes().split(b"\n")
    except OSError as error:
        raise InputError(
            f"cannot read the ledger {path}: {error.strerror}. {_NEVER_UNSPENT}"
        ) from error
    records, digest = [], ""
    for number, line in enumerate(lines or [b""], 1):
        try:
            record = json.loads(line.rpartition(b" ")[0])
        except (ValueError, RecursionError):
            record = None
        expected, digest = chain([record], digest)
        if expected != line + b"\n":
            raise InputError(f"the ledger {path} is damaged at line {number}. {_NEVER_UNSPENT}")
        records.append(record)
    # A torn write is part of one line. Anything longer may hide several reservations.
    if len(tail) > 160:
        raise InputError(f"the ledger {path} is damaged at its end. {_NEVER_UNSPENT}")
    return records, bool(tail)


def _header(run: str, limits: Mapping[str, int]) -> dict[str, Any]:
    return {"format_version": storage.FORMAT_VERSION, "run": run, "limits": dict(limits)}
