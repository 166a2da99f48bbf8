"""The ways in which people spell a number."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask

_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
_BARE = f"[+-]?[0-9.,]+{_EXPONENT}"
_CURRENCY = (
    r"(?:US|AU|CA|NZ|HK|[ACRS])?\$|[£¤¥\u20a0-\u20bf元円]|kr\.?|zł|Kč|Rs\.?|Fr\.|"
    r"USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|BRL|MXN|ZAR|KRW|HKD|SGD"
)
_DRESSED = re.compile(
    rf"(?P<outer>[+-]?) ?(?P<before>{_CURRENCY})? ?(?P<open>\(?)(?P<inner>[+-]?) ?"
    rf"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)(?P<exponent>{_EXPONENT})"
    rf" ?(?P<after>%|{_CURRENCY})?(?P<close>\)?)(?P<trailing>-?)"
)
_SPACED = re.compile(r"[1-9][0-9]{0,2}(?:[' ][0-9]{3})+(?:[.,][0-9]+)?")
_INFINITY = re.compile(r"[+-]?(?:inf|infinity|∞|1\.#inf)", re.IGNORECASE)
_LOOKALIKES = str.maketrans("−–’", "--'")
_LONGEST = 400


def _grammar(mark: str, group: str) -> str:
    """Digits with a decimal `mark`, and `group` between thousands (or lakhs: 12,34,567)."""
    grouped = f"[1-9][0-9]{{0,2}}(?:[{group}][0-9]{{3}})+"
    lakhs = "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if group == "," else ""
    return (
        f"[+-]?(?:(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"
        f"|(?:{grouped}{lakhs})(?:[{mark}][0-9]*)?)"
    )


@dataclass(frozen=True)
class Readings:
    """Each text's value with a decimal point and with a decimal comma; NaN where it has none."""

    point: Floats
    comma: Floats
    percent: Mask
    currencies: frozenset[str]

    @property
    def numeric(self) -> Mask:
        return ~(np.isnan(self.point) & np.isnan(self.comma))

    @property
    def ambiguous(self) -> Mask:
        return (self.point < self.comma) | (self.point > self.comma)

    @property
    def marks(self) -> set[str]:
        """The decimal marks that some text cannot do without."""
        no_point, no_comma = np.isnan(self.point), np.isnan(self.comma)
        needed = {".": no_comma & ~no_point, ",": no_point & ~no_comma}
        return {mark for mark, texts in needed.items() if texts.any()}


def read_numerals(text: Array) -> Readings:
    """Both readings of every cell. Only signs, currencies and the like are handled in Python."""
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    dressed = ~arrays.matches(text, _BARE) & arrays.mask(text.is_valid())
    percent = np.zeros(len(text), dtype=np.bool_)
    currencies: set[str] = set()
    if dressed.any():
        codes, values = arrays.distinct(text.filter(dressed))
        parts = [_undress(value) for value in values.to_pylist()]
        bare = pa.array([digits for digits, _ in parts], pa.string()).take(codes)
        text = pc.replace_with_mask(text, pa.array(dressed), bare)
        percent[dressed] = np.array([unit == "%" for _, unit in parts])[codes]
        currencies = {unit for _, unit in parts} - {"", "%"}
    point, comma = _values(text, ".", ",", percent), _values(text, ",", ".", percent)
    return Readings(point, comma, percent, frozenset(currencies))


def _values(text: Array, mark: str, group: str, percent: Mask) -> Floats:
    valid = arrays.matches(text, _grammar(mark, group))
    digits = pc.replace_substring(text.filter(valid), group, "")
    if mark != ".":
        digits = pc.replace_substring(digits, mark, ".")
    if percent.any():  # an exponent gives exactly the float that the fraction's own text gives
        digits = pc.if_else(percent[valid], pc.binary_join_element_wise(digits, "e-2", ""), digits)
    values = np.full(len(text), np.nan)
    values[valid] = arrays.floats(digits)
    return values


def _undress(text: str) -> tuple[str | None, str]:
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
    match = _DRESSED.fullmatch(text[1:-1].strip() if bracketed else text)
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
