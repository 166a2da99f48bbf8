"""A budget that several runs on the same labels share. Their ε and δ add up."""

import fcntl
import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.privacy.ledger import chain, extend_chain, read_chain
from dpzv.privacy.plan import Neighbours

_LOCK_SECONDS = 30.0
_ROUNDING = 1 + 1e-12  # 3 × 1e-5 exceeds 3e-5 in floating point
_MARKER = b"The ledger beside this file has been charged.\n"


class LifetimeBudget:
    """The ledger is locked itself and only ever appended to, so every link to it sees one file."""

    def __init__(
        self, path: Path, epsilon: float, delta: float, neighbours: Neighbours = "replace-one"
    ) -> None:
        self.path = Path(os.path.realpath(path))
        self.epsilon, self.delta, self.neighbours = epsilon, delta, neighbours
        # Once it holds the marker, a missing ledger is known to be lost, and not new.
        self.lock_path = self.path.with_name(self.path.name + ".lock")
        self.charges_folder = self.path.with_name(self.path.name + ".charges")

    def check(self, epsilon: float | None, delta: float) -> None:
        """Refuse a run that would not fit, without reserving anything."""
        self._require_room(self._read(), epsilon, delta)

    def reserve(self, run: str, epsilon: float | None, delta: float) -> None:
        """Charge a run's whole plan, once. Nothing is refunded, even if the run fails."""
        with storage.writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._locked(self.lock_path) as marker:
            if not self.path.exists():
                storage.write_bytes(self.path, chain(self._records())[0])
            with self._locked(self.path) as file, storage.writing(self.path):
                records = self._records()
                if _reservation(records, run) is not None:
                    return
                self._require_room(records, epsilon, delta)
                if not self.lock_path.stat().st_size:
                    storage.append(marker, _MARKER)
                line = {"run": run, "epsilon": epsilon, "delta": delta}
                line["charges"] = str(self.charges_folder)
                extend_chain(file, chain([line], chain(records)[1])[0])

    def reservation(self, run: str) -> dict[str, Any] | None:
        return _reservation(self._read(), run)

    @contextmanager
    def _locked(self, path: Path) -> Iterator[BinaryIO]:
        held = _open_locked(path, _LOCK_SECONDS)
        if held is None:
            raise RunError(f"another run has held the lock on {self.path} for {_LOCK_SECONDS:g} s")
        with held:
            yield held

    def _read(self) -> list[dict[str, Any]]:
        if not self.path.is_file():
            return self._records()
        with self._locked(self.path):  # so that no line is seen half written
            return self._records()

    def _records(self) -> list[dict[str, Any]]:
        limits = {"lifetime_epsilon": self.epsilon, "lifetime_delta": self.delta}
        used = self.lock_path.exists() and self.lock_path.stat().st_size
        if not used and not self.path.exists():
            return [
                {"format_version": storage.FORMAT_VERSION, "neighbours": self.neighbours, **limits}
            ]
        records, torn = read_chain(self.path)
        if torn:  # a failed write is taken back, so the line may be a run that was charged
            raise InputError(f"privacy.ledger: {self.path} is damaged at its end. Restore it.")
        header = storage.check_version(self.path, records[0])
        for key, limit in limits.items():
            if header.get(key) != limit:
                raise InputError(
                    f"privacy.{key} is {limit:g}, but the ledger {self.path} was opened with "
                    f"{header.get(key)}. A lifetime budget cannot be changed."
                )
        if (theirs := header.get("neighbours", "replace-one")) != self.neighbours:
            raise InputError(
                f"the ledger {self.path} adds up ε for {theirs} neighbours, and this run's is for "
                f"{self.neighbours}. The two cannot be added: give this run another privacy.ledger."
            )
        return records

    def _require_room(
        self, records: list[dict[str, Any]], epsilon: float | None, delta: float
    ) -> None:
        if epsilon is None:
            raise InputError(
                f"this run is not private, so the lifetime budget in {self.path} cannot cover it"
            )
        for key, cost, limit in ("epsilon", epsilon, self.epsilon), ("delta", delta, self.delta):
            used = math.fsum(record[key] for record in records[1:])
            if not used + cost <= limit * _ROUNDING:
                raise InputError(
                    f"this run needs {key} = {cost:.4g}, but earlier runs in {self.path} have "
                    f"spent {used:.4g} of the lifetime budget privacy.lifetime_{key} = {limit:g}"
                )


class LifetimeAccount:
    """One run's account with a lifetime budget.

    The run's ε is reserved just before its first release, so a run that fails earlier costs
    nothing. Each charge is then repeated in a file beside the lifetime ledger, which the running
    process keeps locked. So of a run and its copies only the furthest goes on, and no release is
    made twice under one reservation.
    """

    def __init__(
        self, budget: LifetimeBudget, run: str, epsilon: float | None, delta: float
    ) -> None:
        self._budget, self._run, self._cost = budget, run, (epsilon, delta)
        self._path = budget.charges_folder / f"{run}.jsonl"
        self._file: BinaryIO | None = None
        self._hash = ""
        self._reserved = False

    def open(self, charged: Mapping[str, int]) -> None:
        reservation = self._budget.reservation(self._run)
        if reservation is None and any(charged.values()):
            raise InputError(
                f"privacy.ledger: {self._budget.path} is missing or does not list this run, though "
                "the run was charged to it. Restore the current file."
            )
        if reservation is None:
            self._budget.check(*self._cost)
            return
        if "charges" in reservation and not self._path.exists():
            # The ledger was moved without its folder, or is reached through a hard link.
            self._path = Path(reservation["charges"], self._path.name)
            if not self._path.exists():
                raise InputError(
                    f"privacy.ledger: {self._path} is missing, so a copy of this run may have "
                    f"spent its budget. Put that folder back, or at {self._budget.charges_folder}."
                )
        self._follow(charged)
        self._reserved = True

    def reserve(self) -> None:
        if not self._reserved:
            if self._file is None:
                self._follow({})
            self._budget.reserve(self._run, *self._cost)
            self._reserved = True

    def record(self, stream: str, charged: int) -> None:
        self._append({"stream": stream, "charged": charged})

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _follow(self, charged: Mapping[str, int]) -> None:
        """Take the run's file of charges, if no copy of the run holds it or has gone further."""
        with storage.writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
        file = _open_locked(self._path, 3.0)
        if file is None:
            raise InputError(f"a copy of this run is running: it holds the lock on {self._path}")
        try:
            records = read_chain(self._path)[0] if b"\n" in self._path.read_bytes() else []
            furthest = {record["stream"]: record["charged"] for record in records[1:]}
            if any(count > charged.get(stream, 0) for stream, count in furthest.items()):
                raise InputError(
                    f"this folder is an older copy of a run that has gone further, as {self._path} "
                    "shows. Going on would spend its ε twice. Resume the other copy, or start a "
                    "new run."
                )
            content, self._hash = chain(records)
            with storage.writing(self._path):
                file.truncate(len(content))  # nothing was released under a torn line
        except BaseException:
            file.close()
            raise
        self._file = file
        if not records:
            self._append({"format_version": storage.FORMAT_VERSION, "run": self._run})
            storage.sync(self._path.parent)
        for stream, count in charged.items():
            if count > furthest.get(stream, 0):
                self.record(stream, count)

    def _append(self, record: dict[str, Any]) -> None:
        assert self._file is not None
        line, digest = chain([record], self._hash)
        with storage.writing(self._path):
            extend_chain(self._file, line)
        self._hash = digest


def _open_locked(path: Path, seconds: float) -> BinaryIO | None:
    """As `storage.lock`, for a file whose contents matter: filelock empties the file it locks."""
    with storage.writing(path):
        file = storage.open_appending(path)
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                return None
            time.sleep(0.02)


def _reservation(records: list[dict[str, Any]], run: str) -> dict[str, Any] | None:
    return next((record for record in records[1:] if record["run"] == run), None)
