"""The ways in which people spell a date."""

import datetime
import math
import re
from typing import NamedTuple

_MONTH_NAMES = (  # not the calendar module's, which follow the locale
    "january february march april may june july august september october november december"
)
_MONTHS = {"sept": 9} | {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), start=1)
    for spelling in (name, name[:3])
}
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
_YEAR = r"(?P<year>\d{4}|\d{2})"
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_NAME = r"(?P<month>[a-z]{3,9})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_UNORDERED = re.compile(
    rf"(?P<day>\d{{1,2}})(?P<mark>[-/.]) ?(?P<month>\d{{1,2}})(?P=mark) ?{_YEAR}{_TIME}", re.ASCII
)
_ORDERED = [
    re.compile(pattern + _TIME, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d{1,2})(?P=mark)(?P<day>\d{1,2})",
        r"(?P<year>\d{4})年(?P<month>\d{1,2})月(?P<day>\d{1,2})日",
        rf"{_WEEKDAY}{_DAY}\.?[-/ ]?{_NAME},?[-/ ]?{_YEAR}",
        rf"{_WEEKDAY}{_NAME}[-/ ]{_DAY},?[-/ ]{_YEAR}",
    )
]
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_LONGEST = 64
MICROSECONDS_A_DAY = 86_400_000_000


class DateReading(NamedTuple):
    """Days since 1970 with the day first and with the month first; NaN where there is none."""

    dmy: float
    mdy: float
    short_year: bool = False


_NO_DATE = DateReading(math.nan, math.nan)


def read_date(text: str) -> DateReading:
    if len(text) > _LONGEST:
        return _NO_DATE
    text = " ".join(text.lower().split())
    if match := _UNORDERED.fullmatch(text):
        short_year = len(match["year"]) == 2
        if short_year and match["mark"] == "." and len(match["day"] + match["month"]) < 4:
            return _NO_DATE  # a version, such as 1.2.10
        one, two = int(match["day"]), int(match["month"])
        return DateReading(_days(match, two, one), _days(match, one, two), short_year)
    for pattern in _ORDERED:
        if match := pattern.fullmatch(text):
            month = match["month"]
            number = int(month) if month.isdigit() else _MONTHS.get(month, 0)
            days = _days(match, number, int(match["day"]))
            return DateReading(days, days, len(match["year"]) == 2)
    return _NO_DATE


def _days(match: re.Match[str], month: int, day: int) -> float:
    year = int(match["year"])
    if len(match["year"]) == 2:
        year += 1900 if year >= 69 else 2000  # POSIX strptime's rule
    try:
        days = datetime.date(year, month, day).toordinal() - _EPOCH
    except ValueError:
        return math.nan
    if match["hour"] is None:
        return float(days)
    hour = int(match["hour"])
    if hour > (12 if match["half"] else 23):
        return math.nan
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    minutes = 60 * hour + int(match["minute"])
    if match["sign"]:
        offset = 60 * int(match["zone_hours"]) + int(match["zone_minutes"] or 0)
        minutes -= offset if match["sign"] == "+" else -offset
    seconds = 60 * minutes + float((match["second"] or "0").replace(",", "."))
    return float(days * MICROSECONDS_A_DAY + round(seconds * 1e6)) / MICROSECONDS_A_DAY
