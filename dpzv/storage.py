"""Files that are versioned, and either whole or absent after a crash."""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from dpzv.errors import InputError, RunError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1
# Version 2 adds a checksum. Tensors have it, and the JSON files that only dpzv reads.
CHECKED_VERSION = 2
_CHECKSUM = re.compile(rb'"crc32":"([0-9a-f]{8})"')
_BLANK = b"00000000"
_PIECE = 2**21  # entries of a tensor that are loaded at once


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def write_bytes(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file atomically and durably. By default only its owner can read it."""
    with replacing(path, mode) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yields an empty file, which takes the place of `path` once it is written."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # one that a crash left may have another mode
            partial.touch(mode, exist_ok=False)
            yield partial
            sync(partial)
            rename(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def rename(source: Path, target: Path) -> None:
    """Durably, within one folder."""
    with writing(target):
        source.replace(target)
        sync(target.parent)


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, is on the disk."""
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def append(file: IO[bytes], content: bytes) -> None:
    """Write all of `content` to an unbuffered file, which may take it in parts."""
    view = memoryview(content)
    while view:
        view = view[file.write(view) :]


def open_appending(path: Path) -> BinaryIO:
    """Unbuffered, so that closing it cannot fail. Only its owner can read a new file."""
    return open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


class Lines:
    """A log of text lines. It is not synced, and a line that a crash tore is left as it is."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = open_appending(path)
            size = self._file.seek(0, os.SEEK_END)
            self._torn = size > 0 and os.pread(self._file.fileno(), 1, size - 1) != b"\n"

    def write(self, line: str) -> None:
        with writing(self._path):
            append(self._file, ("\n" * self._torn + line + "\n").encode())
        self._torn = False

    def close(self) -> None:
        self._file.close()


def write_json(path: Path, fields: Mapping[str, Any], mode: int = 0o600) -> None:
    document = {"format_version": FORMAT_VERSION, **fields}
    write_bytes(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n", mode)


def write_checked_json(path: Path, fields: Mapping[str, Any]) -> None:
    document = {**fields, "format_version": CHECKED_VERSION}
    write_json(path, document | {"checksum": json_checksum(document)})


def json_checksum(document: Mapping[str, Any]) -> str:
    """Of the values, so that another layout or other line endings do not change it."""
    values = {key: value for key, value in document.items() if key != "checksum"}
    text = json.dumps(json.loads(json.dumps(values)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    return check_version(path, _parsed(path))


def read_checked_json(path: Path) -> dict[str, Any]:
    """A file of version 1 has no checksum, and opens without one."""
    document = check_version(path, _parsed(path), CHECKED_VERSION)
    checked = "checksum" in document or document["format_version"] >= CHECKED_VERSION
    if checked and document.get("checksum") != json_checksum(document):
        raise _altered(path)
    return document


def check_version(path: Path, document: Any, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged, or was not written by dpzv: it has no format_version")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this dpzv reads up to {newest}. "
            "Upgrade dpzv."
        )
    return dict(document)


def _parsed(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _altered(path: Path) -> InputError:
    return InputError(f"{path} is damaged: it does not match its checksum. Restore it from a copy.")


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], fields: Mapping[str, Any]) -> None:
    """Store tensors as safetensors, with JSON `fields` in the same atomic file."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # A client is measured by its memory, so only tensors that share theirs are copied.
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        place = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if place in seen else tensor
        seen.add(place)
    document = json.dumps({"format_version": CHECKED_VERSION, **fields})
    with replacing(path) as partial:
        try:
            save_file(plain, partial, {"dpzv": document, "crc32": _BLANK.decode()})
        except SafetensorError as error:
            raise RunError(f"cannot write {path}: {error}") from error
        partial.chmod(0o600)
        with partial.open("r+b") as file:
            field, checksum = _tensor_checksum(file)
            assert field is not None
            file.seek(field.start(1))
            file.write(checksum)


def tensor_fields(path: Path) -> dict[str, Any]:
    """The fields of a file of tensors, once all of the file is known to be undamaged."""
    with _opened(path) as (_, fields), path.open("rb") as file:
        field, checksum = _tensor_checksum(file)
    if field[1] != checksum if field else fields["format_version"] >= CHECKED_VERSION:
        raise _altered(path)
    return fields


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    tensor_fields(path)
    with _opened(path) as (file, fields):
        return {name: file.get_tensor(name).clone() for name in list(file.keys())}, fields


def load_tensors_into(path: Path, targets: Mapping[str, "Tensor"]) -> dict[str, Any]:
    """Overwrite `targets` with the stored tensors of their names, and return the fields."""
    tensor_fields(path)
    with _opened(path) as (file, fields):
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}
    for name, target in targets.items():
        if shapes.get(name) != tuple(target.shape):
            raise InputError(
                f"{path} does not fit this model: it has no {name} of shape {list(target.shape)}"
            )
    for name, target in targets.items():
        rows = max(_PIECE // max(target[0].numel(), 1), 1) if target.ndim and len(target) else 0
        # A mapped file counts as memory until it is closed, so each piece opens it anew.
        for start in range(0, len(target), rows) if rows else (0,):
            with _opened(path) as (file, _):
                if rows:
                    end = min(start + rows, len(target))
                    target.detach()[start:end] = file.get_slice(name)[start:end]
                else:
                    target.detach().copy_(file.get_tensor(name))
    return fields


def _tensor_checksum(file: BinaryIO) -> tuple[re.Match[bytes] | None, bytes]:
    """Where the header keeps the checksum, and the CRC-32 of the file with that field blank."""
    size = file.read(8)
    header = size + file.read(int.from_bytes(size, "little"))
    field = _CHECKSUM.search(header)
    if field is None:
        return None, b""
    checksum = zlib.crc32(header[: field.start(1)] + _BLANK + header[field.end(1) :])
    while piece := file.read(2**20):
        checksum = zlib.crc32(piece, checksum)
    return field, b"%08x" % checksum


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            fields = json.loads((file.metadata() or {}).get("dpzv", "null"))
            yield file, check_version(path, fields, CHECKED_VERSION)
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


def lock(path: Path, seconds: float) -> ExitStack | None:
    """Take an exclusive lock that lasts until the result is closed, or the process dies.

    Returns None if another holder keeps it for `seconds`.
    """
    from filelock import FileLock, Timeout

    held = ExitStack()
    with writing(path):
        try:
            held.enter_context(FileLock(path, seconds, mode=0o600, thread_local=False))
        except Timeout:
            return None
    return held
