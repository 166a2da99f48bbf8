"""`dpzv sweep` and `dpzv report`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from dpzv.cli.options import Settings
from dpzv.cli.terminal import live_progress, say, say_table, show_logs
from dpzv.errors import InputError, RunError


def sweep(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A TOML file with the grid.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The sweep's directory.")],
    settings: Settings = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Insist that --out exists. A sweep always resumes.")
    ] = False,
) -> None:
    """Run a grid of settings times seeds, and pick winners on validation rows."""
    from dpzv.config import parse_settings
    from dpzv.experiments.sweep import run_sweep
    from dpzv.report import sweep_tables as tables

    show_logs()
    if resume and not out.exists():
        raise InputError(f"there is no sweep to resume: {out} does not exist")
    with live_progress() as progress:
        done = run_sweep(
            spec,
            out,
            parse_settings(settings or ()),
            announce=lambda line: print(line, file=sys.stderr, flush=True),
            report=progress,
        )
    say("")
    say_table(*tables.scores_table(done, done["cells"]))
    say(*tables.winners_notes(done), "")
    if (winners := tables.winners_table(done)).rows:
        say_table(*winners)
    say(*done["spent"]["statement"], f"The sweep is in {out}, with report.html")
    if failed := done["counts"]["failed"]:
        causes = "".join(f"\n- {which}: {why}" for which, why in tables.failures(done))
        raise RunError(
            f"{failed} of {len(done['runs'])} runs failed. The same command retries them.{causes}"
        )


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, a sweep or a benchmark.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/report.html.")
    ] = None,
) -> None:
    """Write one self-contained HTML page. It must stay with the server."""
    from dpzv.report.writing import write_report

    say(f"Wrote {write_report(folder, out)}. It holds metrics: keep it from the clients.")
