"""The Python API. It imports nothing heavy until it is called."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from dpzv.api.experiments import Location

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import nn

    from dpzv.config import Config
    from dpzv.vertical.inputs import InMemoryInputs

Table: TypeAlias = "DataFrame | Location"
IdColumns: TypeAlias = Hashable | Sequence[Hashable] | Mapping[str, Hashable | Sequence[Hashable]]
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
    from dpzv.api import arguments
    from dpzv.config import load_config
    from dpzv.vertical import simulation

    loaded = load_config(arguments.path(config, "config", "run.toml"), arguments.settings(settings))
    return simulation.simulate(loaded, arguments.path(out, "out", "run"), bool(resume)).as_dict()


def train(
    server: Table,
    clients: Mapping[str, Table],
    *,
    label: Hashable,
    out: Location,
    id: IdColumns = "id",
    epsilon: float = 1.0,
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train on the parties' tables in this process, and return the contents of `result.json`.

    `id` names the ID column or columns, for all parties or in a mapping by party.
    `modules` maps a client's name to its encoder, and "server" to the head. Each is a module,
    which is copied, or a function from (inputs, outputs) to one.
    """
    from dpzv.api import arguments
    from dpzv.runs.progress import ignore
    from dpzv.vertical.in_memory import run_locally
    from dpzv.vertical.simulation import admit

    config, supplied = _describe(server, clients, label, id, epsilon, settings, modules)
    folder, resume = arguments.path(out, "out", "run"), bool(resume)
    finished = admit(config, folder, resume, supplied)
    return (finished or run_locally(config, folder, resume, ignore, supplied)).as_dict()


def check(
    server: Table,
    clients: Mapping[str, Table],
    *,
    label: Hashable,
    id: IdColumns = "id",
    epsilon: float = 1.0,
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
) -> dict[str, Any]:
    """What `train` would do with these arguments: rows, columns and plan. Spends no budget."""
    from dpzv.vertical.checking import check_all

    return check_all(*_describe(server, clients, label, id, epsilon, settings, modules)).as_dict()


def predict(
    run: Location,
    tables: Mapping[str, Table],
    *,
    head: Literal["refit", "private"] = "refit",
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
    keep_types: bool = False,
    missing: Literal["skip", "fallback"] = "skip",
    explain: bool = False,
) -> "DataFrame":
    """Score new rows, given by party. The refit head's scores must not reach a client.

    IDs and classes are text, unless `keep_types` asks for the types of the caller's tables.
    `attrs["missing"]` of the result maps each unscored ID to the parties that lack it. With
    `missing="fallback"`, a row that clients lack is scored without them, and `missing_at` names
    them. `explain` adds each of the server's columns' and each client's share of the logit.
    """
    from pandas import DataFrame

    from dpzv import storage
    from dpzv.api import arguments
    from dpzv.config import SERVER
    from dpzv.runs.directory import RUN_FILE, stored_config
    from dpzv.vertical.caller_types import with_caller_types
    from dpzv.vertical.inputs import InMemoryInputs
    from dpzv.vertical.prediction import Options, predict_locally

    folder = arguments.path(run, "run", "run")
    supplied = InMemoryInputs(arguments.tables(tables, "tables"), arguments.modules(modules))
    config = stored_config(folder, arguments.settings(settings))
    choices = arguments.plain(head, "head"), arguments.plain(missing, "missing")
    scored = predict_locally(config, folder, Options(*choices, bool(explain)), supplied)
    frame = DataFrame(scored.columns)
    frame.attrs["missing"] = scored.missing
    if not keep_types:
        return frame
    record = storage.read_checked_json(folder / SERVER / RUN_FILE)
    return with_caller_types(frame, scored.missing_ids, config, supplied.tables, record)


def _describe(
    server: Table,
    clients: Mapping[str, Table],
    label: Hashable,
    id_columns: IdColumns,
    epsilon: float,
    settings: Mapping[str, Any] | None,
    modules: Mapping[str, Module] | None,
) -> tuple["Config", "InMemoryInputs"]:
    from dpzv.api import arguments
    from dpzv.config import SERVER, build_config
    from dpzv.vertical.inputs import InMemoryInputs

    partners = arguments.tables(clients, "clients")
    tables = {SERVER: arguments.table(server, "server"), **partners}
    ids, own = arguments.id_columns(id_columns, tables), arguments.modules(modules)
    arguments.require_parties(own, tables, "modules")
    tree = {
        "privacy": {"epsilon": arguments.plain(epsilon, "epsilon")},
        "network": {"transport": "memory"},
        SERVER: {"id": ids[SERVER], "label": arguments.plain(label, SERVER, "label")},
        "clients": {name: {"id": ids[name]} for name in partners},
    }
    config = build_config(tree, arguments.settings(settings), "the arguments")
    return config, InMemoryInputs(tables, own)
