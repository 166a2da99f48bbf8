"""One cell of a table as text, for the terminal and the page alike."""

import math

from dpzv.errors import InputError
from dpzv.text import size

UNITS = ("text", "bytes", "seconds", "ratio", "fraction", "count")
MISSING = "n/a"


def format_cell(value: object, unit: str) -> str:
    """Text stands as it is under any unit, so that a column of numbers can say "never"."""
    if unit not in UNITS:
        raise InputError(f"{unit!r} is not a unit. The units are {', '.join(UNITS)}.")
    if value is None:
        return MISSING
    if unit == "text" or isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if not math.isfinite(value):
        return MISSING if math.isnan(value) else str(value)
    if value < 0:
        return "-" + format_cell(-value, unit)
    match unit:
        case "bytes":
            return size(value)
        case "seconds":
            return _duration(value)
        case "ratio":
            return f"{_three_digits(value)}×"
        case "fraction":
            return f"{value:.1%}"
    return f"{value:,.0f}" if value == round(value) else _three_digits(value)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _duration(seconds: float) -> str:
    for name, scale, least in ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3):
        if seconds >= least:
            return f"{_three_digits(seconds / scale)} {name}"
    return f"{_three_digits(seconds * 1e6)} µs" if seconds else "0 s"
