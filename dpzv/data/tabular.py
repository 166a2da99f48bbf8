"""A party's own table, with its separate test table if it has one."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpzv.data import diagnostics, encoding, tables
from dpzv.data.dataset import (
    Labels,
    Matrix,
    PartyDataset,
    Preprocessing,
    Rows,
    canonical_id,
    make_keys,
)
from dpzv.data.encoding import ColumnCode
from dpzv.data.tables.ids import join_id, split_id
from dpzv.data.tables.words import count_of
from dpzv.errors import InputError
from dpzv.text import quote

_READERS = {"number": tables.numbers, "boolean": tables.booleans, "date": tables.dates}
_EXPORTED = re.compile("[:\"']")  # an ID without these is in its canonical form
_BINS = 5
# Bins multiply a table's width, which costs a short or wide table more accuracy than it gains.
_FEWEST_BINNED_ROWS = 5_000
_MOST_BINNED_COLUMNS = 24
_MOST_FEATURES = 20_000


def dialect_of(section: Any) -> tables.Dialect:
    """`section` has the dialect's keys as attributes."""
    keys = {field.name: getattr(section, field.name) for field in fields(tables.Dialect)}
    keys["header"] = tuple(section.header) if section.header else None
    return tables.Dialect(**keys)


def read_party_table(
    party: str, section: Any, source: Any, id_column: str | Sequence[str] | None
) -> tables.Table:
    """`source` is a path or a DataFrame."""
    source = Path(source) if isinstance(source, str | PathLike) else source
    return tables.read_table(party, source, id_column, dialect_of(section))


def id_columns(
    names: Sequence[str], keys: Sequence[str], holdings: Iterable["TableDataset"]
) -> dict[str, list[str]]:
    """The ID columns `names` of these rows, each spelled as by the first holding that has it."""
    written: dict[str, str] = {}
    for holding in reversed(list(holdings)):
        ids = (id_ for part in holding.parts for id_ in part.ids)
        written.update(zip(holding.keys, ids, strict=True))
    rows = [split_id(written[key], len(names)) for key in keys]
    # A party with one ID column may have a row that no key of several columns spells.
    return {name: ["".join(row[at : at + 1]) for row in rows] for at, name in enumerate(names)}


class TableDataset(PartyDataset):
    """`parts` are the table and any test table, and `features` the columns to use.

    `stated` has the codes of those that need no fitting, and `types` the types not to be detected.
    """

    def __init__(
        self,
        parts: Sequence[tables.Table],
        features: Sequence[str] = (),
        stated: Mapping[str, ColumnCode] | None = None,
        types: Mapping[str, str] | None = None,
    ) -> None:
        self.party = parts[0].party
        self.keys = make_keys(*map(_canonical_ids, parts))
        self.parts = parts
        self._features = features
        self._stated = stated or {}
        self._types = types or {}
        self._dropped: list[str] = []
        self._unusual: list[str] = []  # about the rows that were last encoded

    @property
    def notices(self) -> list[str]:
        read = [notice for part in self.parts for notice in part.notices]
        return read + self._dropped + self._unusual

    def release(self) -> None:
        for part in self.parts:
            part.release()

    def fit(self, rows: Rows) -> Preprocessing:
        binned = len(rows) >= _FEWEST_BINNED_ROWS and len(self._features) <= _MOST_BINNED_COLUMNS
        bins = _BINS if binned else 0
        self.parts[0].trained = {}
        codes = tuple(self._with_format(self._fit_column(n, rows, bins)) for n in self._features)
        self._dropped = [
            f"party {self.party!r}: column {quote(code.name)} is dropped: {code.reason}"
            + ". A client can read it with `text`." * code.reason.startswith("near-unique")
            for code in codes
            if code.reason
        ]
        if (total := sum(map(encoding.width, codes))) > _MOST_FEATURES:
            raise InputError(
                f"party {self.party!r}: its columns encode to {total:,} features, and the limit is "
                f"{_MOST_FEATURES:,}. Leave some out with `use` or `drop`."
            )
        return Preprocessing(columns=codes)

    def encode(self, preprocessing: Preprocessing, rows: Rows) -> Matrix:
        """Cells that the codes cannot represent, or that are unlike training's, get `notices`."""
        codes = self._read_as_trained(preprocessing)
        matrix = np.empty((len(rows), sum(map(encoding.width, codes))), np.float32)
        first = len(self.parts[0].ids)
        own_rows = rows[rows < first], rows[rows >= first] - first
        start, self._unusual = 0, []
        for code in codes:
            if code.kind == "category":
                column = self._categories(code.name, rows)
                block = encoding.encode_categories(code, column)
                cells: NDArray[Any] = encoding.category_slots(code, column)
            else:
                cells = self._numbers(code, rows)
                block = encoding.encode_numbers(code, cells)
            for part, own, at in zip(
                self.parts, own_rows, (rows < first, rows >= first), strict=False
            ):
                self._unusual += diagnostics.cell_notices(part, code, own, cells[at])
            matrix[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return matrix

    def contents(self, preprocessing: Preprocessing, rows: Rows) -> Iterator[bytes]:
        for code in self._read_as_trained(preprocessing):
            if code.kind == "category":
                codes, values = self._categories(code.name, rows)
                yield "\0".join(np.array([*values, ""], object)[codes]).encode()
            else:
                yield np.nan_to_num(self._numbers(code, rows), nan=np.inf).tobytes()

    def raw_width(self, preprocessing: Preprocessing) -> int:
        return len(_in_use(preprocessing))

    def texts(self, name: str) -> list[str]:
        cells = []
        for part in self.parts:
            cells += (own := part.texts(name))
            if 2 * (empty := own.count("")) > len(own):
                part.notify(name, f"has no text in {empty:,} of {count_of(len(own), 'row')}.")
        return cells

    def labels(
        self, name: str, classes: Sequence[str] | None, label_range: tuple[float, float] | None
    ) -> Labels:
        first, *rest = self.parts
        read = [tables.read_labels(first, first.require(name), classes, label_range)]
        for part in rest:
            found = read[0].classes or None
            read.append(tables.read_labels(part, part.require(name), found, label_range))
        diagnostics.check_label_copies(first, self._features, first.require(name), read[0])
        return Labels(
            np.concatenate([labels.values for labels in read]),
            np.concatenate([labels.present for labels in read]),
            read[0].classes,
            classes_stated=classes is not None or label_range is not None,
        )

    def _fit_column(self, name: str, rows: Rows, bins: int) -> ColumnCode:
        table = self.parts[0]
        if stated := self._stated.get(name):
            if stated.kind == "number":
                tables.numbers(table, name)  # for its format
            return stated
        found = tables.detect(table, name, rows, self._types.get(name))
        code = ColumnCode(name=name, kind=found.kind, reason=found.reason)
        if found.kind == "category":
            return encoding.fit_categories(code, self._categories(name, rows))
        if found.kind == "dropped":
            return code
        return encoding.fit_numbers(code, _READERS[code.kind](table, name)[rows], bins)

    def _with_format(self, code: ColumnCode) -> ColumnCode:
        table = self.parts[0]
        found = table.formats.get(table.require(code.name), code.format)
        return code.model_copy(update={"format": found})

    def _read_as_trained(self, preprocessing: Preprocessing) -> list[ColumnCode]:
        """The codes in use. From here on, their formats settle cells that have two readings."""
        codes = _in_use(preprocessing)
        for part in self.parts:
            part.trained = {part.require(c.name): c.format for c in codes}
        return codes

    def _numbers(self, code: ColumnCode, rows: Rows) -> encoding.Numbers:
        read = _READERS[code.kind]
        return np.concatenate([read(part, part.require(code.name)) for part in self.parts])[rows]

    def _categories(self, name: str, rows: Rows) -> encoding.Categories:
        slots: dict[str, int] = {}
        columns = []
        for part in self.parts:
            codes, values = tables.categories(part, part.require(name))
            merged = [slots.setdefault(value, len(slots)) for value in values]
            columns.append(np.array([*merged, -1], np.int32)[codes])
        return np.concatenate(columns)[rows], list(slots)


def _canonical_ids(table: tables.Table) -> list[str]:
    """The IDs as parties match them, or as written if that alone tells the table's rows apart."""
    columns = len(table.id_names)
    ids = [
        join_id([*map(canonical_id, split_id(id_, columns))]) if _EXPORTED.search(id_) else id_
        for id_ in table.ids
    ]
    return ids if len(set(ids)) == len(ids) else table.ids


def _in_use(preprocessing: Preprocessing) -> list[ColumnCode]:
    return [code for code in preprocessing.columns if code.kind != "dropped"]
