"""Dates as people type them, and the evidence for whether 01/02/2024 is in January."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.columns import Columns
from dpzv.text import quote

_MONTH_NAMES = (  # not the format %B, which follows the locale
    "january february march april may june july august september october november december"
)
_MONTHS = {"sept": "9"} | {
    spelling: str(number)
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for spelling in (name, name[:3], str(number), f"{number:02}")
}
_TIME = (
    r"(?:(?:t|,? )(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
_YEAR = r"(?P<year>\d{4}|\d{2})"
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_NAME = r"(?P<month>[a-z]{3,9})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
# Patterns only cut a cell into its fields, since a format has no optional parts.
_UNORDERED = [rf"(?P<day>\d{{1,2}})[{m}] ?(?P<month>\d{{1,2}})[{m}] ?{_YEAR}" for m in "-/."]
_ORDERED = [
    *(rf"(?P<year>\d{{4}})[{m}](?P<month>\d{{1,2}})[{m}](?P<day>\d{{1,2}})" for m in "-/."),
    r"(?P<year>\d{4})年(?P<month>\d{1,2})月(?P<day>\d{1,2})日",
    rf"{_WEEKDAY}{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
    rf"{_WEEKDAY}{_NAME}[-/ ]{_DAY},?[-/ ]{_YEAR}",
]
_YEAR_FIRST = r"(?P<year>\d\d)[-/.年] ?(?P<month>\d{1,2}|[a-z]{3,9})[-/.月] ?(?P<day>\d{1,2})日?"
_VERSION = r"(?:\d\. ?\d\d?|\d\d\. ?\d)\. ?\d\d(?:\D.*)?"  # such as 1.2.10
_SPACES = r"[\pZ\t-\r\x1c-\x1f\x85]+"
_LONGEST = 64
_MICROSECONDS_A_DAY = 86_400_000_000
_DAYS_IN_400_YEARS = 146_097


def dates(table: Columns, name: str) -> Floats:
    """The whole column as days since 1970-01-01 UTC, shape (rows,). NaN is missing."""
    array = table.array(name)
    stamps = array if arrays.is_date(array) else iso_stamps(array)
    if stamps is not None:
        return arrays.floats(stamps.cast(pa.int64())) / _MICROSECONDS_A_DAY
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
    stated = table.dialect.date_order
    readings, short = read_dates(values, stated == "ymd")
    dmy, mdy = (arrays.spread(side, codes, np.nan) for side in readings)
    order = _order(table, name, dmy, mdy)
    table.settle(name, date_order=order)
    days: Floats = mdy if order == "mdy" else dmy
    if (short := arrays.spread(short, codes, np.False_) & ~np.isnan(days)).any():
        row = arrays.first(short)
        advice = table.source.advice("date_order", 'If the year comes first, set {} to "ymd".')
        table.notify(
            name,
            f"has two-digit years, which are read as 1969 to 2068: {quote(table.text(name, row))} "
            f"is {date_texts(days[row : row + 1])[0]}. {'' if stated else advice}",
        )
    table.notify_strays(name, (codes >= 0) & np.isnan(days), "a date")
    return days


def iso_stamps(array: Array) -> Array | None:
    """The fast path: timestamps, if all cells are ISO 8601 text."""
    if not arrays.is_text(array):
        return None
    stamps = arrays.try_cast(array, pa.timestamp("us"))
    return arrays.try_cast(array, pa.timestamp("us", "UTC")) if stamps is None else stamps


def read_dates(values: Array, year_first: bool = False) -> tuple[Floats, Mask]:
    """Each value as days with the day first and with the month first, shape (2, values).

    NaN is no date. The mask says which years have two digits. With `year_first`, those lead.
    """
    days, short = np.full((2, len(values)), np.nan), np.zeros(len(values), np.bool_)
    dated = arrays.mask(pc.less_equal(pc.utf8_length(values), _LONGEST))
    rows = np.flatnonzero(dated & arrays.matches(values, r"(?s).*\d\d.*"))
    text = pc.replace_substring_regex(pc.utf8_lower(values.take(rows)), _SPACES, " ")
    for pattern in [_YEAR_FIRST] * year_first + _UNORDERED + _ORDERED:
        if not len(rows):
            break
        found = arrays.matches(text, pattern + _TIME)
        if pattern in _UNORDERED:
            found &= ~arrays.matches(text, _VERSION)
        if not found.any():
            continue
        fields = pc.extract_regex(text.filter(found), f"^{pattern}{_TIME}$")
        parts = pa.Table.from_struct_array(fields).to_pandas()
        days[:, rows[found]] = _days(parts, parts.month, parts.day)
        if pattern in _UNORDERED:
            days[1, rows[found]] = _days(parts, parts.day, parts.month)
        short[rows[found]] = parts.year.str.len() == 2
        rows, text = rows[~found], text.filter(~found)
    return days, short


def _days(parts: Any, month: Any, day: Any) -> Floats:
    """Days since 1970 from a DataFrame of text with the patterns' fields."""
    year = parts.year.astype(np.int64).to_numpy()
    year = np.where(parts.year.str.len() == 2, (year - 69) % 100 + 1969, year)  # as POSIX's %y
    # pandas 2 ends in 2262, and 31/12/9999 is common. The calendar repeats every 400 years.
    cycles, within = np.divmod(year - 1800, 400)
    numbered = month.map(lambda name: _MONTHS.get(name, "0"))
    text = day.str.cat([numbered, pd.Series(within + 1800).astype(str)], sep=" ")
    stamps = pd.to_datetime(text, format="%d %m %Y", errors="coerce")
    days = stamps.to_numpy("datetime64[D]").astype(np.int64) + cycles * _DAYS_IN_400_YEARS

    def number(field: str) -> Any:
        return arrays.floats(pa.array("0" + parts[field].str.replace(",", ".")))

    hour, half = number("hour"), parts.half.to_numpy(object)
    valid = stamps.notna() & (year > 0) & (hour <= np.where(half == "", 23, 12))
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    zone = np.where(parts.sign == "-", -1, 1) * (60 * number("zone_hours") + number("zone_minutes"))
    seconds = 60 * (60 * hour + number("minute") - zone) + number("second")
    ticks = days * _MICROSECONDS_A_DAY + np.round(seconds * 1e6).astype(np.int64)
    return np.where(valid, ticks / _MICROSECONDS_A_DAY, np.nan)


def date_texts(days: Floats) -> list[str]:
    """ISO 8601 text, with a time only where there is one; "" for NaN."""
    ticks = np.round(np.nan_to_num(days) * _MICROSECONDS_A_DAY).astype(np.int64)
    texts = np.datetime_as_string(ticks.astype("datetime64[us]")).tolist()
    return [
        "" if missing else text.removesuffix(".000000").removesuffix("T00:00:00")
        for text, missing in zip(texts, np.isnan(days).tolist(), strict=True)
    ]


def _needed(dmy: Floats, mdy: Floats) -> dict[str, Mask]:
    """The orders that some cells cannot do without, with those cells."""
    only = {"dmy": np.isnan(mdy) & ~np.isnan(dmy), "mdy": np.isnan(dmy) & ~np.isnan(mdy)}
    return {order: cells for order, cells in only.items() if cells.any()}


def _order(table: Columns, name: str, dmy: Floats, mdy: Floats) -> str | None:
    """Whether the day or the month comes first, or None if that changes no cell."""
    needed = _needed(dmy, mdy)
    stated = table.dialect.date_order
    if stated in ("dmy", "mdy"):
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
        return next(iter(needed), None)
    if trained := table.as_trained(name, "date_order", _orders_shown):
        return trained
    orders: set[str] = set().union(*table.shown("date_order", _orders_shown).values())
    # Under "ymd", a column such as 24/01/31 would pass for proof that the day comes first.
    if len(orders) == 1 and stated is None:
        return next(iter(orders))
    raise table.cell_error(
        name,
        arrays.first(ambiguous),
        "could have the day or the month first, and no other date settles it. "
        + table.source.advice("date_order", 'Set {} to "dmy", "mdy" or "ymd".'),
    )


def _orders_shown(sample: Array) -> set[str]:
    shaped = arrays.matches(sample, r"[0-9]{1,2}[-/.] ?[0-9]{1,2}[-/.].*")
    if 2 * shaped.sum() <= len(sample):
        return set()
    return set(_needed(*read_dates(sample.unique())[0]))
