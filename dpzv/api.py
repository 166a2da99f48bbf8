"""The Python API. It imports nothing heavy until it is called."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

    from dpzv.config import Config
    from dpzv.runtime.sources import Supplied

Location: TypeAlias = str | PathLike[str]
Table: TypeAlias = "DataFrame | Location"
Module: TypeAlias = "nn.Module | Callable[[int, int], nn.Module]"


def simulate(
    config: Location,
    out: Location,
    *,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Do what `dpzv simulate` does, and return the contents of `result.json`.

    `settings` maps dotted config keys to values, like `--set`.
    """
    from dpzv.config import load_config
    from dpzv.runtime import simulation

    return simulation.simulate(load_config(Path(config), settings), Path(out), resume)


def train(
    server: Table,
    clients: Mapping[str, Table],
    *,
    label: str,
    out: Location,
    id: str = "id",
    epsilon: float = 1.0,
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train on the parties' tables in this process, and return the contents of `result.json`.

    `modules` maps a client's name to its encoder, and "server" to the head. Each is a module,
    which is copied, or a function from (inputs, outputs) to one.
    """
    from dpzv.runtime.local import run_locally
    from dpzv.runtime.progress import ignore
    from dpzv.runtime.simulation import admit

    config, supplied = _describe(server, clients, label, id, epsilon, settings, modules)
    return admit(config, Path(out), resume, supplied) or run_locally(
        config, Path(out), resume, ignore, supplied
    )


def check(
    server: Table,
    clients: Mapping[str, Table],
    *,
    label: str,
    id: str = "id",
    epsilon: float = 1.0,
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
) -> dict[str, Any]:
    """What `train` would do with these arguments: rows, columns and plan. Spends no budget."""
    from dpzv.runtime.checking import check_all

    return check_all(*_describe(server, clients, label, id, epsilon, settings, modules))


def predict(
    run: Location,
    tables: Mapping[str, Table],
    *,
    head: Literal["refit", "private"] = "refit",
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
) -> "DataFrame":
    """Score new rows, given by party. The refit head's scores must not reach a client.

    `attrs["missing"]` of the result maps each unscored ID to the parties that lack it.
    """
    from pandas import DataFrame

    from dpzv.runtime.folder import stored_config
    from dpzv.runtime.prediction import predict_locally
    from dpzv.runtime.sources import Supplied

    config = stored_config(Path(run), settings)
    scored = predict_locally(config, Path(run), head, Supplied(tables, modules or {}))
    frame = DataFrame(scored.columns)
    frame.attrs["missing"] = scored.missing
    return frame


def _describe(
    server: Table,
    clients: Mapping[str, Table],
    label: str,
    id_column: str,
    epsilon: float,
    settings: Mapping[str, Any] | None,
    modules: Mapping[str, Module] | None,
) -> tuple["Config", "Supplied"]:
    from dpzv.config import SERVER, build_config
    from dpzv.errors import InputError
    from dpzv.runtime.sources import Supplied

    tree = {
        "privacy": {"epsilon": epsilon},
        "network": {"transport": "memory"},
        SERVER: {"id": id_column, "label": label},
        "clients": {name: {"id": id_column} for name in clients},
    }
    tables = {SERVER: server, **clients}
    for name in (modules or {}).keys() - tables.keys():
        raise InputError(f"modules: {name!r} is not a party. The parties are {', '.join(tables)}.")
    return build_config(tree, settings, "the arguments"), Supplied(tables, modules or {})
