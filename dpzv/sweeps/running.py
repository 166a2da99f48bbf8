"""The sweep's directory, and the loop over its runs."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER
from dpzv.config.settings import first_difference
from dpzv.errors import DpzvError, InputError
from dpzv.runs.directory import AUDIT_FILE, SWEEP_FILE, SWEEP_PLOTS, claim, holds_run
from dpzv.runs.progress import ignore
from dpzv.sweeps.grid import Grid, Run, expand
from dpzv.sweeps.kinds import Kind, Report, Row
from dpzv.sweeps.spending import spending
from dpzv.sweeps.summary import RUNS_FOLDER, describe_run, summarise
from dpzv.sweeps.tables import TABLES, write_tables

log = logging.getLogger("dpzv.sweep")


def run_sweep(
    spec: Path,
    out: Path,
    settings: Mapping[str, Any] | None = None,
    *,
    announce: Callable[[str], None] = log.info,
    report: Report = ignore,
) -> dict[str, Any]:
    """Run whatever `out` still lacks, and return `sweep.json`.

    A run that fails raises nothing: it is recorded, and counted in `counts["failed"]`. Nor
    does an audit that refutes its claim: it is listed in `refuted`.
    """
    grid = expand(spec, settings or {})
    with claim(out, SWEEP_FILE, (*TABLES, *SWEEP_PLOTS)):
        _require_same_base(grid, out)
        rows = {run.name: _found(grid.kind, run, out) for run in grid.runs}

        def save() -> dict[str, Any]:
            document = {"name": spec.stem, **summarise(grid, list(rows.values()))}
            begun = _begun(grid.kind, out)
            document["spent"] = spending(grid.kind, begun)
            if grid.audited:
                document |= _audit_findings(grid, document, begun)
            storage.write_json(out / SWEEP_FILE, document)
            return storage.read_json(out / SWEEP_FILE)

        save()
        try:
            for number, run in enumerate(grid.runs, 1):
                if rows[run.name]["status"] == "pending":
                    announce(f"run {number} of {len(rows)}: {run.name}")
                    rows[run.name] = _attempt(grid.kind, run, out, report)
                    save()
        finally:
            document = save()
            write_tables(document, out)
        _illustrate(document, out)
        return document


def _audit_findings(grid: Grid, document: Row, begun: list[Path]) -> Row:
    from dpzv.audits.verdict import CAVEAT
    from dpzv.sweeps.audits import refutations
    from dpzv.sweeps.variance import privacy_variance

    variance = privacy_variance(grid, document["cells"], document["runs"])
    return {"refuted": refutations(begun), "variance": variance, "caveat": CAVEAT}


def _illustrate(document: Mapping[str, Any], out: Path) -> None:
    # Imported after the runs, so that matplotlib does not count towards their peak memory.
    from dpzv.report.sweep_plots import overview
    from dpzv.report.writing import write_report

    plots = overview(document)
    for name in SWEEP_PLOTS:
        if name in plots:
            storage.write_bytes(out / name, plots[name])
        else:
            (out / name).unlink(missing_ok=True)  # it shows an earlier grid
    write_report(out)


def _begun(kind: Kind, out: Path) -> list[Path]:
    """Every run that may have released something, whether or not the grid still holds it."""
    return [folder for folder in _folders(out) if kind.has_begun(folder)]


def _folders(out: Path) -> list[Path]:
    return sorted((out / RUNS_FOLDER).glob("*/"))


def _require_same_base(grid: Grid, out: Path) -> None:
    if not any(holds_run(f, SERVER) or (f / AUDIT_FILE).exists() for f in _folders(out)):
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


def _found(kind: Kind, run: Run, out: Path) -> Row:
    """A run's row before any work is done on it."""
    if run.problem is not None:
        return _failed(kind, run, run.problem)
    try:
        return describe_run(kind, run, kind.findings(out / RUNS_FOLDER / run.name))
    except Exception as error:
        return _failed(kind, run, _cause(error))


def _attempt(kind: Kind, run: Run, out: Path, report: Report) -> Row:
    try:
        return describe_run(kind, run, kind.run(run.config, out / RUNS_FOLDER / run.name, report))
    except Exception as error:
        return _failed(kind, run, _cause(error))


def _failed(kind: Kind, run: Run, why: str) -> Row:
    log.warning("run %s failed: %s", run.name, why)
    return describe_run(kind, run, None) | {"status": "failed", "error": why}


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, DpzvError) else f"{type(error).__name__}: {error}"
