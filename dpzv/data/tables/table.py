"""One party's table: its IDs, its columns by name, and messages that point at a cell."""

import difflib
import json
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpzv.data.encoding import ColumnFormat
from dpzv.data.limits import MAX_CATEGORIES
from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.grid import Dialect, Grid, Source
from dpzv.data.tables.words import (
    MISSING,
    TRUTH,
    category_key,
    count_of,
    name_key,
)
from dpzv.errors import InputError
from dpzv.text import quote

_NAMES_SHOWN = 8
_SAMPLE_ROWS = 5_000

# From a column's first cells to the decimal marks, or the date orders, that they prove.
Prover = Callable[[Array], set[str]]


def suggestion(name: str, names: Sequence[str]) -> str:
    """A sentence that offers the nearest of `names`, or else lists the first few."""
    by_key = {name_key(other): other for other in names}
    parts = [part.strip() for part in name.split(",")]
    if len(parts) > 1 and all(name_key(part) in by_key for part in parts):
        return f"Several columns are given as a list: {json.dumps(parts, ensure_ascii=False)}."
    nearest = difflib.get_close_matches(name_key(name), by_key, n=1)
    if nearest:
        return f"Did you mean {quote(by_key[nearest[0]])}?"
    if not names:
        return "It has no other columns."
    shown = ", ".join(quote(other) for other in names[:_NAMES_SHOWN])
    return f"Its columns are {shown}{', ...' if len(names) > _NAMES_SHOWN else '.'}"


class Table:
    """Rows in file order, with their cells as the file has them.

    `ids` are unique, non-empty text, and `names` are the columns other than the ID's.
    """

    def __init__(
        self, source: Source, grid: Grid, dialect: Dialect, id_names: Sequence[str], ids: list[str]
    ) -> None:
        self.id_names, self.ids = tuple(id_names), ids
        self.party: str = source.party
        self.origin: str = source.path or "DataFrame"
        self.names: list[str] = list(grid.names)
        self.notices: list[str] = source.notices
        self.source = source
        self.dialect = dialect
        self.point_is_usual = grid.point_is_usual
        self.categorical = grid.categorical
        self.formats: dict[str, ColumnFormat] = {}  # of the columns that have been read
        self.trained: Mapping[str, ColumnFormat] = {}  # of the same columns in training
        self._proofs: dict[str, dict[str, set[str]]] = {}
        self._lines = grid.lines
        self._chunks = dict(zip(grid.names, grid.columns, strict=True))
        self._by_key = {name_key(name): name for name in grid.names}

    def release(self) -> None:
        """Free the cells. The IDs, the names and the notices stay."""
        self._chunks = {}

    def find(self, name: str) -> str | None:
        """The column that matches `name`, ignoring case and spaces."""
        return self._by_key.get(name_key(name))

    def require(self, name: str) -> str:
        """Like `find`, but an absent column is an error."""
        found = self.find(name)
        if found is None:
            raise self.source.error(
                f"there is no column {quote(name)}. {suggestion(name, self.names)}"
            )
        return found

    def where(self, row: int) -> str:
        """The party, the file and the line on which `row` starts."""
        return self.source.place(int(self._lines[row]))

    def array(self, name: str) -> Array:
        return arrays.join(self._chunks[self.require(name)])

    def record_format(self, name: str, **found: object) -> None:
        """Record fields of the format in which a column was read."""
        name = self.require(name)
        self.formats[name] = self.formats.get(name, ColumnFormat()).model_copy(update=found)

    def trained_choice(self, name: str, key: str, prove: Prover) -> str | None:
        """Training's `key` for a column, unless the whole file proves to be written another way."""
        trained = self._trained(key)
        choice = trained.get(self.require(name))
        if choice is None or choice in self.file_choices(key, prove):
            return choice
        proofs = self._proved(key, prove)
        changed = any(
            proofs.get(other) and was not in proofs[other] for other, was in trained.items()
        )
        return None if changed else choice

    def file_choices(self, key: str, prove: Prover) -> set[str]:
        """The values of `key` that the file's columns prove, or else the one that training used."""
        proved: set[str] = set().union(*self._proved(key, prove).values())
        used = set(self._trained(key).values())
        return proved or (used if len(used) == 1 else set())

    def _trained(self, key: str) -> dict[str, str]:
        return {name: was for name, each in self.trained.items() if (was := getattr(each, key))}

    def _proved(self, key: str, prove: Prover) -> dict[str, set[str]]:
        if key not in self._proofs:
            self._proofs[key] = {}
            for name, chunks in self._chunks.items():
                sample = arrays.join(chunks[:1])[:_SAMPLE_ROWS].drop_null()
                # A typed file's numbers were never written with any mark.
                if arrays.is_text(sample) or self.source.unit == "line":
                    self._proofs[key][name] = prove(sample.cast(pa.string()))
        return self._proofs[key]

    def text(self, name: str, row: int) -> str:
        return str(self.array(name)[row].as_py())

    def texts(self, name: str, most: int | None = None) -> list[str]:
        """The column's first cells as they are written, with "" for an empty one."""
        return [cell or "" for cell in self.array(name)[:most].cast(pa.string()).to_pylist()]

    def example(self, name: str, row: int) -> str:
        """A cell and its place, as in "'ask', line 3"."""
        return f"{quote(self.text(name, row))}, {self.source.unit} {self._lines[row]}"

    def cell_error(self, name: str, row: int, cause: str) -> InputError:
        """An error that shows the cell, followed by `cause`."""
        cell = quote(self.text(name, row))
        return InputError(f"{self.where(row)}: {cell} in column {quote(name)} {cause}".rstrip())

    def notify(self, name: str, text: str) -> None:
        self.source.notify(f"column {quote(self.require(name))} {text}".rstrip())

    def notify_invalid(self, name: str, invalid: Mask, expected: str) -> None:
        """Tell the user about filled cells that are read as missing."""
        if invalid.any():
            self.notify(
                name,
                f"has {count_of(int(invalid.sum()), 'cell')} without {expected}, read as missing "
                f"(first {self.example(name, arrays.first(invalid))}).",
            )


def categories(table: Table, name: str) -> tuple[NDArray[np.int32], list[str]]:
    """Each row's code, shape (rows,) with -1 for missing, and the sorted keys that codes index."""
    codes, values = arrays.distinct(table.array(name))
    if len(values) > MAX_CATEGORIES:
        raise table.source.error(
            f"column {quote(name)} has {len(values):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Group them, or remove the column."
        )
    keys = [category_key(value) for value in values.to_pylist()]
    kept = sorted(set(keys) - MISSING)
    index = {key: code for code, key in enumerate(kept)}
    return arrays.spread([index.get(key, -1) for key in keys], codes, np.int32(-1)), kept


def booleans(table: Table, name: str) -> Floats:
    """The whole column as 0, 1 or NaN, shape (rows,)."""
    codes, values = arrays.distinct(table.array(name))
    truths = [TRUTH.get(category_key(value), np.nan) for value in values.to_pylist()]
    result: Floats = arrays.spread(truths, codes, np.nan)
    table.notify_invalid(name, (codes >= 0) & np.isnan(result), "a yes or a no")
    return result
