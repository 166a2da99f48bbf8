"""Arguments that several commands share."""

import time
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dpzv.errors import InputError

if TYPE_CHECKING:
    from dpzv.config import Config


class HeadChoice(StrEnum):
    REFIT = "refit"
    PRIVATE = "private"


class MissingChoice(StrEnum):
    SKIP = "skip"
    FALLBACK = "fallback"


ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. Repeatable."),
]
Out = Annotated[
    Path | None, typer.Option(help="The run directory. Default: a new one under runs/.")
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")]
Head = Annotated[
    HeadChoice, typer.Option(help="The head that scores. The refit one is not private.")
]
Missing = Annotated[
    MissingChoice,
    typer.Option(help="Rows that a client lacks: leave them out, or score them without it."),
]
Explain = Annotated[
    bool,
    typer.Option("--explain", help="Add each of the server's columns' and each client's share."),
]


def read_config(path: Path, settings: list[str] | None) -> "Config":
    from dpzv.config import load_config, parse_settings

    return load_config(path, parse_settings(settings or ()))


def run_directory(out: Path | None, resume: bool, name: str) -> Path:
    if out is not None:
        return out
    if resume:
        raise InputError("--resume needs --out, the run directory to go on with")
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = (stem + f"-{attempt}" * (attempt > 1) for attempt in range(1, 1000))
    return next(path for fresh in names if not (path := Path("runs", fresh)).exists())


def named_files(option: str, pairs: Iterable[str]) -> dict[str, Path]:
    files = {}
    for pair in pairs:
        name, equals, file = pair.partition("=")
        if not (name and equals and file) or name in files:
            raise InputError(f"{option} needs PARTY=FILE, once for each party, not {pair!r}")
        files[name] = Path(file)
    return files
