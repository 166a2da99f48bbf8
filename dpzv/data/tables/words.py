"""When two pieces of text mean the same, and which ones mean "no value"."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

_SPREADSHEET_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}

# Missing in a column of any type.
MISSING = frozenset(
    {"", "?", "na", "n/a", "n.a.", "nan", "null", "<na>", "\\n"} | _SPREADSHEET_ERRORS
)
# Missing among numbers, dates or booleans. Among categories, "none" is an answer.
PLACEHOLDERS = MISSING | {"none", "nil", "nat", "missing", "unknown", "-", "--", "–", "—", "."}

# (true, false), as people type them and as spreadsheets translate them.
BOOLEAN_PAIRS = (
    ("true", "false"),
    ("yes", "no"),
    ("y", "n"),
    ("t", "f"),
    ("wahr", "falsch"),
    ("vrai", "faux"),
    ("verdadero", "falso"),
)
TRUTH = {"1": 1.0, "0": 0.0} | {
    word: value for pair in BOOLEAN_PAIRS for word, value in zip(pair, (1.0, 0.0), strict=True)
}

# Codes such as "007" and "1e5" are left alone, and so is "1,234", which has two readings.
_NUMERAL = re.compile(
    r"[+-]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)(?:e[+-][0-9]{1,3})?"
)


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


def name_key(name: str) -> str:
    """The form in which column names compare: without letter case and spaces."""
    return "".join(_fold(name).replace("\ufeff", "").split())


def category_key(value: str) -> str:
    """The form in which values compare: stripped, case-folded, NFC, and "1.0" as "1"."""
    key = " ".join(_fold(value).split())
    if not _NUMERAL.fullmatch(key):
        return key
    number = Decimal(key.replace(",", "."))
    if not number:
        return "0"
    digits = format(number, "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def is_boolean(values: Iterable[str]) -> bool:
    """Whether all say yes or no. Single letters must be one pair: "t", "f", "n" are codes."""
    keys = {category_key(value) for value in values} - PLACEHOLDERS
    if not keys or not keys <= TRUTH.keys():
        return False
    words = {key for key in keys if len(key) > 1}
    letters = {key for key in keys - words if key.isalpha()}
    if not letters:
        return bool(words)
    return any(letters <= set(pair) for pair in BOOLEAN_PAIRS)


def number_text(value: float) -> str:
    """The shortest text that reads back as `value`; "" for NaN."""
    if value != value:
        return ""
    return str(int(value)) if value.is_integer() and abs(value) < 2**53 else repr(value)


def count_of(count: int, noun: str) -> str:
    """A count with its noun: "1 row", "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
