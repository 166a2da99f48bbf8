"""A first config for users' files, and cutting one table into parties."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from dpzv import storage
from dpzv.config import SERVER, Party, build_config
from dpzv.config.loading import validate
from dpzv.data import tables
from dpzv.data.tabular import read_party_table
from dpzv.errors import InputError
from dpzv.text import quote

log = logging.getLogger("dpzv.init")

_Sections = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Request:
    files: Sequence[str]  # each FILE or PARTY=FILE
    id_column: str | None
    label: str | None
    label_range: tuple[float, float] | None
    epsilon: float
    partners: Sequence[str]  # clients whose files lie elsewhere
    dialect: Mapping[str, Any]

    def read(self, party: str, file: Path) -> tables.Table:
        section = validate(Party, self.dialect, "--dialect")
        table = read_party_table(party, section, file, self.id_column)
        for notice in table.notices:
            log.warning("%s", notice)
        return table


def draft(request: Request, out: Path, cut: int | None) -> list[str]:
    """Write the config `out`, and return lines that say who holds what."""
    _require_new(out)
    _tree(request, {"any": {}})  # bad options stop us before any file is written
    with storage.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    sections, lines = _cut(request, out.parent, cut) if cut else _survey(request, out.parent)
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
    if request.id_column is None:
        raise InputError("give --id, the column by which the parties' rows are matched")
    sections: _Sections = {}
    lines = []
    files = [_party_and_file(entry) for entry in request.files]
    stated = any(name == SERVER for name, _ in files)
    for name, file in files:
        table = request.read(name, file)
        section = {"data": os.path.relpath(file, folder), "id": table.id_name, **request.dialect}
        holds_label = request.label is not None and table.find(request.label) is not None
        if name == SERVER or (holds_label and not stated):
            if SERVER in sections:
                raise InputError(
                    f"several files have the column {quote(request.label or '')}. "
                    "Write server=FILE for the one whose labels count."
                )
            name = SERVER
            section |= _label_section(request, table)
        elif name in sections:
            raise InputError(f"two files would both be party {name!r}. Name them as PARTY=FILE.")
        sections[name] = section
        lines.append(f"{name}: {file}, {len(table.ids):,} rows, {len(table.names)} columns")
    if SERVER not in sections and (request.label or len(files) > 1):
        wanted = f"no file has the column {quote(request.label)}" if request.label else "no --label"
        raise InputError(f"{wanted}. Give --label, the column that is to be predicted.")
    return sections, lines


def _cut(request: Request, folder: Path, clients: int) -> tuple[_Sections, list[str]]:
    """The server gets the labels alone, and the clients even runs of the other columns."""
    if len(request.files) != 1:
        raise InputError("--cut takes exactly one file")
    table = request.read("table", _party_and_file(request.files[0])[1])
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
        _require_new(folder / f"{party}.csv")
    cells = {name: table.cells(name) for name in table.names}
    sections: _Sections = {}
    for party, names in shares.items():
        path, rows = folder / f"{party}.csv", zip(table.ids, *map(cells.get, names), strict=True)
        with storage.writing(path):
            tables.write_csv(path, [table.id_name, *names], rows)
        sections[party] = {"data": path.name, "id": table.id_name}
    sections[SERVER] |= server
    return sections, [
        f"{folder / party}.csv: {', '.join(names)}" for party, names in shares.items()
    ]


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


def _require_new(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists, and is never overwritten. Choose another --out.")
