"""`dpzv sweep` and `dpzv report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpzv.cli.options import Settings
from dpzv.errors import InputError, RunError
from dpzv.report.terminal import announce, live_progress, say, say_table, show_logs

if TYPE_CHECKING:
    from dpzv.runs.sweep_results import Sweep


def sweep(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML file with the grid.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's directory.")],
    settings: Settings = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Insist that --out exists. A sweep always resumes.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="How many runs go side by side.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
) -> None:
    """Repeat simulate, finetune or audit over a grid times seeds, and compare the cells."""
    from dpzv.config import parse_settings
    from dpzv.report import sweep_tables as tables
    from dpzv.report.sweep_audits import refutations
    from dpzv.sweeps import run_sweep

    show_logs()
    if resume and not out.exists():
        raise InputError(f"there is no sweep to resume: {out} does not exist")
    with live_progress() as progress:
        overrides = parse_settings(settings or ())
        done = run_sweep(
            spec, out, overrides, jobs=jobs, ray=ray, announce=announce, report=progress
        )
    say("")
    if done.kind == "finetune" or not done.audited:
        say_table(*tables.scores_table(done, done.cells))
    say(*tables.winners_notes(done), "")
    if (winners := tables.winners_table(done)).rows:
        say_table(*winners)
    if done.audited:
        _show_audits(done)
    say(*done.spent.statement, f"The sweep is in {out}, with report.html")
    problems = refutations(done)
    if failed := done.counts.failed:
        problems.append(f"{failed} of {len(done.runs)} runs failed. The same command retries them.")
        problems += [f"- {which}: {why}" for which, why in tables.failures(done)]
    if problems:
        raise RunError("\n".join(problems))


def _show_audits(done: "Sweep") -> None:
    from dpzv.report import sweep_audits as audits

    if (table := audits.audits_table(done)).rows:
        say_table(*table)
    for group in done.variance:
        lines = audits.conclusions(done, group) + audits.limits(group)
        say(f"{audits.group_title(done, group)}:", *(f"- {line}" for line in lines), "")
        if (table := audits.regression_table(group)).rows:
            say_table(*table)
    say(done.caveat)


def report(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="DIR", help="A run, a client's folder, a sweep, an audit or a benchmark."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write one self-contained HTML page. The server's stays with it, and a client has its own."""
    from dpzv.report.writing import is_clients, write_report

    page = write_report(folder, out)
    if is_clients(folder):
        say(f"Wrote {page}. It describes this client's columns, and holds no metric.")
    else:
        say(f"Wrote {page}. No ε covers its metrics: do not pass it on.")
