"""An audit's directory: `audit.json` and its page."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.errors import InputError
from dpzv.runs.directory import AUDIT_FILE, claim


@contextmanager
def claim_directory(out: Path) -> Iterator[None]:
    """Create `out` and hold its lock. It must hold no earlier result of any kind."""
    with claim(out, AUDIT_FILE):
        if (out / AUDIT_FILE).exists():
            raise InputError(
                f"{out} already holds an audit, and none is ever overwritten. Choose another --out."
            )
        yield


def write_audit(out: Path, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Write `audit.json` and the report. Returns the document as it is stored."""
    from dpzv.report.writing import write_report

    storage.write_json(out / AUDIT_FILE, fields)
    write_report(out)
    return storage.read_json(out / AUDIT_FILE)
