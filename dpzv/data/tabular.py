"""A party's own table, with its separate test table if it has one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from dpzv.data import encoding, tables
from dpzv.data.holding import ColumnCode, Holding, Labels, Matrix, Preprocessing, Rows, make_keys
from dpzv.errors import InputError
from dpzv.text import quote

_READERS = {"number": tables.numbers, "boolean": tables.booleans, "date": tables.dates}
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


def read_party_table(party: str, section: Any, source: Any, id_column: str | None) -> tables.Table:
    """`source` is a path or a DataFrame."""
    source = Path(source) if isinstance(source, str | PathLike) else source
    return tables.read_table(party, source, id_column, dialect_of(section))


class TableHolding(Holding):
    """`features` are the columns to use, and `stated` the codes of those that need no fitting."""

    def __init__(
        self,
        parts: Sequence[tables.Table],
        features: Sequence[str] = (),
        stated: Mapping[str, ColumnCode] | None = None,
    ) -> None:
        self.party, self.id_name = parts[0].party, parts[0].id_name
        self.keys = make_keys(*(part.ids for part in parts))
        self._parts = parts
        self._features = features
        self._stated = stated or {}
        self._dropped: list[str] = []

    @property
    def notices(self) -> list[str]:
        return [notice for part in self._parts for notice in part.notices] + self._dropped

    def fit(self, rows: Rows) -> Preprocessing:
        binned = len(rows) >= _FEWEST_BINNED_ROWS and len(self._features) <= _MOST_BINNED_COLUMNS
        bins = _BINS if binned else 0
        codes = tuple(
            self._stated.get(name) or self._fit_column(name, rows, bins) for name in self._features
        )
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
        codes = _in_use(preprocessing)
        matrix = np.empty((len(rows), sum(map(encoding.width, codes))), np.float32)
        start = 0
        for code in codes:
            if code.kind == "category":
                block = encoding.encode_categories(code, self._categories(code.name, rows))
            else:
                block = encoding.encode_numbers(code, self._numbers(code, rows))
            matrix[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return matrix

    def contents(self, preprocessing: Preprocessing, rows: Rows) -> Iterator[bytes]:
        for code in _in_use(preprocessing):
            if code.kind == "category":
                codes, values = self._categories(code.name, rows)
                yield "\0".join(np.array([*values, ""], object)[codes]).encode()
            else:
                yield np.nan_to_num(self._numbers(code, rows), nan=np.inf).tobytes()

    def raw_width(self, preprocessing: Preprocessing) -> int:
        return len(_in_use(preprocessing))

    def texts(self, name: str) -> list[str]:
        return [cell for part in self._parts for cell in part.texts(name)]

    def labels(
        self, name: str, classes: Sequence[str] | None, label_range: tuple[float, float] | None
    ) -> Labels:
        first, *rest = self._parts
        read = [tables.read_labels(first, first.require(name), classes, label_range)]
        for part in rest:
            found = read[0].classes or None
            read.append(tables.read_labels(part, part.require(name), found, label_range))
        return Labels(
            np.concatenate([labels.values for labels in read]),
            np.concatenate([labels.present for labels in read]),
            read[0].classes,
            classes_stated=classes is not None or label_range is not None,
        )

    def _fit_column(self, name: str, rows: Rows, bins: int) -> ColumnCode:
        found = tables.detect(self._parts[0], name, rows)
        code = ColumnCode(name=name, kind=found.kind, reason=found.reason)
        if found.kind == "category":
            return encoding.fit_categories(code, self._categories(name, rows))
        if found.kind == "dropped":
            return code
        return encoding.fit_numbers(code, self._numbers(code, rows), bins)

    def _numbers(self, code: ColumnCode, rows: Rows) -> encoding.Numbers:
        read = _READERS[code.kind]
        return np.concatenate([read(part, part.require(code.name)) for part in self._parts])[rows]

    def _categories(self, name: str, rows: Rows) -> encoding.Categories:
        slots: dict[str, int] = {}
        columns = []
        for part in self._parts:
            codes, values = tables.categories(part, part.require(name))
            merged = [slots.setdefault(value, len(slots)) for value in values]
            columns.append(np.array([*merged, -1], np.int32)[codes])
        return np.concatenate(columns)[rows], list(slots)


def _in_use(preprocessing: Preprocessing) -> list[ColumnCode]:
    return [code for code in preprocessing.columns if code.kind != "dropped"]
