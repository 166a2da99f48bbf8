"""A party's folder in the run directory: who may use it, and whether a run is in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dpzv import storage
from dpzv.config import SERVER, Config, load_config
from dpzv.config.settings import first_difference, lasting_settings
from dpzv.errors import InputError

RESULT_FILE = "result.json"
SWEEP_FILE = "sweep.json"
BENCH_FILE = "bench.json"
AUDIT_FILE = "audit.json"
CONFIG_FILE = "config.resolved.toml"
RUN_FILE = "run.json"
ROWS_FILE = "rows.json"
CHECKPOINT_FILE = "checkpoint.safetensors"
METRICS_FILE = "metrics.jsonl"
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
    if (out / SWEEP_FILE).exists() or (out / BENCH_FILE).exists():
        raise InputError(f"{out} holds a sweep or a benchmark. Choose another --out.")
    if resume and not out.exists():
        raise InputError(f"there is no run to resume: {out} does not exist")
    if not resume and holds_run(out, party):
        raise InputError(
            f"{out} already holds a run of {party!r}, and a run is never overwritten. "
            "Choose another --out, or add --resume to go on with it."
        )


def claim(out: Path, file: str) -> BinaryIO:
    """Create and lock the directory of the sweep or audit that writes `file`.

    It must hold no result of another kind.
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


class Folder:
    """Holds the lock on DIR/PARTY until it is closed, or the process dies."""

    def __init__(self, out: Path, party: str, resume: bool) -> None:
        self.out, self.party, self.path = out, party, out / party
        require_usable(out, party, resume)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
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

    def stored(self, config: Config) -> tuple[dict[str, Any], list[str]] | None:
        """A vertical run's record and row keys."""
        record = self.record(lasting_settings(config, self.party))
        if record is None:
            return None
        return record, storage.read_json(self.path / ROWS_FILE)["keys"]

    def record(self, settings: Mapping[str, str]) -> dict[str, Any] | None:
        """The run's record, if a run has begun here. It must have had the same settings."""
        if not holds_run(self.out, self.party):
            return None
        if not (self.path / RUN_FILE).exists():
            raise InputError(
                f"{self.path / RUN_FILE} is missing, though a run has begun in {self.out}. Its "
                "ledger cannot be checked, so it is not taken for unspent. Restore the folder."
            )
        record = storage.read_json(self.path / RUN_FILE)
        if difference := first_difference(settings, record["settings"]):
            key, now, then = difference
            raise InputError(
                f"cannot resume {self.path} under another plan: {key} was {then}, and is now {now}"
            )
        return record

    @contextmanager
    def beginning(
        self, config: Config, record: Mapping[str, Any], keys: list[str]
    ) -> Iterator[None]:
        """`starting`, for a vertical run."""
        with self.starting(lasting_settings(config, self.party), record):
            storage.write_json(self.path / ROWS_FILE, {"keys": keys})
            yield

    @contextmanager
    def starting(self, settings: Mapping[str, str], record: Mapping[str, Any]) -> Iterator[None]:
        """Create the run's other files inside this. The run exists only once all of them do."""
        storage.write_json(self.path / _STARTING_FILE, {"settings": settings, **record})
        with suppress(FileNotFoundError):
            (self.path / CHECKPOINT_FILE).unlink()
        yield
        storage.rename(self.path / _STARTING_FILE, self.path / RUN_FILE)
