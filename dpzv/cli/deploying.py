"""`dpzv certs`, `dpzv server` and `dpzv client`."""

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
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
from dpzv.runs.process import Interrupted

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
    serve: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Score rows over HTTP here, with the finished run."),
    ] = None,
    http_certs: Annotated[
        Path | None, typer.Option(help="cert.pem and key.pem for --serve. Default: --certs.")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="The bearer token for --serve. Default: $DPZV_TOKEN.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Run the party that holds the labels."""
    loaded, endpoint = read_config(config, settings), _endpoint(listen, certs, insecure, None)
    out = _run_directory(out, resume, check, predict, serve)
    if serve is None and (http_certs or token_file):
        raise InputError("--http-certs and --token-file need --serve")
    if serve is not None:
        if not (find_spec("fastapi") and find_spec("uvicorn")):
            raise InputError("--serve needs FastAPI and uvicorn: pip install 'dpzv[serve]'")
        from dpzv.serving.access import Access
        from dpzv.serving.server import serve_scores
        from dpzv.transport.channel import Address
        from dpzv.vertical.prediction import Options

        access = Access.choose(Address.parse(serve), certs, http_certs, token_file)
        options = Options(head.value, explain=explain)
        _until_signalled(partial(serve_scores, loaded, out, options, endpoint, access))
    elif check:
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
        from dpzv.vertical import deployment

        show_result(deployment.serve(loaded, out, endpoint, resume, report=logged_progress()))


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
    serve: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Answer a serving server from these rows.")
    ] = None,
    settings: Settings = None,
) -> None:
    """Run a party that holds columns."""
    loaded, endpoint = read_config(config, settings), _endpoint(server, certs, insecure, name)
    out = _run_directory(out, resume, check, predict, serve)
    if serve is not None:
        from dpzv.serving.client import serve_rows

        _until_signalled(partial(serve_rows, loaded, name, out, serve, endpoint))
    elif check:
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


def _until_signalled(serve: Callable[[threading.Event], None]) -> None:
    """SIGTERM or Ctrl-C is the usual end of serving, and no failure."""
    gc.freeze()  # or each full collection would stall a request, to walk through torch's objects
    sys.setswitchinterval(0.001)  # so that loading a file delays the answers little
    with suppress(Interrupted):
        serve(threading.Event())


def _run_directory(
    out: Path | None, resume: bool, check: bool, predict: Path | None, serve: object
) -> Path:
    if resume + check + (predict is not None) + (serve is not None) > 1:
        raise InputError("give at most one of --resume, --check, --predict and --serve")
    if out is None and not check:
        raise InputError("give --out, the run directory")
    return out or Path()
