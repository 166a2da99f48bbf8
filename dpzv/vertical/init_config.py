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
from dpzv.config.methods import SEALED
from dpzv.data import tables
from dpzv.data.tables.ids import split_id
from dpzv.data.tabular import read_party_table
from dpzv.errors import InputError
from dpzv.text import quote

log = logging.getLogger("dpzv.init")

_Sections = dict[str, dict[str, Any]]

_LABELS_COMMENTS = {
    "encrypted": """\
# "encrypted": clients get only noisy sums over the labels. ε holds against clients that follow the
# protocol; one that deviates can learn every label, undetected. For partners that you do not
# trust that far, use "randomised", whose ε holds against any client.
""",
    "randomised": """\
# "randomised": clients get each label once, under randomised response, so ε holds against any
# client. "encrypted" does better with rare labels, many classes or a small ε, but assumes that
# clients follow the protocol.
""",
}
_CAP_COMMENT = """\
# A client's own config caps what it sends about a row, and no server can raise the cap:
# max_bits_per_row = 10
"""


@dataclass(frozen=True)
class InitOptions:
    files: Sequence[str]  # each FILE or PARTY=FILE
    ids: Sequence[str]  # each COLUMN or PARTY=COLUMN
    label: str | None
    label_range: tuple[float, float] | None
    epsilon: float
    partners: Sequence[str]  # clients whose files lie elsewhere
    dialect: Sequence[str]  # each KEY=VALUE or PARTY.KEY=VALUE
    sealed: str | None = None  # `sealed.labels`, for a config of the sealed protocol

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


def init_config(options: InitOptions, out: Path, cut: int | None) -> list[str]:
    """Write the config `out`, and return lines that say who holds what.

    No file is overwritten, and a failure leaves none behind.
    """
    _tree(options, {"any": {}})  # bad options stop us before any file is read
    with ExitStack() as created:
        created.enter_context(_new_file(out, 0o644))
        sections, lines = (
            _cut(options, out.parent, cut, created) if cut else _survey(options, out.parent)
        )
        for name in options.partners:
            sections.setdefault(name, {})
        if sections.keys() == {SERVER}:
            lines.append("Add a [clients.NAME] section for each partner, or use --client or --cut.")
        text = tomli_w.dumps(_tree(options, sections))
        if options.sealed:
            line = tomli_w.dumps({"labels": options.sealed})
            text = text.replace(line, _LABELS_COMMENTS[options.sealed] + line + _CAP_COMMENT, 1)
        else:
            lines.append(
                "With this config the server can rebuild the clients' columns. To keep them from "
                "it, add --sealed encrypted or --sealed randomised."
            )
        storage.write_bytes(out, text.encode(), 0o644)
    return lines


def _tree(options: InitOptions, sections: _Sections) -> dict[str, Any]:
    tree: dict[str, Any] = {"privacy": {"epsilon": options.epsilon}}
    if options.sealed:
        tree = {"method": SEALED, "sealed": {"labels": options.sealed}} | tree
    if SERVER in sections:
        bounds = {"label_range": list(options.label_range)} if options.label_range else {}
        tree[SERVER] = sections[SERVER] | bounds
    if clients := {name: section for name, section in sections.items() if name != SERVER}:
        tree["clients"] = clients
    build_config(tree, origin="the options")
    return tree


def _survey(options: InitOptions, folder: Path) -> tuple[_Sections, list[str]]:
    sections: _Sections = {}
    lines = []
    stated = SERVER in options.parties
    for name, file in map(_party_and_file, options.files):
        if not options.id_columns(name):
            raise InputError(f"give --id for {file}: the column by which the rows are matched")
        table = options.read(name, file)
        section = {"data": os.path.relpath(file, folder), **_id(table), **options.keys(name)}
        label = None if options.label is None else table.find(options.label)
        if name == SERVER or (label and not stated):
            if SERVER in sections:
                raise InputError(
                    f"several files have the column {quote(options.label or '')}. "
                    "Write server=FILE for the one whose labels count."
                )
            name = SERVER
            section |= _label_section(options, table)
        elif name in sections:
            raise InputError(f"two files would both be party {name!r}. Name them as PARTY=FILE.")
        elif label:
            section["drop"] = [label]
            table.notify(label, "has the label's name, so the config lists it in `drop`.")
        _warn(table)
        sections[name] = section
        lines.append(f"{name}: {file}, {len(table.ids):,} rows, {len(table.names)} columns")
    if SERVER not in sections and (options.label or len(options.files) > 1):
        wanted = f"no file has the column {quote(options.label)}" if options.label else "no --label"
        raise InputError(f"{wanted}. Give --label, the column that is to be predicted.")
    return sections, lines


def _cut(
    options: InitOptions, folder: Path, clients: int, created: ExitStack
) -> tuple[_Sections, list[str]]:
    """The server gets the labels alone, and the clients even runs of the other columns."""
    if len(options.files) != 1:
        raise InputError("--cut takes exactly one file")
    table = options.read(*_party_and_file(options.files[0]))
    server = _label_section(options, table)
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


def _label_section(options: InitOptions, table: tables.Table) -> dict[str, Any]:
    if options.label is None:
        raise InputError("give --label, the column that is to be predicted")
    label = table.require(options.label)
    tables.read_labels(table, label, None, options.label_range)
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
