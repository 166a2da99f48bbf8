"""Numbers as people type them, and the evidence for whether 1.234 is near one or a thousand."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.table import Table, booleans
from dpzv.data.tables.words import is_boolean, number_text
from dpzv.errors import InputError
from dpzv.text import quote

_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_BARE = f"[+-]?[0-9.,]+{_EXPONENT}"
_CURRENCY = (
    r"(?:US|AU|CA|NZ|HK|[ACRS])?\$|[£¤¥\u20a0-\u20bf元円]|kr\.?|zł|Kč|Rs\.?|Fr\.|"
    r"USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR|KRW|HKD|SGD"
)
_FORMATTED = re.compile(
    rf"(?P<outer>[+-]?) ?(?P<before>{_CURRENCY})? ?(?P<open>\(?)(?P<inner>[+-]?) ?"
    rf"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)(?P<exponent>{_EXPONENT})"
    rf" ?(?P<after>%|{_CURRENCY})?(?P<close>\)?)(?P<trailing>-?)"
)
_SPACED = re.compile(r"[1-9][0-9]{0,2}(?:[' ][0-9]{3})+(?:[.,][0-9]+)?")
_INFINITY = re.compile(r"[+-]?(?:inf|infinity|∞|1\.#inf)", re.IGNORECASE)
_LOOKALIKES = str.maketrans("−–’", "--'")
_LONGEST = 400
_COULD_BE_THOUSANDS = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"
_FIRST_CELLS = 1_000


@dataclass(frozen=True)
class ParsedNumbers:
    """Each text's value with a decimal point and with a decimal comma; NaN where it has none."""

    point: Floats
    comma: Floats
    percent: Mask
    currencies: frozenset[str]

    @property
    def values(self) -> Floats:
        """With a decimal point wherever that gives a number."""
        return np.where(np.isnan(self.point), self.comma, self.point)

    @property
    def numeric(self) -> Mask:
        return ~np.isnan(self.values)

    @property
    def ambiguous(self) -> Mask:
        return (self.point < self.comma) | (self.point > self.comma)

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some text cannot do without."""
        no_point, no_comma = np.isnan(self.point), np.isnan(self.comma)
        needed = {".": no_comma & ~no_point, ",": no_point & ~no_comma}
        return {mark for mark, texts in needed.items() if texts.any()}


def numbers(table: Table, name: str) -> Floats:
    """The whole column, shape (rows,). NaN is an empty cell or a word."""
    array = table.array(name)
    if arrays.is_date(array) and array.null_count < len(array):
        row = arrays.first(arrays.mask(array.is_valid()))
        raise table.cell_error(name, row, "is a date, where a number is needed. Check the column.")
    if arrays.is_date(array):
        return np.full(len(array), np.nan)
    table.record_format(name, units=())
    if pa.types.is_floating(array.type) and table.source.unit == "line":
        table.record_format(name, decimal=".")
    values = plain_numbers(table, name) if arrays.is_text(array) else arrays.floats(array)
    if values is None:
        values = _formatted_numbers(table, name)
    if (infinite := np.isinf(values)).any():
        raise table.cell_error(
            name, arrays.first(infinite), "is infinite. Write a finite number, or leave it empty."
        )
    return values


def plain_numbers(table: Table, name: str) -> Floats | None:
    """The fast path: the values of a text column whose cells all mean what they would in Python."""
    text = table.array(name)
    values = arrays.try_cast(text, pa.float64())
    if values is None:
        return None
    pointed = text.filter(pc.match_substring(text, "."))
    if len(pointed):
        settled = not arrays.matches(pointed[:_FIRST_CELLS], _COULD_BE_THOUSANDS).all()
        if not settled or table.dialect.decimal == ",":
            return None
        table.record_format(name, decimal=".")
    return arrays.floats(values)


def _formatted_numbers(table: Table, name: str) -> Floats:
    text = table.array(name)
    parsed = parse_numbers(text)
    filled = arrays.mask(text.is_valid())
    if not parsed.numeric.any() and is_boolean(text.drop_null().unique().to_pylist()):
        return booleans(table, name)
    values, ambiguous = parsed.values, parsed.ambiguous
    if ambiguous.any():
        mark = _decimal_mark(table, name, parsed.marks, ambiguous)
        values[ambiguous] = (parsed.point if mark == "." else parsed.comma)[ambiguous]
        table.record_format(name, decimal=mark)
    elif len(parsed.marks) == 1:
        table.record_format(name, decimal=min(parsed.marks))
    _check_units(table, name, parsed, values)
    table.notify_invalid(name, filled & np.isnan(values), "a number")
    return values


def _check_units(table: Table, name: str, parsed: ParsedNumbers, values: Floats) -> None:
    units = sorted(parsed.currencies)
    if parsed.percent.any():
        units.append("%")
        unsigned = ~parsed.percent & (np.abs(values) > 1) & np.isfinite(values)
        if unsigned.any():
            raise table.cell_error(
                name,
                arrays.first(unsigned),
                "has no % sign, though other cells do, so its scale is unclear. "
                "Write the sign in all cells or in none.",
            )
        table.notify(name, "has percent signs, and 5% is read as 0.05.")
    if len(parsed.currencies) > 1:
        signs = ", ".join(quote(sign) for sign in sorted(parsed.currencies))
        table.notify(name, f"mixes currencies ({signs}), which are not converted.")
    table.record_format(name, units=tuple(units))


def _decimal_mark(table: Table, name: str, proved: set[str], ambiguous: Mask) -> str:
    """The decimal mark of the `ambiguous` cells, given the marks that the others have `proved`.

    The config decides, else the column's other cells, else training, else the file's other columns.
    """
    row = arrays.first(ambiguous)
    stated = table.dialect.decimal
    if stated is not None:
        if proved and stated not in proved:
            raise table.cell_error(
                name,
                row,
                f"has two readings, and the column's other cells contradict `decimal` = "
                f'"{stated}". Correct the cells or that setting.',
            )
        return stated
    if len(proved) != 1 and (trained := table.trained_choice(name, "decimal", _marks_proved)):
        return trained
    marks = proved or table.file_choices("decimal", _marks_proved)
    if marks == {","} and not proved and table.point_is_usual:
        table.notify(
            name,
            "is read with a decimal comma, like the file's other columns. "
            + table.source.advice("decimal", "If that is wrong, set {}."),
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
                "the comma is read as marking thousands. "
                + table.source.advice("decimal", "Else set {}."),
            )
        return "."
    raise _ambiguity(table, name, row)


def _ambiguity(table: Table, name: str, row: int) -> InputError:
    parsed = parse_numbers(table.array(name)[row : row + 1])
    point, comma = number_text(float(parsed.point[0])), number_text(float(parsed.comma[0]))
    return table.cell_error(
        name,
        row,
        f"could be {point} or {comma}, and the other cells do not settle it. "
        + table.source.advice("decimal", 'Set {} to "." or ",".'),
    )


def _marks_proved(sample: Array) -> set[str]:
    parsed = parse_numbers(sample)
    return parsed.marks if 2 * parsed.numeric.sum() > len(sample) else set()


def parse_numbers(text: Array) -> ParsedNumbers:
    """Both readings of every cell. Only signs, currencies and the like are handled in Python."""
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    formatted = ~arrays.matches(text, _BARE) & arrays.mask(text.is_valid())
    percent = np.zeros(len(text), dtype=np.bool_)
    currencies: set[str] = set()
    if formatted.any():
        codes, values = arrays.distinct(text.filter(formatted))
        parts = [_strip_symbols(value) for value in values.to_pylist()]
        bare = pa.array([digits for digits, _ in parts], pa.string()).take(codes)
        text = pc.replace_with_mask(text, pa.array(formatted), bare)
        percent[formatted] = np.array([unit == "%" for _, unit in parts])[codes]
        currencies = {unit for _, unit in parts} - {"", "%"}
    point, comma = _values(text, ".", ",", percent), _values(text, ",", ".", percent)
    return ParsedNumbers(point, comma, percent, frozenset(currencies))


def _values(text: Array, mark: str, group: str, percent: Mask) -> Floats:
    valid = arrays.matches(text, _number_pattern(mark, group))
    digits = pc.replace_substring(text.filter(valid), group, "")
    if mark != ".":
        digits = pc.replace_substring(digits, mark, ".")
    if percent.any():  # an exponent gives exactly the float that the fraction's own text gives
        digits = pc.if_else(percent[valid], pc.binary_join_element_wise(digits, "e-2", ""), digits)
    values = np.full(len(text), np.nan)
    values[valid] = arrays.floats(digits)
    return values


def _strip_symbols(text: str) -> tuple[str | None, str]:
    """The sign and digits alone (None if `text` is no number), and the currency or "%"."""
    if len(text) > _LONGEST:
        return None, ""
    if not text.isascii():
        if any(unicodedata.category(char) == "No" for char in text):  # NFKC makes 10² into 102
            return None, ""
        text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    if _INFINITY.fullmatch(text):
        return "1e999", ""
    bracketed = text.startswith("(") and text.endswith(")")
    match = _FORMATTED.fullmatch(text[1:-1].strip() if bracketed else text)
    if match is None or bool(match["open"]) != bool(match["close"]):
        return None, ""
    signs = "-" * bracketed + "".join(match.group("outer", "open", "inner", "trailing"))
    digits, unit = match["digits"], match["before"] or match["after"] or ""
    if len(signs) > 1 or (match["before"] and match["after"]) or (unit and match["exponent"]):
        return None, ""
    if " " in digits or "'" in digits:
        if not _SPACED.fullmatch(digits):
            return None, ""
        digits = digits.replace(" ", "").replace("'", "")
    return ("" if signs in ("", "+") else "-") + digits + match["exponent"], unit


def _number_pattern(mark: str, group: str) -> str:
    """Digits with a decimal `mark`, and `group` between thousands (or lakhs: 12,34,567)."""
    grouped = f"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if group == "," else ""
    return (
        f"[+-]?(?:(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
        f"|(?:{grouped}{lakhs})(?:[{mark}][0-9]*)?)"
    )
