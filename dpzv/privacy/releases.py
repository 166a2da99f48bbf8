"""Each release is charged, computed once and logged, in that order."""

import os
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.privacy.ledger import Account, Ledger

LEDGER_FILE = "ledger.jsonl"
LOG_FILE = "releases.log"
# In version 2 each CRC starts from that of the run's ID, and a record may hold uint64 words.
_MAGIC = {version: b"dpzv releases %d\n" % version for version in (1, 2)}
# CRC-32 of the rest of the record; the stream's place in sorted order; index; count of values.
_RECORD = struct.Struct("<IIQQ")
_WORDS = 1 << 31  # set in the stream's place where the values are uint64, and not float32


class _Place(NamedTuple):
    offset: int
    size: int
    words: bool


class Releases:
    """A ledger, and the log of the values released under it.

    After a crash, a charged release is either in the log or lost for good. It is never computed
    again: fresh noise would overspend, and the same noise would cancel.
    """

    def __init__(
        self,
        folder: Path,
        run: str,
        limits: Mapping[str, int],
        account: Account | None = None,
    ) -> None:
        self._path = folder / LOG_FILE
        self._streams = sorted(limits)
        self._numbers = {stream: number for number, stream in enumerate(self._streams)}
        self._places: dict[str, dict[int, _Place]] = {stream: {} for stream in limits}
        self._ledger = Ledger(folder / LEDGER_FILE, run, limits, account)
        try:
            self._scan(run)
            with storage.writing(self._path):
                self._file = storage.open_appending(self._path)
        except BaseException:
            self._ledger.close()
            raise
        self._next = dict(self.charged)
        self._whole = False  # whether the file is known to end with its last whole record

    @staticmethod
    def create(folder: Path, run: str, limits: Mapping[str, int]) -> None:
        """An empty ledger and log, which the constructor then opens."""
        storage.write_bytes(folder / LOG_FILE, _MAGIC[2])
        Ledger.create(folder / LEDGER_FILE, run, limits)

    @property
    def charged(self) -> dict[str, int]:
        return dict(self._ledger.charged)

    def next_index(self, stream: str) -> int:
        """Every lower index is logged or lost."""
        return self._next[stream]

    def skip_to(self, stream: str, index: int) -> None:
        """Give up the releases below `index` that were never made."""
        self._next[stream] = max(self._next[stream], index)

    def lost(self, stream: str) -> int:
        return self._next[stream] - len(self._places[stream])

    def recall(self, stream: str, index: int) -> Tensor | None:
        """The flat value of an earlier release, or None if a crash lost it."""
        if (place := self._places[stream].get(index)) is None:
            return None
        content = os.pread(self._file.fileno(), place.size, place.offset)
        stored, native = ("<u8", np.uint64) if place.words else ("<f4", np.float32)
        return torch.from_numpy(np.frombuffer(content, stored).astype(native))

    def release(self, stream: str, index: int, compute: Callable[[], Tensor]) -> Tensor | None:
        """The value of a release, as in `recall`. `compute` runs at most once for an index.

        uint64 words are kept exactly, and any other value as float32.
        """
        if index < self._next[stream]:
            return self.recall(stream, index)
        if index > self._next[stream]:
            raise RunError(f"release {index} of {stream!r} is out of order")
        self._ledger.reserve(stream, index)
        self._next[stream] = index + 1
        value = compute()
        words = value.dtype == torch.uint64
        value = (value if words else value.float()).flatten().cpu()
        content = value.numpy().astype("<u8" if words else "<f4", copy=False).tobytes()
        number = self._numbers[stream] | _WORDS * words
        body = _RECORD.pack(0, number, index, value.numel())[4:] + content
        with storage.writing(self._path):
            if not self._whole:
                self._file.truncate(self.size)
            self._whole = False
            storage.append(self._file, struct.pack("<I", zlib.crc32(body, self._salt)) + body)
            self._whole = True
        self._places[stream][index] = _Place(self.size + _RECORD.size, len(content), words)
        self.size += _RECORD.size + len(content)
        return value

    def require_room(self, size: int) -> None:
        """Fail now, and not after the charge, if the disk cannot take a value of `size` bytes.

        Zeros hold the room until `release` writes over them. A reader takes them for a torn end.
        """
        with storage.writing(self._path):
            self._whole = False
            self._file.truncate(self.size)
            storage.append(self._file, bytes(_RECORD.size + size))

    def sync(self) -> None:
        """Make the log outlive a power cut too. The guarantee needs only the ledger to."""
        with storage.writing(self._path):
            os.fsync(self._file.fileno())

    def require_size(self, synced: int) -> None:
        """No crash can take back what was synced, so a shorter log is a damaged one."""
        if self.size < synced:
            raise InputError(
                f"the log {self._path} is damaged or an older copy: it has {self.size:,} bytes of "
                f"whole records, and had {synced:,}. Restore it, or start a new run."
            )

    def close(self) -> None:
        self._ledger.close()
        self._file.close()

    def _scan(self, run: str) -> None:
        """Index the log. `size` is where its whole records end."""
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read the log {self._path}: {error.strerror}") from error
        with file:
            magic, total = file.readline(32), os.fstat(file.fileno()).st_size
            if magic not in _MAGIC.values():
                raise InputError(f"the log {self._path} is damaged, or from a newer dpzv")
            self._salt = 0 if magic == _MAGIC[1] else zlib.crc32(run.encode())
            self.size = len(magic)
            while record := self._record_at(file, self.size, total):
                stream, index, place = record
                self._places[stream][index] = place
                self.size = place.offset + place.size
            if not self._is_torn_end(file, total):
                raise InputError(
                    f"the log {self._path} is damaged at byte {self.size:,}, or belongs to another "
                    "run. It is left as it is. Restore it from a copy, or start a new run."
                )
        for stream, places in self._places.items():
            if max(places, default=-1) >= self.charged[stream]:
                raise InputError(
                    f"the ledger {self._path.with_name(LEDGER_FILE)} charges fewer releases than "
                    "were made: it is damaged or an older copy, so this run cannot go on."
                )

    def _record_at(self, file: BinaryIO, start: int, total: int) -> tuple[str, int, _Place] | None:
        file.seek(start)
        if len(head := file.read(_RECORD.size)) < _RECORD.size:
            return None
        checksum, number, index, _ = _RECORD.unpack(head)
        place = _Place(start + _RECORD.size, _content_size(head), bool(number & _WORDS))
        if place.offset + place.size > total or number & ~_WORDS >= len(self._streams):
            return None
        if zlib.crc32(head[4:] + file.read(place.size), self._salt) != checksum:
            return None
        return self._streams[number & ~_WORDS], index, place

    def _is_torn_end(self, file: BinaryIO, total: int) -> bool:
        """A crash leaves part of one record, and a power cut perhaps zeros after it."""
        file.seek(self.size)
        rest = file.read()
        if len(rest) < _RECORD.size:
            return True
        if rest[_RECORD.size + _content_size(rest) :].strip(b"\0"):
            return False
        # A damaged count can hide whole records. Each starts at a multiple of 4 bytes, and names
        # a stream and a charged index.
        words = np.frombuffer(rest[: len(rest) // 4 * 4], "<u4")
        named = (words[1:-4] % _WORDS < len(self._streams)) & (words[:-5] != 0)
        charged = (words[2:-3] < max(self.charged.values())) & (words[3:-2] == 0)
        starts = self.size + 4 * np.flatnonzero(named & charged)
        return not any(self._record_at(file, int(start), total) for start in starts)


def _content_size(head: bytes) -> int:
    _, number, _, count = _RECORD.unpack_from(head)
    return int(count * (8 if number & _WORDS else 4))
