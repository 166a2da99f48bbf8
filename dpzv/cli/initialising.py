"""`dpzv init`."""

from pathlib import Path
from typing import Annotated

import typer

from dpzv.report.terminal import say, show_logs


def init(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="[PARTY=]FILE...",
            help="The parties' files. The one with the label column is the server's.",
        ),
    ],
    ids: Annotated[
        list[str] | None,
        typer.Option(
            "--id",
            metavar="[PARTY=]COLUMN",
            help="The ID column, of all parties or of one. Repeat it for an ID of several columns.",
        ),
    ] = None,
    label: Annotated[str | None, typer.Option(help="The column to predict.")] = None,
    out: Annotated[Path, typer.Option(help="The config to write.")] = Path("dpzv.toml"),
    cut: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Cut one table into a server and N clients."),
    ] = None,
    client: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A partner whose file you do not have. Repeatable."),
    ] = None,
    epsilon: float = 1.0,
    label_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The label's public range, for a regression."),
    ] = None,
    header: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Column names, if one file has none.")
    ] = None,
    dialect: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[PARTY.]KEY=VALUE",
            help="How all files or one are written, as in decimal=, or bank.encoding=gbk",
        ),
    ] = None,
    sealed: Annotated[
        str | None,
        typer.Option(
            metavar="encrypted|randomised",
            help="Keep the clients' columns from the server, and protect the labels this way.",
        ),
    ] = None,
) -> None:
    """Write a short config for the parties' files."""
    from dpzv.vertical.init_config import InitOptions, init_config

    show_logs()
    keys = [*(dialect or ()), *([f"header={header}"] if header else ())]
    options = InitOptions(files, ids or [], label, label_range, epsilon, client or [], keys, sealed)
    say(*init_config(options, out, cut), f"Wrote {out}. Next: dpzv check {out}")
