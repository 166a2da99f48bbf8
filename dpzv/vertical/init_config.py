"""A first config for users' files, and cutting one table into parties."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from dpzv import storage
from dpzv.config import SERVER, Party, build_config
from dpzv.config.loading import validate
from dpzv.data import tables
from dpzv.data.tables.ids import split_id
from dpzv.data.tabular import read_party_table
from dpzv.errors import InputError
from dpzv.text import quote

log = logging.getLogger("dpzv.init")

_Sections = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Request:
    files: Sequence[str]  # each FILE or PARTY=FILE
    ids: Sequence[str]  # each COLUMN or PARTY=COLUMN
    label: str | None
    label_range: tuple[float, float] | None
    epsilon: float
    partners: Sequence[str]  # clients whose files lie elsewhere
    dialect: Sequence[str]  # each KEY=VALUE or PARTY.KEY=VALUE

    @property
    def parties(self) -> list[str]:
        """The names by which options refer to the files."""
        return [_party_and_file(entry)[0] for entry in self.files]

    def id_columns(self, party: str) -> list[str]:
        """A party's own --id options, or else those that name no party."""
        own, common = [], []
        for entry in self.ids:
            name, equals, column = entry.partition("=")
            if not equals or name not in (SERVER, *self.parties):
                common.append(entry)  # a column's name may hold "=" too
            elif self._known(name, "--id") == party:
                own.append(column)
        return list(dict.fromkeys(own or common))

    def keys(self, party: str) -> dict[str, Any]:
        """The keys of a party's section that say how its file is written."""
        own: dict[str, Any] = {}
        common: dict[str, Any] = {}
        for entry in self.dialect:
            dotted, _, text = entry.partition("=")
            name, _, key = dotted.rpartition(".")
            value = [each.strip() for each in text.split(",")] if key == "header" else text
            if not name:
                common[key] = value
            elif self._known(name, "--dialect") == party:
                own[key] = value
        return common | own

    def read(self, party: str, file: Path) -> tables.Table:
        section = validate(Party, self.keys(party), "--dialect")
        ids = self.id_columns(party)
        try:
            return read_party_table(party, section, file, ids[0] if len(ids) == 1 else ids or None)
        except InputError as error:
            if "`" not in str(error):  # it advises no key
                raise
            raise InputError(
                f"{error} With `init`, give this party's `id` as --id {party}=COLUMN, once for "
                f"each column, and its other keys as --dialect {party}.KEY=VALUE "
                f"(the files are called {', '.join(self.parties)})."
            ) from error

    def _known(self, party: str, option: str) -> str:
        if party not in self.parties:
            raise InputError(
                f"{option} names {quote(party)}, but the files are called "
                f"{', '.join(self.parties)}. Use one of those names, or give a file as PARTY=FILE."
            )
        return party


def draft(request: Request, out: Path, cut: int | None) -> list[str]:
    """Write the config `out`, and return lines that say who holds what.

    No file is overwritten, and a failure leaves none behind.
    """
    _tree(request, {"any": {}})  # bad options stop us before any file is read
    with ExitStack() as created:
        created.enter_context(_new_file(out, 0o644))
        sections, lines = (
            _cut(request, out.parent, cut, created) if cut else _survey(request, out.parent)
        )
        for name in request.partners:
            sections.setdefault(name, {})
        if sections.keys() == {SERVER}:
            lines.append("Add a [clients.NAME] section for each partner, or use --client or --cut.")
        storage.write_bytes(out, tomli_w.dumps(_tree(request, sections)).encode(), 0o644)
    return lines


def _tree(request: Request, sections: _Sections) -> dict[str, Any]:
    tree: dict[str, Any] = {"privacy": {"epsilon": request.epsilon}}
    if SERVER in sections:
        bounds = {"label_range": list(request.label_range)} if request.label_range else {}
        tree[SERVER] = sections[SERVER] | bounds
    if clients := {name: section for name, section in sections.items() if name != SERVER}:
        tree["clients"] = clients
    build_config(tree, origin="the options")
    return tree


def _survey(request: Request, folder: Path) -> tuple[_Sections, list[str]]:
    sections: _Sections = {}
    lines = []
    stated = SERVER in request.parties
    for name, file in map(_party_and_file, request.files):
        if not request.id_columns(name):
            raise InputError(f"give --id for {file}: the column by which the rows are matched")
        table = request.read(name, file)
        section = {"data": os.path.relpath(file, folder), **_id(table), **request.keys(name)}
        label = None if request.label is None else table.find(request.label)
        if name == SERVER or (label and not stated):
            if SERVER in sections:
                raise InputError(
                    f"several files have the column {quote(request.label or '')}. "
                    "Write server=FILE for the one whose labels count."
                )
            name = SERVER
            section |= _label_section(request, table)
        elif name in sections:
            raise InputError(f"two files would both be party {name!r}. Name them as PARTY=FILE.")
        elif label:
            section["drop"] = [label]
            table.notify(label, "has the label's name, so the config lists it in `drop`.")
        _warn(table)
        sections[name] = section
        lines.append(f"{name}: {file}, {len(table.ids):,} rows, {len(table.names)} columns")
    if SERVER not in sections and (request.label or len(request.files) > 1):
        wanted = f"no file has the column {quote(request.label)}" if request.label else "no --label"
        raise InputError(f"{wanted}. Give --label, the column that is to be predicted.")
    return sections, lines


def _cut(
    request: Request, folder: Path, clients: int, created: ExitStack
) -> tuple[_Sections, list[str]]:
    """The server gets the labels alone, and the clients even runs of the other columns."""
    if len(request.files) != 1:
        raise InputError("--cut takes exactly one file")
    table = request.read(*_party_and_file(request.files[0]))
    server = _label_section(request, table)
    features = [name for name in table.names if name != server["label"]]
    if clients > len(features):
        raise InputError(f"--cut {clients}: the table has only {len(features)} feature columns")
    shares = {SERVER: [server["label"]]} | {
        f"client{n + 1}": features[
            len(features) * n // clients : len(features) * (n + 1) // clients
        ]
        for n in range(clients)
    }
    for party in shares:
        created.enter_context(_new_file(folder / f"{party}.csv", 0o600))
    ids = [split_id(id_, len(table.id_names)) for id_ in table.ids]
    sections: _Sections = {}
    for party, names in shares.items():
        path = folder / f"{party}.csv"
        columns = [tables.plain_cells(table, name) for name in names]
        rows = ([*id_, *cells] for id_, *cells in zip(ids, *columns, strict=True))
        tables.write_csv(path, [*table.id_names, *names], rows)
        sections[party] = {"data": path.name, **_id(table)}
        # A CSV file cannot say that a column of numbers is a category.
        typed = [name for name in names if name in table.categorical and name in features]
        if typed:
            sections[party]["columns"] = {name: {"type": "category"} for name in typed}
    _warn(table)
    sections[SERVER] |= server
    return sections, [
        f"{folder / party}.csv: {', '.join(names)}" for party, names in shares.items()
    ]


def _id(table: tables.Table) -> dict[str, Any]:
    names = table.id_names
    return {"id": list(names) if len(names) > 1 else names[0]}


def _warn(table: tables.Table) -> None:
    for notice in table.notices:
        log.warning("%s", notice)


def _label_section(request: Request, table: tables.Table) -> dict[str, Any]:
    if request.label is None:
        raise InputError("give --label, the column that is to be predicted")
    label = table.require(request.label)
    tables.read_labels(table, label, None, request.label_range)
    return {"label": label}


def _party_and_file(entry: str) -> tuple[str, Path]:
    name, equals, file = entry.partition("=")
    if equals and not os.path.exists(entry):
        return name, Path(file)
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(entry).name.partition(".")[0]).strip("_-")
    return stem[:63] or "client", Path(entry)


@contextmanager
def _new_file(path: Path, mode: int) -> Iterator[None]:
    """Take a name that nothing has, not even a dangling link, and give it back on a failure."""
    with storage.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.touch(mode, exist_ok=False)
        except FileExistsError:
            raise InputError(
                f"{path} exists, and is never overwritten. Choose another --out."
            ) from None
    try:
        yield
    except BaseException:
        path.unlink(missing_ok=True)
        raise
