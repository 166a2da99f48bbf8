"""Each release is charged, computed once and logged, in that order."""

import os
import struct
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dpzv import storage
from dpzv.errors import InputError, RunError
from dpzv.privacy.ledger import Ledger

LEDGER_FILE = "ledger.jsonl"
LOG_FILE = "releases.log"
_MAGIC = b"dpzv releases %d\n" % storage.FORMAT_VERSION
# CRC-32 of the rest of the record; the stream's place in sorted order; index; float32 count.
_RECORD = struct.Struct("<IIQQ")


class Releases:
    """A ledger, and the log of the values released under it.

    After a crash, a charged release is either in the log or lost for good. It is never computed
    again: fresh noise would overspend, and the same noise would cancel.
    """

    def __init__(self, folder: Path, run: str, limits: Mapping[str, int], create: bool) -> None:
        self._path = folder / LOG_FILE
        self._numbers = {stream: number for number, stream in enumerate(sorted(limits))}
        self._places: dict[str, dict[int, tuple[int, int]]] = {stream: {} for stream in limits}
        if create:
            storage.write_bytes(self._path, _MAGIC)
        self._ledger = (Ledger.create if create else Ledger)(folder / LEDGER_FILE, run, limits)
        self._end = self._scan()
        for stream, places in self._places.items():
            if max(places, default=-1) >= self.charged[stream]:
                raise InputError(
                    f"the ledger {folder / LEDGER_FILE} charges fewer releases than were made: "
                    "it is damaged or an older copy, so this run cannot go on."
                )
        self._next = dict(self.charged)
        with storage.writing(self._path):
            self._file = self._path.open("a+b", buffering=0)
            self._file.truncate(self._end)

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
        """The flat float32 value of an earlier release, or None if a crash lost it."""
        if index not in self._places[stream]:
            return None
        offset, size = self._places[stream][index]
        content = os.pread(self._file.fileno(), size, offset)
        return torch.from_numpy(np.frombuffer(content, "<f4").astype(np.float32))

    def release(self, stream: str, index: int, compute: Callable[[], Tensor]) -> Tensor | None:
        """The value of a release, as in `recall`. `compute` runs at most once for an index."""
        if index < self._next[stream]:
            return self.recall(stream, index)
        if index > self._next[stream]:
            raise RunError(f"release {index} of {stream!r} is out of order")
        self._ledger.reserve(stream, index)
        self._next[stream] = index + 1
        value = compute().float().flatten().cpu()
        content = value.numpy().astype("<f4", copy=False).tobytes()
        body = _RECORD.pack(0, self._numbers[stream], index, value.numel())[4:] + content
        with storage.writing(self._path):
            storage.append(self._file, struct.pack("<I", zlib.crc32(body)) + body)
        self._places[stream][index] = (self._end + _RECORD.size, len(content))
        self._end += _RECORD.size + len(content)
        return value

    def sync(self) -> None:
        """Make the log outlive a power cut too. The guarantee needs only the ledger to."""
        with storage.writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._ledger.close()
        self._file.close()

    def _scan(self) -> int:
        """Index the log, and return where its whole records end."""
        streams = list(self._numbers)
        try:
            file = self._path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read the log {self._path}: {error.strerror}") from error
        with file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise InputError(f"the log {self._path} is damaged, or from a newer dpzv")
            end, total = file.tell(), self._path.stat().st_size
            while len(head := file.read(_RECORD.size)) == _RECORD.size:
                checksum, number, index, count = _RECORD.unpack(head)
                content = file.read(min(4 * count, total))
                if zlib.crc32(head[4:] + content) != checksum or number >= len(streams):
                    break
                self._places[streams[number]][index] = (end + _RECORD.size, len(content))
                end = file.tell()
        return end
