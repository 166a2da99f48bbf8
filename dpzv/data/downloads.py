"""Where a known data set lies on disk, and fetching it with torchvision."""

import os
import subprocess
import sys
from pathlib import Path

from dpzv import storage
from dpzv.errors import InputError

_SECONDS = 600
_DEBIAN = Path("/usr/share/datasets")


def dataset_root(name: str, root: str | None) -> Path:
    """`root`, else the data set's folder under $DPZV_DATA, else Debian's, else the cache."""
    if root is not None:
        return Path(root)
    shared = Path(setting) if (setting := os.environ.get("DPZV_DATA")) else None
    for folder in shared, _DEBIAN:
        if folder is not None and (folder / name).is_dir():
            return folder / name
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dpzv"
    return (shared or cache) / name


def download(name: str, its_class: str, root: Path, files: str) -> None:
    """In a process of its own: it gets a deadline, and a client never loads the labels."""
    failure = (
        f"{name} is not in {root}, and torchvision could not download it: {{}}. Set data.root, or "
        f"DPZV_DATA, to the folder that holds {files}."
    )
    code = f"import sys, torchvision; torchvision.datasets.{its_class}(sys.argv[1], download=True)"
    try:
        root.mkdir(parents=True, exist_ok=True)
        (root / ".lock").touch()
    except OSError as error:
        raise InputError(failure.format(error.strerror)) from error
    held = storage.lock(root / ".lock", _SECONDS)
    if held is None:
        raise InputError(failure.format("another download has not ended"))
    with held:
        if not (root / ".lock").exists():  # the lock's earlier holder succeeded
            return
        try:
            command = [sys.executable, "-c", code, str(root)]
            subprocess.run(command, capture_output=True, timeout=_SECONDS, check=True)
        except subprocess.TimeoutExpired:
            raise InputError(failure.format(f"no end after {_SECONDS} s")) from None
        except subprocess.CalledProcessError as error:
            reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(failure.format(reason)) from None
        (root / ".lock").unlink()
