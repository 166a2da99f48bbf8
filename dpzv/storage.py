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
_PIECE = 2**21  # entries of a tensor that are loaded at once


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a missing permission into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror or error}") from error


def write_bytes(path: Path, content: bytes, mode: int = 0o600) -> None:
    """Replace a file atomically and durably. By default only its owner can read it."""
    with _replacing(path, mode) as partial:
        partial.write_bytes(content)


@contextmanager
def _replacing(path: Path, mode: int) -> Iterator[Path]:
    """Yields an empty file, which takes the place of `path` once it is written."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode))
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
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # A client is measured by its memory, so only tensors that share theirs are copied.
    plain, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        place = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if place in seen else tensor
        seen.add(place)
    metadata = {"dpzv": json.dumps({"format_version": FORMAT_VERSION, **fields})}
    with _replacing(path, 0o600) as partial:
        try:
            save_file(plain, partial, metadata)
        except SafetensorError as error:
            raise RunError(f"cannot write {path}: {error}") from error
        partial.chmod(0o600)


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    with _opened(path) as (file, fields):
        return {name: file.get_tensor(name).clone() for name in list(file.keys())}, fields


def load_tensors_into(path: Path, targets: Mapping[str, "Tensor"]) -> dict[str, Any]:
    """Overwrite `targets` with the stored tensors of their names, and return the fields."""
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


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:
            fields = json.loads((file.metadata() or {}).get("dpzv", "null"))
            yield file, check_version(path, fields)
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"{path} is missing or damaged: {error}") from error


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
