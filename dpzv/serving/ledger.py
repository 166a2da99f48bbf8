"""A serving client's count of what it has disclosed, and its cap on the IDs of one day."""

import datetime
import hashlib
import secrets
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dpzv import storage
from dpzv.errors import InputError, RunError

SERVED_FILE = "served.sqlite"
_FORMAT_VERSION = 1
_BUSY_SECONDS = 5.0
_SCHEMA = f"""
CREATE TABLE salt (value BLOB NOT NULL);
CREATE TABLE ids (id BLOB PRIMARY KEY, last_day TEXT NOT NULL) WITHOUT ROWID;
CREATE TABLE versions (id BLOB, version BLOB, PRIMARY KEY (id, version)) WITHOUT ROWID;
CREATE TABLE days (day TEXT PRIMARY KEY, ids INT, versions INT, declined INT) WITHOUT ROWID;
PRAGMA user_version = {_FORMAT_VERSION};
"""


class Day(NamedTuple):
    day: str  # in UTC, as 2024-01-31
    ids: int = 0  # distinct ones that were answered, held or not
    versions: int = 0  # that were sent for the first time
    declined: int = 0  # how often the cap turned an ID away


@dataclass(frozen=True)
class Counts:
    """A version is one ID with one state of its cells. Each discloses one row's upload."""

    ids: int  # of which the server has learnt whether this client holds them
    ids_held: int
    versions: int
    most_versions: int  # of any one ID
    days: tuple[Day, ...]


def utc_day() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def read_counts(folder: Path) -> Counts | None:
    """From a client's own folder, also while it serves. None if it never has."""
    path = folder / SERVED_FILE
    if not path.exists():
        return None
    with _reading(path), closing(_connect(path)) as database:
        database.execute("BEGIN")
        (ids,) = database.execute("SELECT count(*) FROM ids").fetchone()
        held, versions, most = database.execute(
            "SELECT count(*), ifnull(sum(n), 0), ifnull(max(n), 0) "
            "FROM (SELECT count(*) AS n FROM versions GROUP BY id)"
        ).fetchone()
        days = tuple(map(Day._make, database.execute("SELECT * FROM days ORDER BY day")))
    return Counts(ids, held, versions, most, days)


class ServingLedger:
    """It keeps salted hashes, since many of the IDs are not of this client's own customers.

    Processes that share a folder share its count.
    """

    def __init__(self, folder: Path, cap: int | None, today: Callable[[], str] = utc_day) -> None:
        self.path, self.cap, self.today = folder / SERVED_FILE, cap, today
        if not self.path.exists():
            _create(self.path)
        with _reading(self.path):
            self._database = _connect(self.path)
            self._database.execute("PRAGMA journal_mode = WAL")
            # A cap must outlast a power cut, so then each answer waits for the disk.
            self._database.execute(f"PRAGMA synchronous = {'NORMAL' if cap is None else 'FULL'}")
            (self._salt,) = self._database.execute("SELECT value FROM salt").fetchone()

    def charge(self, keys: Sequence[str], versions: Sequence[bytes | None]) -> list[bool]:
        """Which of the distinct `keys` may be answered. They are written when this returns.

        A version of None is a row that the client lacks. That costs as much as one that it holds,
        since the answer tells the server so.
        """
        with _writing(self.path), self._database:
            self._database.execute("BEGIN IMMEDIATE")
            return self._charge(keys, versions)

    def sync(self) -> None:
        """Bring what is written to the disk, from any thread and without delaying `charge`."""
        storage.sync(_log_of(self.path))

    def close(self) -> None:
        self._database.close()

    def _charge(self, keys: Sequence[str], versions: Sequence[bytes | None]) -> list[bool]:
        run, today = self._database.execute, self.today()
        before = Day(*run("SELECT * FROM days WHERE day = ?", [today]).fetchone() or [today])
        ids, sent, allowed = before.ids, before.versions, []
        for key, version in zip(keys, versions, strict=True):
            id_ = hashlib.blake2b(key.encode(), digest_size=16, key=self._salt).digest()
            if run("SELECT last_day FROM ids WHERE id = ?", [id_]).fetchone() != (today,):
                if self.cap is not None and ids >= self.cap:
                    allowed.append(False)
                    continue
                run("REPLACE INTO ids VALUES (?, ?)", [id_, today])
                ids += 1
            if version is not None:
                salted = hashlib.blake2b(id_ + version, digest_size=16, key=self._salt).digest()
                sent += run("INSERT OR IGNORE INTO versions VALUES (?, ?)", [id_, salted]).rowcount
            allowed.append(True)
        after = Day(today, ids, sent, before.declined + allowed.count(False))
        if after != before:  # so a repeated question does not wait for the disk
            run("REPLACE INTO days VALUES (?, ?, ?, ?)", after)
        return allowed


def _create(path: Path) -> None:
    """Whole or not at all, so that an empty file is a damaged one and never a fresh count."""
    with (
        storage.replacing(path) as partial,
        _writing(path),
        closing(sqlite3.connect(partial, isolation_level=None)) as database,
    ):
        database.executescript(_SCHEMA)
        database.execute("INSERT INTO salt VALUES (?)", [secrets.token_bytes(32)])
        # One that a crash left belongs to a file that was since moved away.
        _log_of(path).unlink(missing_ok=True)


def _log_of(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        storage.check_version(path, {"format_version": version}, _FORMAT_VERSION)
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise RunError(f"cannot write {path}: {error}") from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise InputError(
            f"cannot read {path}: {error}. It holds this client's count of what it has served. "
            "Restore it, or move it away to count from zero."
        ) from error
