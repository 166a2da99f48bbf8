"""What a serving client would send about each row of its file, kept up with that file."""

import hashlib
import logging
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dpzv.config import Config
from dpzv.data.tables.words import count_of
from dpzv.errors import DpzvError, InputError
from dpzv.runs.process import return_free_memory
from dpzv.text import cause
from dpzv.vertical.inputs import InMemoryInputs
from dpzv.vertical.prediction import FinishedClient, read_new_rows
from dpzv.vertical.spec import TrainingSpec

_VERSION_BYTES = 16
# Parquet, xlsx and gzip. Their readers notice a missing end.
_CONTAINERS = (b"PAR1", b"PK\x03\x04", b"\x1f\x8b")
_SHRUNK = 0.9
_SHRUNK_SECONDS = 10.0


@dataclass(frozen=True)
class Uploads:
    """All are computed ahead, so a question costs a look-up whatever the encoder."""

    terms: TrainingSpec
    rows: dict[str, int]  # by key
    values: NDArray[Any]  # [rows, width]
    digests: bytes  # of each row's features, one after another

    @classmethod
    def compute(cls, config: Config, name: str, out: Path, file: Path) -> "Uploads":
        table = read_new_rows(name, config.client(name), file)
        with ExitStack() as stack:
            finished = FinishedClient(config, out, table, InMemoryInputs(), stack)
            computed, features = finished.compute_with_features(table.keys)
            values = finished.release(computed).numpy(force=True)
        hashes = (hashlib.blake2b(row.tobytes(), digest_size=_VERSION_BYTES) for row in features)
        rows = {key: row for row, key in enumerate(table.keys)}
        return cls(finished.manifest.terms, rows, values, b"".join(its.digest() for its in hashes))

    def version(self, row: int) -> bytes:
        """It changes with any cell that the model reads."""
        return self.digests[row * _VERSION_BYTES : (row + 1) * _VERSION_BYTES]


class _Stamp(NamedTuple):
    inode: int
    size: int
    changed: int


class WatchedFile:
    """Other threads may read `uploads` at any time. It is replaced only by a whole new one."""

    def __init__(self, config: Config, name: str, out: Path, file: Path) -> None:
        self._source, self._file = (config, name, out, file), file
        self._log = logging.getLogger(f"dpzv.{name}")
        self._seen = self._tried = self._in_use = self._stamp()
        self._ends_line = _ends_line(file)
        self._held_back: tuple[Uploads, float] | None = None  # with the time at which it is due
        self.uploads = Uploads.compute(*self._source)
        return_free_memory()

    def refresh(self) -> None:
        """Take in a changed file, once it is as it was at the previous call."""
        earlier, self._seen = self._seen, self._stamp()
        if self._seen != earlier:
            self._held_back = None
        elif self._seen != self._tried:
            self._tried = self._seen
            self._load()
            return_free_memory()
        elif self._held_back and time.monotonic() >= self._held_back[1]:
            self._use(self._held_back[0])

    def _load(self) -> None:
        try:
            if self._ends_line and _ends_line(self._file) is False:
                raise InputError(
                    f"{self._file} looks half-written, as it stops within a line. If it is whole, "
                    "end it with a line break."
                )
            uploads = Uploads.compute(*self._source)
            if uploads.terms != self.uploads.terms:
                raise InputError("--out holds another run now. Restart this client to serve it.")
        except Exception as error:  # whatever is wrong with the new file, the old rows still serve
            why = str(error) if isinstance(error, DpzvError) else cause(error)
            self._log.warning("the earlier rows stay in use: %s", why)
            return
        if self._stamp() != self._seen:  # it was written to meanwhile
            return
        in_place = self._seen and self._in_use and self._seen.inode == self._in_use.inode
        if in_place and len(uploads.rows) < _SHRUNK * len(self.uploads.rows):
            self._held_back = uploads, time.monotonic() + _SHRUNK_SECONDS
            self._log.warning(
                "the earlier rows stay in use for %g s more: %s has shrunk to %s, and may be "
                "half-written",
                _SHRUNK_SECONDS,
                self._file,
                count_of(len(uploads.rows), "row"),
            )
        else:
            self._use(uploads)

    def _use(self, uploads: Uploads) -> None:
        self.uploads, self._in_use, self._held_back = uploads, self._seen, None
        self._ends_line = _ends_line(self._file)
        rows = count_of(len(uploads.rows), "row")
        self._log.info("%s has changed, and its %s are now in use", self._file, rows)

    def _stamp(self) -> _Stamp | None:
        try:
            status = self._file.stat()
        except OSError:
            return None
        # Unlike the time of modification, this one cannot be set, and it moves with permissions.
        return _Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


def _ends_line(path: Path) -> bool | None:
    """Whether a text file's last line is complete. None for any other file."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            return None
        with path.open("rb") as file:
            if file.read(4).startswith(_CONTAINERS):
                return None
            file.seek(-4, os.SEEK_END)
            return file.read().rstrip(b"\0").endswith((b"\n", b"\r"))  # UTF-16 adds zeros
    except OSError:
        return None
