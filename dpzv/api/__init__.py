"""The Python API. It imports nothing heavy until it is called."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from dpzv.api.experiments import Location
from dpzv.errors import InputError

if TYPE_CHECKING:
    from datasets import Dataset
    from numpy.typing import NDArray
    from pandas import DataFrame, Series
    from torch import Tensor, nn

    from dpzv.api.sources import Source
    from dpzv.config import Config
    from dpzv.vertical.inputs import InMemoryInputs

Table: TypeAlias = "DataFrame | Series | NDArray[Any] | Tensor | Dataset | Location"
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
    from dpzv.api.notebook import progress_bar
    from dpzv.config import load_config
    from dpzv.vertical import simulation

    loaded = load_config(arguments.path(config, "config", "run.toml"), arguments.settings(settings))
    folder = arguments.path(out, "out", "run")
    with progress_bar() as bar:
        return simulation.simulate(loaded, folder, bool(resume), bar.report).as_dict()


def train(
    server: "Table | Sequence[Any]",
    clients: Mapping[str, Table],
    *,
    label: Hashable,
    out: Location,
    id: IdColumns = "id",
    epsilon: float = 1.0,
    settings: Mapping[str, Any] | None = None,
    modules: Mapping[str, Module] | None = None,
    resume: bool = False,
    callback: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Train on the parties' tables in this process, and return the contents of `result.json`.

    `id` names the ID column or columns, for all parties or in a mapping by party. Rows without
    any, as in arrays, are aligned by position, and `id=None` asks for that. `server` may be a
    vector of labels, to which `label` then gives a name.
    `modules` maps a client's name to its encoder, and "server" to the head. Each is a module,
    which is copied, or a function from (inputs, outputs) to one.
    `callback` gets the server's row for each step and evaluation. It cannot stop or steer the run.
    """
    from dpzv.api import arguments
    from dpzv.api.notebook import progress_bar
    from dpzv.api.observer import Observer
    from dpzv.vertical.in_memory import run_locally
    from dpzv.vertical.simulation import admit

    config, supplied = _describe(server, clients, label, id, epsilon, settings, modules)
    if callback is not None:
        supplied = replace(supplied, observer=Observer(callback))
    folder, resume = arguments.path(out, "out", "run"), bool(resume)
    finished = admit(config, folder, resume, supplied)
    with progress_bar() as bar:
        return (finished or run_locally(config, folder, resume, bar.report, supplied)).as_dict()


def check(
    server: "Table | Sequence[Any]",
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
    from dpzv.api import arguments, sources
    from dpzv.config import SERVER
    from dpzv.runs.directory import RUN_FILE, stored_config
    from dpzv.vertical.caller_types import with_caller_types
    from dpzv.vertical.prediction import Options, predict_locally

    folder = arguments.path(run, "run", "run")
    given, own = sources.read_all(tables, "tables"), arguments.modules(modules)
    config = stored_config(folder, arguments.settings(settings))
    ids = {party: config.party(party).id_columns for party in given}
    _require_trained_widths(config, folder, given)
    unnumbered = not any(source.has(ids[party]) for party, source in given.items())
    positional = unnumbered and config.server.id == sources.POSITION
    if positional := positional or sources.by_position(given, ids):
        given = sources.numbered(given, ids)
    supplied = _supply(given, ids, own)
    choices = arguments.plain(head, "head"), arguments.plain(missing, "missing")
    scored = predict_locally(config, folder, Options(*choices, bool(explain)), supplied)
    frame = DataFrame(scored.columns)
    frame.attrs["missing"] = scored.missing
    if not keep_types:
        return frame.astype(dict.fromkeys(config.server.id_columns, int)) if positional else frame
    record = storage.read_checked_json(folder / SERVER / RUN_FILE)
    return with_caller_types(frame, scored.missing_ids, config, supplied.tables, record)


def _describe(
    server: "Table | Sequence[Any]",
    clients: Mapping[str, Table],
    label: Hashable,
    id_columns: IdColumns,
    epsilon: float,
    settings: Mapping[str, Any] | None,
    modules: Mapping[str, Module] | None,
) -> tuple["Config", "InMemoryInputs"]:
    from dpzv.api import arguments, sources
    from dpzv.config import SERVER, build_config
    from dpzv.vertical.planning import FEWEST_ROWS

    partners = sources.read_all(clients, "clients")
    labels, label = sources.read_server(server, arguments.plain(label, SERVER, "label"))
    given, own = {SERVER: labels, **partners}, arguments.modules(modules)
    arguments.require_parties(own, given, "modules")
    overrides = arguments.settings(settings)
    ids = _stated_ids(id_columns, given, overrides)
    if ids is None or sources.by_position(given, ids):
        if ids is not None:
            _require_unstated(ids)
            sources.require_no_shared_column(given)
        ids = {party: [sources.POSITION] for party in given}
        given = sources.numbered(given, ids)
        if (rows := given[SERVER].rows) < FEWEST_ROWS:
            raise InputError(f"training needs at least {FEWEST_ROWS} rows, and has {rows}")
    supplied = _supply(given, ids, own)
    sections: dict[str, dict[str, Any]] = {party: {"id": ids[party]} for party in given}
    for party, pixels in supplied.images.items():
        sections[party]["image_shape"] = list(pixels.shape[1:])
    tree = {
        "privacy": {"epsilon": arguments.plain(epsilon, "epsilon")},
        "network": {"transport": "memory"},
        SERVER: sections[SERVER] | {"label": label},
        "clients": {name: sections[name] for name in partners},
    }
    return build_config(tree, overrides, "the arguments"), supplied


def _stated_ids(
    id_columns: IdColumns, given: Mapping[str, "Source"], settings: Mapping[str, Any]
) -> dict[str, list[str]] | None:
    """Each party's ID columns, which `settings` may name too."""
    from dpzv.api import arguments
    from dpzv.config import SERVER
    from dpzv.config.loading import flatten

    if id_columns is None:
        return None
    ids = arguments.id_columns(id_columns, {party: each.table for party, each in given.items()})
    flat, found = flatten(settings), {}
    for party, usual in ids.items():
        names = flat.get(f"{party}.id" if party == SERVER else f"clients.{party}.id") or usual
        found[party] = names if isinstance(names, list) else [names]
    return found


def _require_unstated(ids: Mapping[str, Sequence[str]]) -> None:
    for party, names in ids.items():
        if list(names) != ["id"]:
            raise InputError(
                f"party {party!r} has no ID column {' or '.join(map(repr, names))}. Leave `id` out "
                "to align the rows by position."
            )


def _supply(
    given: Mapping[str, "Source"], ids: Mapping[str, Sequence[str]], modules: Mapping[str, Module]
) -> "InMemoryInputs":
    from dpzv.api import sources
    from dpzv.vertical.inputs import InMemoryInputs

    tables = {party: source.table for party, source in given.items()}
    return InMemoryInputs(tables, modules, sources.images_of(given, ids))


def _require_trained_widths(config: "Config", run: Path, given: Mapping[str, "Source"]) -> None:
    from dpzv.api import sources
    from dpzv.config import SERVER
    from dpzv.runs.directory import PartyFiles
    from dpzv.vertical.client import read_manifest
    from dpzv.vertical.spec import Alignment

    for party in given.keys() & {SERVER, *config.client_names}:
        section = config.party(party)
        if given[party].given_as != "array" or section.use is not None:
            continue
        record = PartyFiles(run, party).read_record()
        stored = Alignment(**record["alignment"]) if party == SERVER else read_manifest(record)
        apart = [getattr(section, key, None) for key in ("label", "weight", "split_by")]
        known = [*section.id_columns, *section.drop, *(getattr(section, "text", None) or ())]
        known += [*filter(None, apart), *(code.name for code in stored.preprocessing.columns)]
        sources.require_known_columns(party, given[party], known)
