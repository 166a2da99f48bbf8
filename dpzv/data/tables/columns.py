"""A party's stored columns: look-up by name, and messages that point at a cell."""

import difflib
from collections.abc import Iterator, Sequence

import pyarrow as pa

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Mask
from dpzv.data.tables.dialect import Dialect
from dpzv.data.tables.grid import Grid, Source
from dpzv.data.tables.words import count_of, name_key
from dpzv.errors import InputError
from dpzv.text import quote

_NAMES_SHOWN = 8
_EVIDENCE_ROWS = 5_000


def suggestion(name: str, names: Sequence[str]) -> str:
    """A sentence that offers the nearest of `names`, or else lists the first few."""
    by_key = {name_key(other): other for other in names}
    nearest = difflib.get_close_matches(name_key(name), by_key, n=1)
    if nearest:
        return f"Did you mean {quote(by_key[nearest[0]])}?"
    if not names:
        return "It has no other columns."
    shown = ", ".join(quote(other) for other in names[:_NAMES_SHOWN])
    return f"Its columns are {shown}{', ...' if len(names) > _NAMES_SHOWN else '.'}"


class Columns:
    """The columns other than the ID, with their cells as the file has them."""

    def __init__(self, source: Source, grid: Grid, dialect: Dialect) -> None:
        self.party: str = source.party
        self.origin: str = source.path or "DataFrame"
        self.names: list[str] = list(grid.names)
        self.notices: list[str] = source.notices
        self.source = source
        self.dialect = dialect
        self.point_is_usual = grid.point_is_usual
        # What the file as a whole shows about a dialect key, worked out at most once.
        self.evidence: dict[str, set[str]] = {}
        self._lines = grid.lines
        self._chunks = dict(zip(grid.names, grid.columns, strict=True))
        self._by_key = {name_key(name): name for name in grid.names}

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

    def samples(self) -> Iterator[Array]:
        """The first filled cells of each column that a text file or a person spelled."""
        for chunks in self._chunks.values():
            sample = arrays.join(chunks[:1])[:_EVIDENCE_ROWS].drop_null()
            if arrays.is_text(sample):
                yield sample
            elif self.source.unit == "line":
                yield sample.cast(pa.string())

    def text(self, name: str, row: int) -> str:
        return str(self.array(name)[row].as_py())

    def cell_error(self, name: str, row: int, cause: str) -> InputError:
        """An error that shows the cell, followed by `cause`."""
        cell = quote(self.text(name, row))
        return InputError(f"{self.where(row)}: {cell} in column {quote(name)} {cause}")

    def notify(self, name: str, text: str) -> None:
        self.source.notify(f"column {quote(self.require(name))} {text}")

    def notify_strays(self, name: str, strays: Mask, expected: str) -> None:
        """Tell the user about filled cells that are read as missing."""
        if strays.any():
            row = arrays.first(strays)
            self.notify(
                name,
                f"has {count_of(int(strays.sum()), 'cell')} without {expected}, read as missing "
                f"(first {quote(self.text(name, row))}, {self.source.unit} {self._lines[row]}).",
            )
