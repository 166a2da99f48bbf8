"""An audit's directory: `audit.json` and its page."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.runtime.folder import holds_run

AUDIT_FILE = "audit.json"
_LOCK_FILE = ".audit.lock"
_LOCK_SECONDS = 0.5


@contextmanager
def claim_directory(out: Path) -> Iterator[None]:
    """Create `out` and hold its lock. It must hold no earlier result of any kind."""
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror}") from error
    _require_unused(out)
    held = storage.lock(out / _LOCK_FILE, _LOCK_SECONDS)
    if held is None:
        raise InputError(f"another audit is using {out}. Wait for it, or choose another --out.")
    with held:
        _require_unused(out)  # the lock's last holder may have written one
        yield


def write_audit(out: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Write `audit.json` and the report. Returns the document as it is stored."""
    from dpzv.report.writing import write_report

    storage.write_json(out / AUDIT_FILE, fields, 0o644)
    write_report(out)
    return storage.read_json(out / AUDIT_FILE)


def _require_unused(out: Path) -> None:
    names = AUDIT_FILE, "sweep.json", "bench.json"
    if holds_run(out, SERVER) or any((out / name).exists() for name in names):
        raise InputError(
            f"{out} already holds an audit, a run, a sweep or a benchmark, and none is ever "
            "overwritten. Choose another --out."
        )
