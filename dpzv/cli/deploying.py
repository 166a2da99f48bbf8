"""`dpzv certs`, `dpzv server` and `dpzv client`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpzv.cli.options import (
    ConfigPath,
    Explain,
    Head,
    HeadChoice,
    Missing,
    MissingChoice,
    Resume,
    Settings,
    read_config,
)
from dpzv.errors import InputError
from dpzv.report.summaries import show_findings, show_result
from dpzv.report.terminal import logged_progress, say, show_logs

if TYPE_CHECKING:
    from dpzv.vertical.deployment import Endpoint

Out = Annotated[Path | None, typer.Option(help="The run directory. --check needs none.")]
Certs = Annotated[Path | None, typer.Option(help="This party's ca.pem, cert.pem and key.pem.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="No encryption or authentication.")]
Check = Annotated[
    bool, typer.Option("--check", help="Connect, compare settings and match IDs. Spends no budget.")
]
Predict = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Score these new rows with the finished run.")
]


def certs(
    server: Annotated[
        list[str], typer.Option(metavar="HOST", help="A name or address that clients dial.")
    ],
    client: Annotated[list[str], typer.Option(metavar="NAME...", help="The clients' names.")],
    out: Annotated[Path, typer.Option(help="Gets one folder for each party.")],
    more_clients: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    days: Annotated[int, typer.Option(min=1, max=36_500, help="How long they are valid.")] = 365,
) -> None:
    """Make certificates for mutual TLS."""
    from dpzv.transport.certificates import issue

    folders = issue(out, server, [*client, *(more_clients or ())], days)
    say("Give each party its own folder, and no other:", *(f"  {folder}" for folder in folders))


def server(
    config: ConfigPath,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients connect.")],
    out: Out = None,
    resume: Resume = False,
    certs: Certs = None,
    insecure: Insecure = False,
    check: Check = False,
    predict: Predict = None,
    scores: Annotated[
        Path | None, typer.Option(help="Where --predict writes. Default: OUT/server/scores.csv.")
    ] = None,
    head: Head = HeadChoice.REFIT,
    missing: Missing = MissingChoice.SKIP,
    explain: Explain = False,
    settings: Settings = None,
) -> None:
    """Run the party that holds the labels."""
    loaded, endpoint = read_config(config, settings), _endpoint(listen, certs, insecure, None)
    out = _run_directory(out, resume, check, predict)
    if check:
        from dpzv.vertical.checking import check_as_server

        show_findings(check_as_server(loaded, endpoint))
    elif predict:
        from dpzv.runs.outputs import ScoreFiles
        from dpzv.vertical.joint_prediction import predict_as_server
        from dpzv.vertical.prediction import Options

        scores = scores or out / "server" / "scores.csv"
        targets = ScoreFiles("--scores", scores, loaded, [predict, config])
        options = Options(head.value, missing.value, explain)
        predict_as_server(loaded, out, predict, options, endpoint).write(targets)
        say(f"The scores are in {scores}")
    else:
        from dpzv.vertical.deployment import serve

        show_result(serve(loaded, out, endpoint, resume, report=logged_progress()))


def client(
    config: ConfigPath,
    name: Annotated[str, typer.Option(help="This client's name in the config.")],
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server to dial.")],
    out: Out = None,
    resume: Resume = False,
    certs: Certs = None,
    insecure: Insecure = False,
    check: Check = False,
    predict: Predict = None,
    settings: Settings = None,
) -> None:
    """Run a party that holds columns."""
    loaded, endpoint = read_config(config, settings), _endpoint(server, certs, insecure, name)
    out = _run_directory(out, resume, check, predict)
    if check:
        from dpzv.vertical.checking import check_as_client

        show_findings(check_as_client(loaded, name, endpoint))
    elif predict:
        from dpzv.vertical.joint_prediction import predict_as_client

        predict_as_client(loaded, name, out, predict, endpoint)
    else:
        from dpzv.vertical.deployment import join

        join(loaded, name, out, endpoint, resume, report=logged_progress(name))


def _endpoint(address: str, certs: Path | None, insecure: bool, client: str | None) -> "Endpoint":
    from dpzv.transport.channel import Address
    from dpzv.transport.tls import Identity
    from dpzv.vertical.deployment import Endpoint

    show_logs(stamped=True)
    if (certs is not None) == insecure:
        raise InputError("give either --certs DIR (see `dpzv certs`) or --insecure, but not both")
    return Endpoint(Address.parse(address), Identity.load(certs, client) if certs else None)


def _run_directory(out: Path | None, resume: bool, check: bool, predict: Path | None) -> Path:
    if resume + check + (predict is not None) > 1:
        raise InputError("give at most one of --resume, --check and --predict")
    if out is None and not check:
        raise InputError("give --out, the run directory")
    return out or Path()
