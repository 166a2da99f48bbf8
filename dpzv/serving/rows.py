"""A request's rows as keys and features, read with the formats of the training file.

The table reader settles a cell with two readings by the cells around it. Here only the config and
training settle it, so that a row's score does not depend on the rest of its request.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dpzv.config import Party
from dpzv.data import encoding
from dpzv.data.dataset import Matrix, Preprocessing, canonical_id, make_keys
from dpzv.data.encoding import ColumnCode
from dpzv.data.tables.date_columns import parse_dates
from dpzv.data.tables.frames import object_text
from dpzv.data.tables.ids import join_id
from dpzv.data.tables.number_columns import parse_numbers
from dpzv.data.tables.words import MISSING, PLACEHOLDERS, TRUTH, category_key, name_key
from dpzv.errors import InputError
from dpzv.serving.questions import LONGEST_ID
from dpzv.text import quote

Cell = str | int | float | bool | None
# A text's value, or why it has none.
_Reading = float | str

# Cells with one reading, which spare the general parsers their fixed cost. 1.234 has two.
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:\.(?:[0-9]{1,2}|[0-9]{4,}))?|-?0\.[0-9]+")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?(?:Z|[+-]\d\d:\d\d)?)?")
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_NO_DATE = "is not a date. Write it like 2024-01-31, or send null."


class BadRow(InputError):
    """Its text names a row and a column, and never shows a cell."""

    def __init__(self, row: int, column: str, cause: str) -> None:
        super().__init__(f"rows[{row}]: column {quote(column)} {cause}")
        self.row, self.column = row, column


@dataclass(frozen=True)
class Rows:
    ids: list[Cell]  # as they were sent. Several ID columns are joined with "|".
    keys: list[str]
    features: Matrix


class RowReader:
    def __init__(self, section: Party, preprocessing: Preprocessing) -> None:
        self.id_names = section.id_columns
        self.codes = [code for code in preprocessing.columns if code.kind != "dropped"]
        self._names = [*self.id_names, *(code.name for code in self.codes)]
        self._section = section
        self._usual_mark = _only(code.format.decimal for code in self.codes)
        self._usual_order = _only(code.format.date_order for code in self.codes)

    def read(self, rows: Sequence[Mapping[str, object]]) -> Rows:
        columns = list(zip(*map(self._cells, range(len(rows)), rows), strict=True))
        id_columns, others = columns[: len(self.id_names)], columns[len(self.id_names) :]
        ids, canonical = [], []
        for row, cells in enumerate(zip(*id_columns, strict=True)):
            texts = [_id_text(row, *named) for named in zip(self.id_names, cells, strict=True)]
            ids.append(cells[0] if len(cells) == 1 else join_id(texts))
            canonical.append(join_id([*map(canonical_id, texts)]))
            if len(canonical[-1].encode()) > LONGEST_ID:
                raise BadRow(row, self.id_names[0], f"makes an ID of over {LONGEST_ID} bytes.")
        blocks = [self._encode(*column) for column in zip(self.codes, others, strict=True)]
        features = np.hstack([np.empty((len(rows), 0), np.float32), *blocks])
        return Rows(ids, make_keys(canonical), features)

    def _cells(self, row: int, given: Mapping[str, object]) -> list[Cell]:
        """In the order of `_names`. As in a file, letter case and spaces do not count in a name."""
        cells: list[Cell] = []
        folded: dict[str, list[object]] = {}
        for name in self._names:
            if name in given:
                cell = given[name]
            else:
                for other in () if folded else given:
                    folded.setdefault(name_key(other), []).append(given[other])
                found = folded.get(name_key(name), [])
                if not found:
                    hint = "" if name in self.id_names else " Send null for an empty cell."
                    raise BadRow(row, name, f"is missing.{hint}")
                if len(found) > 1:
                    raise BadRow(row, name, "is given twice, in different spellings.")
                cell = found[0]
            if not isinstance(cell, Cell):
                raise BadRow(row, name, "must be a number, a string, true, false or null.")
            cells.append(cell)
        return cells

    def _encode(self, code: ColumnCode, cells: Sequence[Cell]) -> Matrix:
        if code.kind == "number":
            values = _read_column(code, cells, _plain_number, self._formatted_numbers)
        elif code.kind == "date":
            values = _read_column(code, cells, _iso_date, self._formatted_dates)
        else:
            keys = [category_key(object_text(cell)) for cell in cells]
            if code.kind == "category":
                slots = [-1 if key in MISSING else row for row, key in enumerate(keys)]
                return encoding.encode_categories(code, (np.array(slots, np.int32), keys))
            values = np.array([TRUTH.get(key, math.nan) for key in keys])
        return encoding.encode_numbers(code, values)

    def _formatted_numbers(self, code: ColumnCode, texts: list[str]) -> Iterable[_Reading]:
        parsed = parse_numbers(pa.array(texts, pa.string()))
        mark = self._section.decimal or code.format.decimal or self._usual_mark
        readings = zip(texts, parsed.values.tolist(), parsed.comma, parsed.ambiguous, strict=True)
        for text, value, with_comma, ambiguous in readings:
            if math.isnan(value):
                yield TRUTH.get(category_key(text), "is not a number. Send null if there is none.")
            elif ambiguous and mark is None and "," in text:
                yield "has a comma that could mark decimals or thousands. Send a JSON number."
            else:
                yield float(with_comma) if ambiguous and mark == "," else value

    def _formatted_dates(self, code: ColumnCode, texts: list[str]) -> Iterable[_Reading]:
        stated = self._section.date_order
        usual = code.format.date_order or (None if stated else self._usual_order)
        order = stated if stated in ("dmy", "mdy") else usual
        for dmy, mdy in parse_dates(pa.array(texts, pa.string()), stated == "ymd")[0].T.tolist():
            expected, other = (mdy, dmy) if order == "mdy" else (dmy, mdy)
            if order is None and abs(dmy - mdy) > 0:
                yield "could have the day or the month first. Write it like 2024-01-31."
            elif not math.isnan(expected):
                yield expected
            else:
                yield _NO_DATE if math.isnan(other) or stated in ("dmy", "mdy") else other


def _read_column(
    code: ColumnCode,
    cells: Sequence[Cell],
    quickly: Callable[[Cell], _Reading | None],
    fully: Callable[[ColumnCode, list[str]], Iterable[_Reading]],
) -> encoding.Numbers:
    """`fully` gets the texts that `quickly` leaves open, all at once."""
    readings = [math.nan if cell is None or cell != cell else quickly(cell) for cell in cells]
    texts = {row: str(cells[row]).strip() for row, its in enumerate(readings) if its is None}
    for row in [row for row, text in texts.items() if category_key(text) in PLACEHOLDERS]:
        readings[row] = math.nan
        del texts[row]
    if texts:
        for row, found in zip(texts, fully(code, list(texts.values())), strict=True):
            readings[row] = found
    for row, reading in enumerate(readings):
        if isinstance(reading, str):
            raise BadRow(row, code.name, reading)
        if reading in (math.inf, -math.inf):
            raise BadRow(row, code.name, "is infinite. Send a finite number, or null.")
    return np.array(readings, np.float64)


def _plain_number(cell: Cell) -> _Reading | None:
    if isinstance(cell, str) and not _PLAIN_NUMBER.fullmatch(cell):
        return None
    try:
        return float(cell or 0)
    except OverflowError:
        return math.inf


def _iso_date(cell: Cell) -> _Reading | None:
    if not isinstance(cell, str):
        return _NO_DATE
    if _ISO_DATE.fullmatch(cell):
        with suppress(ValueError):
            moment = datetime.datetime.fromisoformat(cell)
            since = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH
            return since / datetime.timedelta(days=1)
    return None


def _id_text(row: int, name: str, cell: Cell) -> str:
    if cell is None or cell != cell or not (text := object_text(cell).strip()):
        raise BadRow(row, name, "is empty, and every row needs an ID.")
    exact = not isinstance(cell, float) or (cell.is_integer() and abs(cell) < 2**53)
    if isinstance(cell, bool) or not exact:
        raise BadRow(row, name, "must hold the ID as a string or a whole number.")
    return unicodedata.normalize("NFC", text)


def _only(choices: Iterable[str | None]) -> str | None:
    """The one choice on which all of training's columns agree, if there is one."""
    made = set(choices) - {None}
    return made.pop() if len(made) == 1 else None
