"""One party's table: its IDs and its columns."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dpzv.data.tables import arrays
from dpzv.data.tables.columns import Columns
from dpzv.data.tables.date_columns import date_texts, dates
from dpzv.data.tables.detection import text_kind
from dpzv.data.tables.grid import Dialect, Grid, Source
from dpzv.data.tables.number_columns import numbers, plain_numbers
from dpzv.data.tables.words import MISSING, number_text

# "NA" is also a country, a region and a class name, so its reader decides.
_BLANKED = MISSING - {"na"}


class Table(Columns):
    """Rows in file order. `ids` are unique, non-empty text; `names` are the other columns."""

    def __init__(
        self,
        source: Source,
        grid: Grid,
        dialect: Dialect,
        id_names: str | Sequence[str],
        ids: list[str],
    ) -> None:
        super().__init__(source, grid, dialect)
        self.id_names = (id_names,) if isinstance(id_names, str) else tuple(id_names)
        self.id_name: str = self.id_names[0]
        self.ids: list[str] = ids

    def texts(self, name: str, most: int | None = None) -> list[str]:
        """The column's first cells as they are written, with "" for an empty one."""
        return [cell or "" for cell in self.array(name)[:most].cast(pa.string()).to_pylist()]

    def cells(self, name: str) -> list[str]:
        """The column as text that reads back the same from a comma-separated UTF-8 file."""
        array = self.array(name)
        if arrays.is_date(array):
            return date_texts(dates(self, name))
        if pa.types.is_floating(array.type):
            return [number_text(value) for value in arrays.floats(array).tolist()]
        codes, values = arrays.distinct(array)
        words = ["" if word.casefold() in _BLANKED else word for word in values.to_pylist()]
        cells: list[str] = np.array([*words, ""], dtype=object)[codes].tolist()
        if not arrays.is_text(array) or plain_numbers(self, name) is not None:
            return cells
        counts = np.bincount(codes[codes >= 0], minlength=len(values))
        kind = text_kind(values, counts, self.dialect.date_order)
        if kind == "number":
            respelled = [number_text(value) for value in numbers(self, name).tolist()]
        elif kind == "date":
            respelled = date_texts(dates(self, name))
        else:
            return cells
        return [new or old for new, old in zip(respelled, cells, strict=True)]
