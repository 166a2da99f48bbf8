"""A column as dates, and the evidence that decides whether 01/02/2024 is in January."""

import numpy as np
import pyarrow as pa

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.columns import Columns
from dpzv.data.tables.date_spellings import MICROSECONDS_A_DAY, read_date
from dpzv.text import quote

_SET_ORDER = 'Set `date_order` for this party to "dmy" or "mdy".'


def dates(table: Columns, name: str) -> Floats:
    """The whole column as days since 1970-01-01 UTC, shape (rows,). NaN is missing."""
    array = table.array(name)
    stamps = array if arrays.is_date(array) else iso_stamps(array)
    if stamps is not None:
        return arrays.floats(stamps.cast(pa.int64())) / MICROSECONDS_A_DAY
    codes, values = arrays.distinct(array)
    serial = arrays.spread(
        arrays.matches(values, r"[1-9][0-9]{3,}(?:[.,][0-9]*)?"), codes, np.False_
    )
    if serial.any():
        raise table.cell_error(
            name,
            arrays.first(serial),
            "is a number, where a date is needed. Write dates like 2024-01-31, or format the "
            "column as dates in the spreadsheet.",
        )
    readings = read_dates(values)
    dmy, mdy = (arrays.spread(readings[:, side], codes, np.nan) for side in (0, 1))
    days: Floats = dmy if _order(table, name, dmy, mdy) == "dmy" else mdy
    if readings[:, 2].any():
        table.notify(name, "has two-digit years, which are read as 1969 to 2068.")
    table.notify_strays(name, (codes >= 0) & np.isnan(days), "a date")
    return days


def iso_stamps(array: Array) -> Array | None:
    """The fast path: timestamps, if all cells are ISO 8601 text."""
    if not arrays.is_text(array):
        return None
    stamps = arrays.try_cast(array, pa.timestamp("us"))
    return arrays.try_cast(array, pa.timestamp("us", "UTC")) if stamps is None else stamps


def read_dates(values: Array) -> Floats:
    """The fields of each value's `DateReading`, shape (values, 3)."""
    readings = [read_date(value) for value in values.to_pylist()]
    return np.array(readings, dtype=np.float64).reshape(-1, 3)


def date_texts(days: Floats) -> list[str]:
    """ISO 8601 text, with a time only where there is one; "" for NaN."""
    ticks = np.round(np.nan_to_num(days) * MICROSECONDS_A_DAY).astype(np.int64)
    texts = np.datetime_as_string(ticks.astype("datetime64[us]")).tolist()
    return [
        "" if missing else text.removesuffix(".000000").removesuffix("T00:00:00")
        for text, missing in zip(texts, np.isnan(days).tolist(), strict=True)
    ]


def _needed(dmy: Floats, mdy: Floats) -> dict[str, Mask]:
    """The orders that some cells cannot do without, with those cells."""
    only = {"dmy": np.isnan(mdy) & ~np.isnan(dmy), "mdy": np.isnan(dmy) & ~np.isnan(mdy)}
    return {order: cells for order, cells in only.items() if cells.any()}


def _order(table: Columns, name: str, dmy: Floats, mdy: Floats) -> str:
    needed = _needed(dmy, mdy)
    stated = table.dialect.date_order
    if stated is not None:
        for order, cells in needed.items():
            if order != stated:
                raise table.cell_error(
                    name,
                    arrays.first(cells),
                    f'contradicts `date_order` = "{stated}". Correct the cell or that setting.',
                )
        return stated
    if len(needed) == 2:
        other = quote(table.text(name, arrays.first(needed["dmy"])))
        raise table.cell_error(
            name,
            arrays.first(needed["mdy"]),
            f"has the month first, but {other} has the day first. Write all dates in one order.",
        )
    ambiguous = (dmy < mdy) | (dmy > mdy)
    if needed or not ambiguous.any():
        return next(iter(needed), "dmy")
    orders = _file_orders(table)
    if len(orders) == 1:
        return next(iter(orders))
    raise table.cell_error(
        name,
        arrays.first(ambiguous),
        f"could have the day or the month first, and no other date settles it. {_SET_ORDER}",
    )


def _file_orders(table: Columns) -> set[str]:
    if "date_order" not in table.evidence:
        orders: set[str] = set()
        for sample in table.samples():
            shaped = arrays.matches(sample, r"[0-9]{1,2}[-/.] ?[0-9]{1,2}[-/.].*")
            if 2 * shaped.sum() > len(sample):
                readings = read_dates(sample.unique())
                orders.update(_needed(readings[:, 0], readings[:, 1]))
        table.evidence["date_order"] = orders
    return table.evidence["date_order"]
