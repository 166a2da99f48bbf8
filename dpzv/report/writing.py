"""Find what a directory holds, and write its page."""

from collections.abc import Callable
from pathlib import Path

from jinja2 import UndefinedError

from dpzv import storage
from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.report.audit import audit_page
from dpzv.report.bench import bench_page
from dpzv.report.language_audit import language_audit_page
from dpzv.report.partner_audit import partner_audit_page
from dpzv.report.run import finetune_page, vertical_page
from dpzv.report.sweep import sweep_page
from dpzv.runs.audit_results import PartnerAudit, VerticalAudit
from dpzv.runs.bench_results import Benchmark
from dpzv.runs.directory import (
    AUDIT_FILE,
    BENCH_FILE,
    REPORT_FILE,
    RESULT_FILE,
    RUN_FILE,
    SWEEP_FILE,
    holds_run,
)
from dpzv.runs.language_audit_results import LanguageAudit
from dpzv.runs.results import FinetuneResult, read_result
from dpzv.runs.sweep_results import Sweep
from dpzv.text import cause


def _audit_page(path: Path) -> str:
    fields = storage.read_json(path)
    if fields.get("kind") == "partner":
        return partner_audit_page(PartnerAudit.parse(fields, path))
    if fields.get("kind") == "finetune":
        return language_audit_page(LanguageAudit.parse(fields, path), path.parent)
    return audit_page(VerticalAudit.parse(fields, path))


def _result_page(path: Path) -> str:
    result = read_result(path)
    if isinstance(result, FinetuneResult):
        return finetune_page(result, path.parent)
    return vertical_page(result, path.parent)


def _partner_page(path: Path) -> str:
    from dpzv.report.partner import partner_page  # a client's terms need torch

    return partner_page(path.parent)


# The first of these that a directory holds is shown.
_PAGES: dict[str, Callable[[Path], str]] = {
    AUDIT_FILE: _audit_page,
    RESULT_FILE: _result_page,
    SWEEP_FILE: lambda path: sweep_page(Sweep.read(path)),
    BENCH_FILE: lambda path: bench_page(Benchmark.read(path)),
}


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Returns the page's path, by default `report.html` in `folder`."""
    source, out = _source(folder), out or folder / REPORT_FILE
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / REPORT_FILE}.")
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} exists and is not an HTML file, so it is not overwritten")
    try:
        page = _PAGES.get(source.name, _partner_page)(source)
    except (LookupError, ValueError, TypeError, ArithmeticError, UndefinedError) as error:
        # Each key has its type, but they can still contradict each other.
        raise InputError(
            f"{source} is damaged, or was not written by dpzv: {cause(error)}"
        ) from error
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out.parent}: {error.strerror}") from error
    storage.write_bytes(out, page.encode())
    return out


def is_clients(folder: Path) -> bool:
    """Whether the page of `folder` is a client's own, and so holds no metric."""
    source = _source(folder)
    if source.name == AUDIT_FILE:
        return storage.read_json(source).get("kind") == "partner"
    return source.name == RUN_FILE


def _source(folder: Path) -> Path:
    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    for name in _PAGES:
        if (folder / name).exists():
            return folder / name
    if holds_run(folder, SERVER):
        raise InputError(f"the run in {folder} has not finished. Go on with it by --resume.")
    if (folder / RUN_FILE).exists():
        if folder.resolve().name == SERVER:
            raise InputError(f"{folder} is the server's own folder. Name the one above it.")
        return folder / RUN_FILE
    records = sorted(folder.glob(f"*/{RUN_FILE}"))
    if len(records) == 1:
        return records[0]
    if records:
        names = ", ".join(str(record.parent) for record in records)
        raise InputError(f"{folder} holds the folders of several clients. Name one: {names}")
    raise InputError(
        f"{folder} holds no run, sweep or benchmark, and no audit: none of {', '.join(_PAGES)}, "
        f"and no client's {RUN_FILE}"
    )
