"""Find what a directory holds, and write its page."""

from collections.abc import Callable
from pathlib import Path

from dpzv import storage
from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.report.bench_page import bench_page
from dpzv.report.markup import Html
from dpzv.report.run_page import run_page
from dpzv.report.sweep_page import sweep_page
from dpzv.report.wording import Tree
from dpzv.runs.directory import (
    AUDIT_FILE,
    BENCH_FILE,
    REPORT_FILE,
    RESULT_FILE,
    SWEEP_FILE,
    holds_run,
)


def _audit_page(audit: Tree, folder: Path) -> Html:
    if audit["kind"] == "finetune":
        from dpzv.report.language_audit_page import language_audit_page

        return language_audit_page(audit, folder)
    from dpzv.report.audit_page import audit_page

    return audit_page(audit, folder)


def _result_page(result: Tree, folder: Path) -> Html:
    if result.get("kind") == "finetune":
        from dpzv.report.finetune_page import finetune_page

        return finetune_page(result, folder)
    return run_page(result, folder)


# The first of these that a directory holds is shown.
_PAGES: dict[str, Callable[[Tree, Path], Html]] = {
    AUDIT_FILE: _audit_page,
    RESULT_FILE: _result_page,
    SWEEP_FILE: sweep_page,
    BENCH_FILE: bench_page,
}


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Returns the page's path, by default `report.html` in `folder`."""
    source, out = _source(folder), out or folder / REPORT_FILE
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file, such as {out / REPORT_FILE}.")
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} exists and is not an HTML file, so it is not overwritten")
    try:
        page = _PAGES[source.name](storage.read_json(source), folder)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{source} is damaged, or was not written by dpzv: {cause}") from error
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out.parent}: {error.strerror}") from error
    storage.write_bytes(out, page.encode())
    return out


def _source(folder: Path) -> Path:
    if not folder.is_dir():
        raise InputError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}")
    for name in _PAGES:
        if (folder / name).exists():
            return folder / name
    if holds_run(folder, SERVER):
        raise InputError(f"the run in {folder} has not finished. Go on with it by --resume.")
    raise InputError(
        f"{folder} holds no run, sweep or benchmark, and no audit: none of {', '.join(_PAGES)}"
    )
