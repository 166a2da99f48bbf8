"""The `dpzv` command. Commands import what they need when they run, so that --help is quick."""

import sys
from typing import Annotated

import typer

from dpzv.cli import (
    auditing,
    benchmarking,
    deploying,
    finetuning,
    initialising,
    keys,
    local,
    planning,
    sweeping,
)
from dpzv.errors import DpzvError, RunError
from dpzv.runs.process import Interrupted, interruptible
from dpzv.text import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks would print local variables, labels too
    rich_markup_mode=None,
)
for command in (
    local.simulate,
    initialising.init,
    local.check,
    local.predict,
    planning.privacy,
    deploying.certs,
    deploying.server,
    deploying.client,
    finetuning.finetune,
    auditing.audit,
    sweeping.sweep,
    benchmarking.bench,
    sweeping.report,
):
    app.command()(command)
app.add_typer(keys.app, name="keys")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"dpzv {version('dpzv')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Private vertical federated learning with forward passes only."""


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # a terminal may lack ε
    try:
        with interruptible():
            app()
    except Interrupted as signal_name:
        _fail(RunError(f"interrupted by {signal_name}. A run goes on from here with --resume."))
    except DpzvError as error:
        _fail(error)


def _fail(error: DpzvError) -> None:
    print(f"error: {printable(str(error))}", file=sys.stderr)
    sys.exit(error.exit_code)
