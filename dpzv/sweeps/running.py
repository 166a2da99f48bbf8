"""The sweep's directory, and the loop over its runs."""

import dataclasses
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER
from dpzv.config.loading import flatten, read_toml
from dpzv.config.settings import first_difference
from dpzv.errors import DpzvError, InputError
from dpzv.runs.audit_results import Audit
from dpzv.runs.directory import AUDIT_FILE, CONFIG_FILE, SWEEP_FILE, SWEEP_PLOTS, claim, holds_run
from dpzv.runs.progress import ignore
from dpzv.runs.sweep_results import Refutation, Sweep, SweepRun
from dpzv.sweeps.cluster import RayPool, require_ray
from dpzv.sweeps.commands import Command, Outcome, Report, devices, job_for, pending_facts
from dpzv.sweeps.grid import Grid, Trial, expand
from dpzv.sweeps.jobs import Job, LocalPool, Pool, run_jobs
from dpzv.sweeps.summary import CSV_FILES, summarise, write_csv_files

log = logging.getLogger("dpzv.sweep")

_RUNS_FOLDER = "runs"
_MOST_JOBS = 1024


def run_sweep(
    spec: Path,
    out: Path,
    settings: Mapping[str, Any] | None = None,
    *,
    jobs: int | None = None,
    ray: str | None = None,
    announce: Callable[[str], None] = log.info,
    report: Report = ignore,
) -> Sweep:
    """Run whatever `out` still lacks, and return what `sweep.json` holds.

    A run that fails raises nothing: it is recorded, and counted in `counts.failed`. Nor
    does an audit that refutes its claim: it is listed in `refuted`. `jobs` runs go at once, here
    or on the cluster at the address `ray`.
    """
    if jobs is not None and not (type(jobs) is int and 0 < jobs <= _MOST_JOBS):
        raise InputError(f"jobs must be a whole number from 1 to {_MOST_JOBS:,}, not {jobs!r:.40}")
    if ray is not None:
        require_ray(ray)
    grid = expand(spec, settings or {})
    command = grid.command
    _require_same_base(grid, out)  # first, or a lost sweep.json would be blamed on its CSV files
    with claim(out, SWEEP_FILE, (*CSV_FILES, *SWEEP_PLOTS)):
        _require_same_base(grid, out)  # the lock's last holder may have begun a run
        trials = [_under_stored_name(trial, out) for trial in grid.trials]
        runs = [_look_up(command, trial, out) for trial in trials]
        _save(spec.stem, grid, runs, out)
        pending = {at: trial for at, trial in enumerate(trials) if runs[at].status == "pending"}

        def starting() -> Iterator[tuple[int, Trial]]:
            for index, trial in pending.items():
                announce(f"run {index + 1} of {len(runs)}: {trial.name}")
                yield index, trial

        try:
            if pool := _pool(list(pending.values()), out, jobs, ray):
                ended = _side_by_side(pool, command, starting(), out)
            else:
                ended = ((at, _attempt(command, trial, out, report)) for at, trial in starting())
            with closing(ended):
                for index, failure in ended:
                    runs[index] = _settle(command, trials[index], out, failure)
                    _save(spec.stem, grid, runs, out)
                    if pool:
                        done = sum(run.status != "pending" for run in runs)
                        announce(f"{done} of {len(runs)} runs have ended")
        finally:
            sweep = _save(spec.stem, grid, runs, out)
            write_csv_files(sweep, out)
        _illustrate(sweep, out)
        return sweep


def _save(name: str, grid: Grid, runs: Sequence[SweepRun], out: Path) -> Sweep:
    # Every run that may have released something counts, whether or not the grid still holds it.
    begun = [folder for folder in _folders(out) if grid.command.has_begun(folder)]
    sweep = summarise(name, grid, runs, begun)
    if grid.audited:
        from dpzv.audits.verdict import CAVEAT
        from dpzv.sweeps.variance import privacy_variance

        variance = privacy_variance(sweep, grid.winners)
        found = {"refuted": _refutations(begun), "variance": variance, "caveat": CAVEAT}
        sweep = sweep.model_copy(update=found)
    storage.write_json(out / SWEEP_FILE, sweep.as_dict())
    return sweep


def _refutations(folders: Sequence[Path]) -> list[Refutation]:
    """Every audit whose bound exceeds its claim, even if it is unfinished or has left the grid."""
    found = []
    for folder in folders:
        try:
            audit = Audit.read(folder / AUDIT_FILE)
        except InputError:  # there is none yet, or its run is recorded as failed
            continue
        if audit.verdict == "exceeded":
            shared = audit.model_dump(include=set(Refutation.model_fields))
            found.append(Refutation(run=folder.name, **shared))
    return found


def _illustrate(sweep: Sweep, out: Path) -> None:
    # Imported after the runs, so that matplotlib does not count towards their peak memory.
    from dpzv.report.sweep_plots import overview
    from dpzv.report.writing import write_report

    plots = overview(sweep)
    for name in SWEEP_PLOTS:
        if name in plots:
            storage.write_bytes(out / name, plots[name])
        else:
            (out / name).unlink(missing_ok=True)  # it shows an earlier grid
    write_report(out)


def _folders(out: Path) -> list[Path]:
    return sorted((out / _RUNS_FOLDER).glob("*/"))


def _require_same_base(grid: Grid, out: Path) -> None:
    if not any(holds_run(f, SERVER) or (f / AUDIT_FILE).exists() for f in _folders(out)):
        return
    if not (out / SWEEP_FILE).exists():
        raise InputError(
            f"{out / _RUNS_FOLDER} holds runs, but {out / SWEEP_FILE} is missing, so their base "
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


def _under_stored_name(trial: Trial, out: Path) -> Trial:
    """A run that is stored under a former name must not be trained, and paid for, again."""
    for name, omitted in trial.former_names.items():
        path = out / _RUNS_FOLDER / name / CONFIG_FILE
        with suppress(InputError):  # there is no such run
            if omitted.items() <= flatten(read_toml(path)).items():
                return dataclasses.replace(trial, name=name)
    return trial


def _look_up(command: Command, trial: Trial, out: Path) -> SweepRun:
    """How a trial stands before any work is done on it."""
    if trial.problem is not None:
        return _failed(command, trial, trial.problem)
    try:
        return _describe(command, trial, command.outcome(out / _RUNS_FOLDER / trial.name))
    except Exception as error:
        return _failed(command, trial, _cause(error))


def _pool(trials: Sequence[Trial], out: Path, jobs: int | None, ray: str | None) -> Pool | None:
    """None where the runs go one by one, from this process."""
    if ray is None or not trials:
        size = min(jobs or 1, len(trials))
        return LocalPool(size) if size > 1 else None
    ledgers = {trial.config.model_dump()["privacy"]["ledger"] for trial in trials} - {None}
    folders = {out, *(Path(os.path.realpath(ledger)).parent for ledger in ledgers)}
    gpus = any(devices(trial.config) != {"cpu"} for trial in trials)
    return RayPool(ray, jobs, folders, gpus)


def _side_by_side(
    pool: Pool, command: Command, trials: Iterable[tuple[int, Trial]], out: Path
) -> Generator[tuple[int, Exception | None], None, None]:
    def jobs() -> Iterator[tuple[int, Job]]:
        for index, trial in trials:
            command.make_way(folder := out / _RUNS_FOLDER / trial.name)
            yield index, job_for(trial.config, folder)

    with closing(pool):
        yield from run_jobs(pool, jobs())


def _attempt(command: Command, trial: Trial, out: Path, report: Report) -> Exception | None:
    folder = out / _RUNS_FOLDER / trial.name
    try:
        command.make_way(folder)
        command.run(trial.config, folder, report)
    except Exception as error:
        return error
    return None


def _settle(command: Command, trial: Trial, out: Path, failure: Exception | None) -> SweepRun:
    if failure is not None:
        return _failed(command, trial, _cause(failure))
    if (run := _look_up(command, trial, out)).status == "pending":
        folder = out / _RUNS_FOLDER / trial.name
        return _failed(command, trial, f"the run ended, but its result in {folder} is not complete")
    return run


def _describe(command: Command, trial: Trial, outcome: Outcome | None) -> SweepRun:
    facts = command.facts(trial.config) if trial.config else pending_facts()
    settled = outcome._asdict() if outcome else {}
    return SweepRun.model_validate(
        facts.as_dict()
        | {
            "name": trial.name,
            "cell": trial.cell,
            "folder": f"{_RUNS_FOLDER}/{trial.name}",
            "seed": trial.seed,
            "status": "finished" if outcome else "pending",
            "error": None,
            "verdict": None,
            "figures": {},
        }
        | {key: value for key, value in settled.items() if value is not None}
    )


def _failed(command: Command, trial: Trial, why: str) -> SweepRun:
    log.warning("run %s failed: %s", trial.name, why)
    return _describe(command, trial, None).model_copy(update={"status": "failed", "error": why})


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, DpzvError) else f"{type(error).__name__}: {error}"
