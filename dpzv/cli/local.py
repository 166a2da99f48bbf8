"""`dpzv simulate`, `dpzv check` and `dpzv predict`: every party on this machine."""

from pathlib import Path
from typing import Annotated

import typer

from dpzv import storage
from dpzv.cli.options import (
    ConfigPath,
    Explain,
    Head,
    HeadChoice,
    Missing,
    MissingChoice,
    Out,
    Resume,
    Settings,
    named_files,
    read_config,
    run_directory,
)
from dpzv.errors import InputError
from dpzv.report.summaries import show_findings, show_result
from dpzv.report.terminal import live_progress, say, show_logs

_DEMO = Path(__file__).with_name("demo.toml")


def simulate(
    config: Annotated[
        Path | None, typer.Argument(help="A TOML config. Without one: the built-in demo.")
    ] = None,
    settings: Settings = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Train on one machine, with a process for each party."""
    from dpzv.runs.directory import CONFIG_FILE
    from dpzv.vertical import simulation

    show_logs()
    out = run_directory(out, resume, config.stem if config else "demo")
    stored = resume and config is None and (out / CONFIG_FILE).exists()
    loaded = read_config(out / CONFIG_FILE if stored else config or _DEMO, settings)
    folder = out / "frozen.control"
    if (
        config is None
        and not stored
        and loaded.data.dataset == "digits"
        and loaded.method != "frozen"
    ):
        simulation.admit(loaded, out, resume)
        with storage.writing(folder):  # it tells --resume that this run is the demo
            folder.mkdir(parents=True, exist_ok=True)
    with live_progress() as report:
        result, control = simulation.simulate(loaded, out, resume, report), None
        if config is None and folder.is_dir():
            frozen = loaded.model_copy(update={"method": "frozen"})
            control = simulation.simulate(frozen, folder, True, report)
    show_result(result, control)
    say(f"The run is in {out}")


def check(
    config: ConfigPath,
    party: Annotated[str | None, typer.Option(help="Look at this party's file alone.")] = None,
    settings: Settings = None,
) -> None:
    """Show each party's rows and columns, and the privacy plan. Trains nothing."""
    loaded = read_config(config, settings)

    from dpzv.config import SERVER
    from dpzv.vertical.checking import check_all, check_alone
    from dpzv.vertical.inputs import InMemoryInputs
    from dpzv.vertical.simulation import require_files

    show_logs()
    parties = (SERVER, *loaded.client_names)
    named = [name for name in parties if loaded.party(name).data]
    present = [name for name in named if Path(str(loaded.party(name).data)).exists()]
    if party is None and len(named) == 1:
        party = named[0]
    if party is not None:
        show_findings(check_alone(loaded, party))
        return
    try:
        require_files(loaded)
    except InputError as error:
        alone = f". To look at one party's file alone, add --party {present[0]}" if present else ""
        raise InputError(f"{error}{alone}") from None
    show_findings(check_all(loaded, InMemoryInputs()))


def predict(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A finished run.")],
    data: Annotated[
        list[str], typer.Option(metavar="PARTY=FILE...", help="Each party's new rows.")
    ],
    out: Annotated[Path, typer.Option(metavar="SCORES.csv")],
    more_data: Annotated[list[str] | None, typer.Argument(hidden=True)] = None,
    head: Head = HeadChoice.REFIT,
    missing: Missing = MissingChoice.SKIP,
    explain: Explain = False,
    settings: Settings = None,
) -> None:
    """Score new rows with a finished run."""
    from dpzv.config import parse_settings
    from dpzv.runs.directory import stored_config
    from dpzv.runs.outputs import ScoreFiles

    files = named_files("--data", [*data, *(more_data or ())])
    loaded = stored_config(run, parse_settings(settings or ()))
    targets = ScoreFiles("--out", out, loaded, files.values())

    from dpzv.vertical.inputs import InMemoryInputs
    from dpzv.vertical.prediction import Options, predict_locally

    show_logs()
    options = Options(head.value, missing.value, explain)
    scored = predict_locally(loaded, run, options, InMemoryInputs(tables=files))
    scored.write(targets)
    say(f"Scored {len(scored.columns['prediction']):,} rows into {out}")
