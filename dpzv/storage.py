"""Files that are versioned, and either whole or absent after a crash."""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO

from dpzv.errors import InputError, RunError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def write_bytes(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file atomically and durably. By default only its owner can read it."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            rename(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


def rename(source: Path, target: Path) -> None:
    """Durably, within one folder."""
    with writing(target):
        source.replace(target)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def append(file: IO[bytes], content: bytes) -> None:
    """Write all of `content` to an unbuffered file, which may take it in parts."""
    view = memoryview(content)
    while view:
        view = view[file.write(view) :]


def write_json(path: Path, fields: Mapping[str, Any], mode: int = 0o600) -> None:
    document = {"format_version": FORMAT_VERSION, **fields}
    write_bytes(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n", mode)


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    return check_version(path, document)


def check_version(path: Path, document: Any) -> dict[str, Any]:
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is damaged, or was not written by dpzv: it has no format_version")
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this dpzv reads {FORMAT_VERSION}. "
            "Upgrade dpzv."
        )
    return dict(document)


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], fields: Mapping[str, Any]) -> None:
    """Store tensors as safetensors, with JSON `fields` in the same atomic file."""
    from safetensors.torch import save

    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    metadata = {"dpzv": json.dumps({"format_version": FORMAT_VERSION, **fields})}
    write_bytes(path, save(copies, metadata))


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            fields = json.loads((file.metadata() or {}).get("dpzv", "null"))
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error
    return tensors, check_version(path, fields)


def lock(path: Path, seconds: float) -> BinaryIO | None:
    """Take an exclusive lock that lasts until the file closes or the process dies.

    Returns None if another holder keeps it for `seconds`.
    """
    with writing(path):
        file = path.open("ab")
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
