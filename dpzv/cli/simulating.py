"""`dpzv simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from dpzv import storage
from dpzv.cli.options import Out, Resume, Settings, read_config, run_directory
from dpzv.cli.summaries import show_result
from dpzv.cli.terminal import live_progress, say, show_logs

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
