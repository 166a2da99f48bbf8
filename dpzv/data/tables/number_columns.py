"""A column as numbers, and the evidence that decides whether 1.234 is near one or a thousand."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Floats, Mask
from dpzv.data.tables.columns import Columns
from dpzv.data.tables.numerals import Readings, read_numerals
from dpzv.data.tables.word_columns import booleans, is_boolean
from dpzv.data.tables.words import number_text
from dpzv.errors import InputError
from dpzv.text import quote

_COULD_BE_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"
_FIRST_CELLS = 1_000


def numbers(table: Columns, name: str) -> Floats:
    """The whole column, shape (rows,). NaN is an empty cell or a stray word."""
    array = table.array(name)
    if arrays.is_date(array) and array.null_count < len(array):
        row = arrays.first(arrays.mask(array.is_valid()))
        raise table.cell_error(name, row, "is a date, where a number is needed. Check the column.")
    if arrays.is_date(array):
        return np.full(len(array), np.nan)
    values = plain_numbers(table, name) if arrays.is_text(array) else arrays.floats(array)
    if values is None:
        values = _spelled_numbers(table, name)
    if (infinite := np.isinf(values)).any():
        raise table.cell_error(
            name, arrays.first(infinite), "is infinite. Write a finite number, or leave it empty."
        )
    return values


def plain_numbers(table: Columns, name: str) -> Floats | None:
    """The fast path: the values of a text column whose cells all mean what they would in Python."""
    text = table.array(name)
    values = arrays.try_cast(text, pa.float64())
    if values is None:
        return None
    for part in (text[:_FIRST_CELLS], text):
        pointed = arrays.mask(pc.match_substring(part, "."))
        if not pointed.any():
            continue
        ambiguous = arrays.matches(part, _COULD_BE_THOUSANDS)
        shown = {"."} if (pointed & ~ambiguous).any() else set()
        if shown and table.dialect.decimal != ",":
            break
        if part is text and ambiguous.any() and _mark(table, name, shown, ambiguous) != ".":
            return None
    return arrays.floats(values)


def _spelled_numbers(table: Columns, name: str) -> Floats:
    text = table.array(name)
    readings = read_numerals(text)
    filled = arrays.mask(text.is_valid())
    if not readings.numeric.any() and is_boolean(text.drop_null().unique().to_pylist()):
        return booleans(table, name)
    values = np.where(np.isnan(readings.point), readings.comma, readings.point)
    ambiguous = readings.ambiguous
    if ambiguous.any() and _mark(table, name, readings.marks, ambiguous) == ",":
        values[ambiguous] = readings.comma[ambiguous]
    _check_units(table, name, readings, values)
    table.notify_strays(name, filled & np.isnan(values), "a number")
    return values


def _check_units(table: Columns, name: str, readings: Readings, values: Floats) -> None:
    if readings.percent.any():
        unsigned = ~readings.percent & (np.abs(values) > 1) & np.isfinite(values)
        if unsigned.any():
            raise table.cell_error(
                name,
                arrays.first(unsigned),
                "has no % sign, though other cells do, so its scale is unclear. "
                "Write the sign in all cells or in none.",
            )
        table.notify(name, "has percent signs, and 5% is read as 0.05.")
    if len(readings.currencies) > 1:
        signs = ", ".join(quote(sign) for sign in sorted(readings.currencies))
        table.notify(name, f"mixes currencies ({signs}), which are not converted.")


def _mark(table: Columns, name: str, shown: set[str], ambiguous: Mask) -> str:
    """The decimal mark of the `ambiguous` cells, given the marks that the others have `shown`."""
    row = arrays.first(ambiguous)
    stated = table.dialect.decimal
    if stated is not None:
        if shown and stated not in shown:
            raise table.cell_error(
                name,
                row,
                f"has two readings, and the column's other cells contradict `decimal` = "
                f'"{stated}". Correct the cells or that setting.',
            )
        return stated
    marks = shown or _file_marks(table)
    if marks == {","} and not shown and table.point_is_usual:
        table.notify(
            name,
            "is read with a decimal comma, like the file's other columns. "
            "If that is wrong, set `decimal` for this party.",
        )
    if len(marks) == 1:
        return next(iter(marks))
    if not marks and table.point_is_usual:
        cells = table.array(name).filter(ambiguous)
        if pc.any(pc.match_substring(cells, ",")).as_py():
            if table.source.unit != "line":
                raise _ambiguity(table, name, row)
            table.notify(
                name,
                f"has numbers such as {quote(table.text(name, row))}. In a comma-separated file "
                "the comma is read as marking thousands. Else set `decimal` for this party.",
            )
        return "."
    raise _ambiguity(table, name, row)


def _ambiguity(table: Columns, name: str, row: int) -> InputError:
    readings = read_numerals(table.array(name)[row : row + 1])
    point, comma = number_text(float(readings.point[0])), number_text(float(readings.comma[0]))
    return table.cell_error(
        name,
        row,
        f"could be {point} or {comma}, and the other cells do not settle it. "
        'Set `decimal` for this party to "." or ",".',
    )


def _file_marks(table: Columns) -> set[str]:
    if "decimal" not in table.evidence:
        marks: set[str] = set()
        for sample in table.samples():
            readings = read_numerals(sample)
            if 2 * readings.numeric.sum() > len(sample):
                marks |= readings.marks
        table.evidence["decimal"] = marks
    return table.evidence["decimal"]
