"""A party's folder in the run directory: who may use it, and whether a run is in it."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpzv import storage
from dpzv.config import SERVER, Config, load_config
from dpzv.config.settings import first_difference
from dpzv.errors import InputError
from dpzv.runs.progress import CheckpointTimer

if TYPE_CHECKING:
    from torch import Tensor

RESULT_FILE = "result.json"
SWEEP_FILE = "sweep.json"
BENCH_FILE = "bench.json"
AUDIT_FILE = "audit.json"
CONFIG_FILE = "config.resolved.toml"
RUN_FILE = "run.json"
ROWS_FILE = "rows.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.jsonl"
DONE_FILE = "done.json"
REPORT_FILE = "report.html"
SWEEP_PLOTS = ("epsilon.png", "cells.png")
_LOCK_FILE = "lock"
_STARTING_FILE = "run.json.starting"


def holds_run(out: Path, party: str) -> bool:
    """Whether anything may have been released from here. A start that crashed leaves nothing."""
    if party == SERVER and any((out / name).exists() for name in (RESULT_FILE, CONFIG_FILE)):
        return True
    folder = out / party
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if _STARTING_FILE in names and RUN_FILE not in names:
        return False
    return any(name != _LOCK_FILE and not name.startswith(".") for name in names)


def require_usable(out: Path, party: str, resume: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder")
    if any((out / name).exists() for name in (SWEEP_FILE, BENCH_FILE, AUDIT_FILE)):
        raise InputError(f"{out} holds a sweep or a benchmark, or an audit. Choose another --out.")
    if resume and not out.exists():
        raise InputError(f"there is no run to resume: {out} does not exist")
    if not resume and holds_run(out, party):
        raise InputError(
            f"{out} already holds a run of {party!r}, and a run is never overwritten. "
            "Choose another --out, or add --resume to go on with it."
        )


def claim(out: Path, file: str, others_written: Iterable[str] = ()) -> ExitStack:
    """Create and lock the directory of the sweep, audit or benchmark that writes `file`.

    It must hold no result of another kind, and nobody else's file under a name that we write.
    """
    kind = file.removesuffix(".json")
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder")
    others = {SWEEP_FILE, BENCH_FILE, AUDIT_FILE} - {file}
    if holds_run(out, SERVER) or any((out / name).exists() for name in others):
        raise InputError(
            f"{out} already holds a single run, or another command's results, and none is ever "
            "overwritten. Choose another --out."
        )
    for name in () if (out / file).exists() else (REPORT_FILE, *others_written):
        if os.path.lexists(out / name):
            raise InputError(f"{out / name} exists, and would be replaced. Choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror}") from error
    held = storage.lock(out / f".{kind}.lock", 0.5)
    if held is None:
        raise InputError(f"another {kind} is using {out}. Wait for it, or choose another --out.")
    return held


def stored_config(out: Path, settings: Mapping[str, Any] | None) -> Config:
    if not (out / CONFIG_FILE).is_file():
        raise InputError(f"{out} is not a run directory: it has no {CONFIG_FILE}")
    return load_config(out / CONFIG_FILE, settings)


class PartyFiles:
    """DIR/PARTY. Each file names the `run.json` that it belongs to, by that file's checksum."""

    def __init__(self, out: Path, party: str) -> None:
        self.out, self.party, self.path = out, party, out / party
        self._owner: str | None = None
        self._stamped = True  # the files of a run that began under version 1 may name no owner

    def read_record(self) -> dict[str, Any]:
        """`run.json`. The other files can be read and written once this has been."""
        record = storage.read_checked_json(self.path / RUN_FILE)
        self._owner, self._stamped = storage.json_checksum(record), "checksum" in record
        return record

    def write_json(self, name: str, fields: Mapping[str, Any]) -> None:
        storage.write_checked_json(self.path / name, {**fields, "owner": self._owner})

    def read_json(self, name: str) -> dict[str, Any]:
        return self._own(name, storage.read_checked_json(self.path / name))

    def write_tensors(
        self, name: str, tensors: Mapping[str, "Tensor"], fields: Mapping[str, Any] | None = None
    ) -> None:
        storage.write_tensors(self.path / name, tensors, {**(fields or {}), "owner": self._owner})

    def tensor_fields(self, name: str) -> dict[str, Any]:
        """Checks the whole file, without loading it."""
        return self._own(name, storage.tensor_fields(self.path / name))

    def read_tensors(self, name: str) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
        tensors, fields = storage.read_tensors(self.path / name)
        return tensors, self._own(name, fields)

    def load_tensors_into(self, name: str, targets: Mapping[str, "Tensor"]) -> dict[str, Any]:
        return self._own(name, storage.load_tensors_into(self.path / name, targets))

    def _own(self, name: str, fields: dict[str, Any]) -> dict[str, Any]:
        assert self._owner is not None
        if fields.get("owner", None if self._stamped else self._owner) != self._owner:
            raise InputError(
                f"{self.path / name} belongs to another run or party than {self.path / RUN_FILE}. "
                "Restore this run's own file."
            )
        return fields


class CheckpointStore:
    """A party's one checkpoint, and when the next is due."""

    def __init__(self, files: PartyFiles) -> None:
        self.files = files
        self._timer = CheckpointTimer()

    @property
    def exists(self) -> bool:
        return (self.files.path / CHECKPOINT_FILE).exists()

    @property
    def due(self) -> bool:
        return self._timer.due

    def save(self, tensors: Mapping[str, "Tensor"], fields: Mapping[str, Any]) -> None:
        with self._timer.saving():
            self.files.write_tensors(CHECKPOINT_FILE, tensors, fields)

    def read(self) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
        return self.files.read_tensors(CHECKPOINT_FILE)

    def load_into(self, targets: Mapping[str, "Tensor"]) -> dict[str, Any]:
        """As `read`, with no second copy of the tensors in memory."""
        return self.files.load_tensors_into(CHECKPOINT_FILE, targets)


class Folder(PartyFiles):
    """Holds the lock on DIR/PARTY until it is closed, or the process dies."""

    def __init__(self, out: Path, party: str, resume: bool) -> None:
        super().__init__(out, party)
        require_usable(out, party, resume)
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.path}: {error.strerror}") from error
        held = storage.lock(self.path / _LOCK_FILE, 3.0)
        if held is None:
            raise InputError(f"another process is using {self.path}: it holds the lock there")
        self._lock = held
        require_usable(out, party, resume)  # the lock's last holder may have begun one

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def record(self, settings: Mapping[str, str]) -> dict[str, Any] | None:
        """The run's record, if a run has begun here. It must have had the same settings."""
        if not holds_run(self.out, self.party):
            return None
        if not (self.path / RUN_FILE).exists():
            raise InputError(
                f"{self.path / RUN_FILE} is missing, though a run has begun in {self.out}. Its "
                "ledger cannot be checked, so it is not taken for unspent. Restore the folder."
            )
        record = self.read_record()
        if difference := first_difference(settings, record["settings"]):
            key, now, then = difference
            raise InputError(
                f"cannot resume {self.path} under another plan: {key} was {then}, and is now {now}"
            )
        return record

    @contextmanager
    def starting(self, settings: Mapping[str, str], record: Mapping[str, Any]) -> Iterator[None]:
        """Create the run's other files inside this. The run exists only once all of them do."""
        marker = self.path / _STARTING_FILE
        storage.write_checked_json(marker, {"settings": settings, **record})
        self._owner, self._stamped = storage.read_checked_json(marker)["checksum"], True
        (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
        yield
        storage.rename(marker, self.path / RUN_FILE)

    def write_result(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """The server's last act. `done.json` keeps a copy, which shows if the file is changed."""
        self.write_json(DONE_FILE, {"result": result})
        storage.write_json(self.out / RESULT_FILE, result)
        return storage.read_json(self.out / RESULT_FILE)

    def has_result(self) -> bool:
        return (self.out / RESULT_FILE).exists() or (self.path / DONE_FILE).exists()

    def read_result(self) -> dict[str, Any]:
        """A finished run's result. If `result.json` was moved, the same file is written again."""
        path, kept = self.out / RESULT_FILE, None
        if (self.path / DONE_FILE).exists():
            kept = self.read_json(DONE_FILE)["result"]
        if kept is not None and not path.exists():
            logging.getLogger("dpzv.server").warning(
                "this run has finished, but %s was missing. It is written again.", path
            )
            storage.write_json(path, kept)
        result = storage.read_json(path)
        if kept is None:
            intact = all(result.get(key) for key in ("method", "rows", "privacy", "parties"))
        else:
            intact = result == {"format_version": storage.FORMAT_VERSION, **kept}
        if not intact:
            raise InputError(
                f"{path} is damaged, or is not the file that this run wrote. Move it away, and "
                "--resume writes it again at no cost."
            )
        return result
