"""The sweep's directory, and the loop over its runs."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from dpzv import storage
from dpzv.config import SERVER
from dpzv.config.settings import first_difference
from dpzv.errors import DpzvError, InputError
from dpzv.experiments.sweep.grid import Grid, Run, expand
from dpzv.experiments.sweep.spending import spending
from dpzv.experiments.sweep.summary import RUNS_FOLDER, describe_run, summarise
from dpzv.experiments.sweep.tables import write_tables
from dpzv.runtime.folder import RESULT_FILE, holds_run
from dpzv.runtime.progress import Progress, ignore
from dpzv.runtime.simulation import simulate

log = logging.getLogger("dpzv.sweep")

SWEEP_FILE = "sweep.json"
_LOCK_FILE = ".sweep.lock"
_LOCK_SECONDS = 0.5


def run_sweep(
    spec: Path,
    out: Path,
    settings: Mapping[str, Any] | None = None,
    *,
    announce: Callable[[str], None] = log.info,
    report: Callable[[Progress], None] = ignore,
) -> dict[str, Any]:
    """Run whatever `out` still lacks, and return `sweep.json`.

    A run that fails raises nothing: it is recorded, and counted in `counts["failed"]`.
    """
    grid = expand(spec, settings or {})
    with _claim(out):
        _require_same_base(grid, out)
        rows = {run.name: _found(run, out) for run in grid.runs}

        def save() -> dict[str, Any]:
            document = {"name": spec.stem, **summarise(grid, list(rows.values()))}
            storage.write_json(out / SWEEP_FILE, document | {"spent": spending(_begun(out))}, 0o644)
            return storage.read_json(out / SWEEP_FILE)

        save()
        try:
            for number, run in enumerate(grid.runs, 1):
                if rows[run.name]["status"] == "pending":
                    announce(f"run {number} of {len(rows)}: {run.name}")
                    rows[run.name] = _attempt(run, out, report)
                    save()
        finally:
            document = save()
            write_tables(document, out)
        _illustrate(document, out)
        return document


def _illustrate(document: Mapping[str, Any], out: Path) -> None:
    # Imported after the runs, so that matplotlib does not count towards their peak memory.
    from dpzv.report.sweep_plots import FILES, overview
    from dpzv.report.writing import write_report

    plots = overview(document)
    for name in FILES:
        if name in plots:
            storage.write_bytes(out / name, plots[name], 0o644)
        else:
            (out / name).unlink(missing_ok=True)  # it shows an earlier grid
    write_report(out)


def _claim(out: Path) -> BinaryIO:
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is a file, not a folder")
    if holds_run(out, SERVER) or (out / "bench.json").exists():
        raise InputError(f"{out} holds a single run or a benchmark. Choose another --out.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {out}: {error.strerror}") from error
    held = storage.lock(out / _LOCK_FILE, _LOCK_SECONDS)
    if held is None:
        raise InputError(f"another sweep is using {out}. Wait for it, or choose another --out.")
    return held


def _begun(out: Path) -> list[Path]:
    """Every run that may have released something, whether or not the grid still holds it."""
    return [
        folder for folder in sorted((out / RUNS_FOLDER).glob("*/")) if holds_run(folder, SERVER)
    ]


def _require_same_base(grid: Grid, out: Path) -> None:
    if not _begun(out):
        return
    if not (out / SWEEP_FILE).exists():
        raise InputError(
            f"{out / RUNS_FOLDER} holds runs, but {out / SWEEP_FILE} is missing, so their base "
            "config cannot be checked. Restore the file, or choose another --out."
        )
    stored = storage.read_json(out / SWEEP_FILE).get("base", {})
    if difference := first_difference(grid.base, stored):
        key, now, then = difference
        raise InputError(
            f"the base config of the sweep in {out} has changed: {key} was {then}, and is now "
            f"{now}. Its runs would not be comparable. Undo the change, vary the key in [grid], "
            "or choose another --out."
        )


def _found(run: Run, out: Path) -> dict[str, Any]:
    """A run's row before any work is done on it."""
    path = out / RUNS_FOLDER / run.name / RESULT_FILE
    if run.problem is not None:
        return _failed(run, run.problem)
    try:
        return describe_run(run, storage.read_json(path) if path.exists() else None)
    except Exception as error:
        return _failed(run, _cause(error))


def _attempt(run: Run, out: Path, report: Callable[[Progress], None]) -> dict[str, Any]:
    assert run.config is not None
    folder = out / RUNS_FOLDER / run.name
    try:
        return describe_run(run, simulate(run.config, folder, folder.exists(), report))
    except Exception as error:
        return _failed(run, _cause(error))


def _failed(run: Run, cause: str) -> dict[str, Any]:
    log.warning("run %s failed: %s", run.name, cause)
    return describe_run(run, None) | {"status": "failed", "error": cause}


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, DpzvError) else f"{type(error).__name__}: {error}"
