"""Dates as people type them, and the evidence for whether 01/02/2024 is in January."""

import datetime
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress, product

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.table import Table
from dpzv.text import quote


def _with_marks(*formats: str) -> list[str]:
    return [each.replace("/", mark) for each in formats for mark in "-/."]


_FORMATS = {
    "dmy": _with_marks("%d/%m/%Y", "%d/%m/%y"),
    "mdy": _with_marks("%m/%d/%Y", "%m/%d/%y"),
    "ymd": [*_with_marks("%y/%m/%d"), "%y年%m月%d日"],
}
# These read the same in either order. The last two are what `_respell` makes of a month's name.
_ORDERED_FORMATS = [*_with_marks("%Y/%m/%d"), "%Y年%m月%d日", "%d %m, %Y", "%d %m, %y"]

_MONTH_NAMES = (  # not the format %B, which follows the locale
    "january february march april may june july august september october november december"
)
_MONTHS = {"sept": 9} | {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for spelling in (name, name[:3])
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_NAMED = [
    re.compile(rf"{_WEEKDAY}{_DAY}\.?[-/ ]?{_MONTH},?[-/ ]?{_YEAR}", re.ASCII),
    re.compile(rf"{_WEEKDAY}{_MONTH}[-/ ]{_DAY},?[-/ ]{_YEAR}", re.ASCII),
]
_NAMED_YEAR_FIRST = re.compile(rf"(?P<year>\d\d)[-/. ]{_MONTH}[-/. ]{_DAY}", re.ASCII)
_NUMERIC = re.compile(r"(?:\d\d?[-/.年] ?\d\d?[-/.月] ?|\d{4}[-/.年]\d\d?[-/.月])\d+日?", re.ASCII)
_VERSION = re.compile(r"(?:\d\.\d\d?|\d\d\.\d)\.\d\d")  # such as 1.2.10
_FAR_YEAR = re.compile(r"(?!1[7-9]|2[01])\d{4}")
# A time has too many optional parts for a list of formats, and %I refuses "0:30 am".
_DATE_AND_TIME = (
    r"^(?P<date>.*?)"
    r"(?:(?:t|,? )(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
_SERIAL = r"[1-9][0-9]{3,}(?:[.,][0-9]*)?"  # a spreadsheet's count of days
_SPACES = r"[\pZ\t-\r\x1c-\x1f\x85]+"
_LONGEST = 64
_MICROSECONDS_A_DAY = 86_400_000_000


def dates(table: Table, name: str) -> Floats:
    """The whole column as days since 1970-01-01 UTC, shape (rows,). NaN is missing."""
    array = table.array(name)
    stamps = array if arrays.is_date(array) else iso_stamps(array)
    if stamps is not None:
        return arrays.floats(stamps.cast(pa.int64())) / _MICROSECONDS_A_DAY
    codes, values = arrays.distinct(array)
    serial = arrays.spread(arrays.matches(values, _SERIAL), codes, np.False_)
    if serial.any():
        raise table.cell_error(
            name,
            arrays.first(serial),
            "is a number, where a date is needed. Write dates like 2024-01-31, or format the "
            "column as dates in the spreadsheet.",
        )
    stated = table.dialect.date_order
    parsed, short = parse_dates(values, stated == "ymd")
    dmy, mdy = (arrays.spread(side, codes, np.nan) for side in parsed)
    order = _order(table, name, dmy, mdy)
    table.record_format(name, date_order=order)
    days: Floats = mdy if order == "mdy" else dmy
    if (short := arrays.spread(short, codes, np.False_) & ~np.isnan(days)).any():
        row = arrays.first(short)
        advice = table.source.advice("date_order", 'If the year comes first, set {} to "ymd".')
        table.notify(
            name,
            f"has two-digit years, which are read as 1969 to 2068: {quote(table.text(name, row))} "
            f"is {date_texts(days[row : row + 1])[0]}. {'' if stated else advice}",
        )
    table.notify_invalid(name, (codes >= 0) & np.isnan(days), "a date")
    return days


def iso_stamps(array: Array) -> Array | None:
    """The fast path: timestamps, if all cells are ISO 8601 text."""
    if not arrays.is_text(array):
        return None
    stamps = arrays.try_cast(array, pa.timestamp("us"))
    return arrays.try_cast(array, pa.timestamp("us", "UTC")) if stamps is None else stamps


def parse_dates(values: Array, year_first: bool = False) -> tuple[Floats, Mask]:
    """Each value as days with the day first and with the month first, shape (2, values).

    NaN is no date. The mask says which years have two digits. With `year_first`, those lead.
    """
    dated = arrays.matches(values, r"(?s).*\d\d.*")
    dated &= arrays.mask(pc.less_equal(pc.utf8_length(values), _LONGEST))
    text = pc.replace_substring_regex(pc.utf8_lower(values.filter(dated)), _SPACES, " ")
    fields = pc.extract_regex(text, _DATE_AND_TIME)
    codes, written = arrays.distinct(pc.struct_field(fields, "date"))
    plain = [_respell(each, year_first) for each in written.to_pylist()]
    time = _microseconds(fields)
    days, short = np.full((2, len(values)), np.nan), np.zeros(len(values), np.bool_)
    for side, order in enumerate(("dmy", "mdy")):
        formats = _ORDERED_FORMATS + _FORMATS["ymd"] * year_first + _FORMATS[order]
        stamps = _midnights(plain, formats)[codes] + time
        days[side, dated] = np.where(np.isnat(stamps), np.nan, stamps.astype(np.int64))
    short[dated] = np.array([not re.search(r"\d{4}", each) for each in plain], np.bool_)[codes]
    return days / _MICROSECONDS_A_DAY, short


def _respell(date: str, year_first: bool) -> str:
    """`date` as the formats expect it, or "" if it is none: pandas would also take "today"."""
    if _NUMERIC.fullmatch(date):
        date = date.replace(" ", "")
        return "" if _VERSION.fullmatch(date) and not year_first else date
    for pattern in [_NAMED_YEAR_FIRST] * year_first + _NAMED:
        if match := pattern.fullmatch(date):
            return f"{match['day']} {_MONTHS[match['month']]}, {match['year']}"
    return ""


def _midnights(dates: Sequence[str], formats: Sequence[str]) -> NDArray[np.datetime64]:
    """Each date by the first of `formats` that fits it, or NaT."""
    stamps = np.full(len(dates), np.datetime64("NaT", "us"))
    left = [at for at, date in enumerate(dates) if date and "0000" not in date]  # no year 0
    for each in formats:
        if left:
            stamps[left] = pd.to_datetime([dates[at] for at in left], format=each, errors="coerce")
            left = list(compress(left, np.isnat(stamps[left])))
    # pandas 2 knows only the years 1678 to 2261, and databases are full of 31/12/9999.
    for each, at in product(formats, [at for at in left if _FAR_YEAR.search(dates[at])]):
        with suppress(ValueError):
            stamps[at] = datetime.datetime.strptime(dates[at], each)
    return stamps


def _microseconds(fields: Array) -> NDArray[np.timedelta64]:
    """Each cell's time of day in UTC, from the fields of `_DATE_AND_TIME`. NaT is no time."""

    def number(field: str) -> Floats:
        digits = pc.replace_substring(pc.struct_field(fields, field), ",", ".")
        return arrays.floats(pc.binary_join_element_wise("0", digits, ""))

    def says(field: str, text: str) -> Mask:
        return arrays.mask(pc.equal(pc.struct_field(fields, field), text))

    hour, whole_day = number("hour"), says("half", "")
    valid = hour <= np.where(whole_day, 23, 12)
    hour = np.where(whole_day, hour, hour % 12 + 12 * says("half", "pm"))
    zone = np.where(says("sign", "-"), -1, 1) * (60 * number("zone_hours") + number("zone_minutes"))
    seconds = 60 * (60 * hour + number("minute") - zone) + number("second")
    return np.where(valid, np.round(seconds * 1e6), np.nan).astype("timedelta64[us]")


def date_texts(days: Floats) -> list[str]:
    """ISO 8601 text, with a time only where there is one; "" for NaN."""
    ticks = np.round(np.nan_to_num(days) * _MICROSECONDS_A_DAY).astype(np.int64)
    texts = np.datetime_as_string(ticks.astype("datetime64[us]")).tolist()
    return [
        "" if missing else text.removesuffix(".000000").removesuffix("T00:00:00")
        for text, missing in zip(texts, np.isnan(days).tolist(), strict=True)
    ]


def _required_orders(dmy: Floats, mdy: Floats) -> dict[str, Mask]:
    """The orders that some cells cannot do without, with those cells."""
    only = {"dmy": np.isnan(mdy) & ~np.isnan(dmy), "mdy": np.isnan(dmy) & ~np.isnan(mdy)}
    return {order: cells for order, cells in only.items() if cells.any()}


def _order(table: Table, name: str, dmy: Floats, mdy: Floats) -> str | None:
    """Whether the day or the month comes first, or None if that changes no cell."""
    needed = _required_orders(dmy, mdy)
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
    if trained := table.trained_choice(name, "date_order", _orders_proved):
        return trained
    orders = table.file_choices("date_order", _orders_proved)
    # Under "ymd", a column such as 24/01/31 would pass for proof that the day comes first.
    if len(orders) == 1 and stated is None:
        return next(iter(orders))
    raise table.cell_error(
        name,
        arrays.first(ambiguous),
        "could have the day or the month first, and no other date settles it. "
        + table.source.advice("date_order", 'Set {} to "dmy", "mdy" or "ymd".'),
    )


def _orders_proved(sample: Array) -> set[str]:
    shaped = arrays.matches(sample, r"[0-9]{1,2}[-/.] ?[0-9]{1,2}[-/.].*")
    if 2 * shaped.sum() <= len(sample):
        return set()
    return set(_required_orders(*parse_dates(sample.unique())[0]))
