"""Fine-tuning, audits and sweeps from Python. It imports nothing heavy until it is called."""

import logging
from collections.abc import Callable, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from dpzv.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger("dpzv")

Location: TypeAlias = str | PathLike[str]


def finetune(
    config: Location,
    out: Location,
    *,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Do what `dpzv finetune` does, and return the contents of `result.json`."""
    from dpzv.api import arguments
    from dpzv.api.notebook import progress_bar
    from dpzv.finetuning.config import load_finetune

    path, folder = arguments.path(config, "config", "run.toml"), arguments.path(out, "out", "run")
    loaded = load_finetune(path, arguments.settings(settings))
    from dpzv.finetuning import running

    with progress_bar() as bar:
        return running.finetune(loaded, folder, bool(resume), bar.report).as_dict()


def audit(
    config: Location, out: Location, *, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Do what `dpzv audit` does, and return the contents of `audit.json`.

    A refuted claim raises nothing: there is a warning, and `verdict` is "exceeded".
    """
    from dpzv import storage
    from dpzv.api import arguments
    from dpzv.api.notebook import progress_bar
    from dpzv.config.loading import is_finetune, read_toml
    from dpzv.runs.audit_results import Audit
    from dpzv.runs.directory import AUDIT_FILE

    path, folder = arguments.path(config, "config", "run.toml"), arguments.path(out, "out", "audit")
    overrides = arguments.settings(settings)
    run_audit: Callable[..., Audit]
    if is_finetune(read_toml(path), overrides):
        from dpzv.audits.language import audit_language as run_audit
    else:
        from dpzv.audits.vertical import audit_vertical as run_audit
    with progress_bar() as bar:
        found = run_audit(path, overrides, folder, bar.announce, bar.report)
    if found.verdict == "exceeded":
        log.warning("%s", found.statement[0])
    return storage.read_json(folder / AUDIT_FILE)


def sweep(
    spec: Location,
    out: Location,
    *,
    settings: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Do what `dpzv sweep` does, and return the contents of `sweep.json`. It always resumes.

    A failed run or a refuted claim raises nothing: there is a warning, and it is recorded in
    `counts["failed"]` or `refuted`.
    """
    from dpzv import storage
    from dpzv.api import arguments
    from dpzv.api.notebook import progress_bar
    from dpzv.report.sweep_audits import refutations
    from dpzv.runs.directory import SWEEP_FILE
    from dpzv.sweeps import run_sweep

    path, folder = arguments.path(spec, "spec", "sweep.toml"), arguments.path(out, "out", "sweep")
    overrides, jobs = arguments.settings(settings), arguments.plain(jobs, "jobs")
    with progress_bar() as bar:
        done = run_sweep(
            path, folder, overrides, jobs=jobs, ray=ray, announce=bar.announce, report=bar.report
        )
    for refutation in refutations(done):
        log.warning("%s", refutation)
    return storage.read_json(folder / SWEEP_FILE)


def sweep_frame(
    sweep: Mapping[str, Any] | Location, *, per: Literal["run", "cell"] = "run"
) -> "DataFrame":
    """The rows of a sweep's `runs.csv`, or with `per="cell"` those of its `summary.csv`.

    `sweep` is what `dpzv.sweep` returned, or a sweep's directory.
    """
    from pandas import DataFrame
    from pydantic import ValidationError

    from dpzv.api import arguments
    from dpzv.runs.directory import SWEEP_FILE
    from dpzv.runs.sweep_results import Sweep
    from dpzv.sweeps.summary import cell_rows, run_rows

    if per not in ("run", "cell"):
        raise InputError(f'per must be "run" or "cell", not {per!r}')
    if isinstance(sweep, Mapping):
        try:
            found = Sweep.model_validate(dict(sweep))
        except ValidationError:
            raise InputError(
                "sweep must be what dpzv.sweep returned, or a sweep's directory"
            ) from None
    else:
        found = Sweep.read(arguments.path(sweep, "sweep", "sweep") / SWEEP_FILE)
    frame = DataFrame(run_rows(found) if per == "run" else cell_rows(found))
    for key in found.keys:  # JSON has no infinity, so the file holds it as text
        if key in frame and frame[key].eq("inf").any():
            frame[key] = [float(each) if each == "inf" else each for each in frame[key]]
    return frame
