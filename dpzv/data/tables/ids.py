"""IDs are text: their checks, and why two parties' IDs may fail to match."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.grid import Source
from dpzv.data.tables.words import count_of
from dpzv.text import quote

_SCIENTIFIC = re.compile(r"([0-9](?:[.,][0-9]{1,20})?)[eE]\+?([0-9]{1,2})")
_POINT_ZERO = re.compile(r"[.,]0+$")
_PUNCTUATION = re.compile(r"^\W+|\W+$|[\s_-]+")
_PART = re.compile(r"((?:[^\\|]|\\.)+)", re.DOTALL)
_EXCEL_DIGITS = 15
_TRIED = 2_000  # of one side's IDs, against all of the other's


def float_id(source: Source, value: float, line: int, digits: int = 53) -> str:
    """The text of an ID that is stored as a float with `digits` binary digits; "" for NaN."""
    if value != value:
        return ""
    if value.is_integer() and abs(value) < 2**digits:
        return str(int(value))
    problem = "may have lost digits" if value.is_integer() else "is not whole"
    raise source.error(
        f"the ID {value!r} is stored as a floating-point number and {problem}. "
        "Export the ID column again from its origin, as text.",
        line,
    )


def join_id(cells: Sequence[str]) -> str:
    """One ID from a row's ID cells: ("c7", "May") is "c7|May". Different cells never join alike."""
    if len(cells) == 1:
        return cells[0]
    return "|".join(cell.replace("\\", "\\\\").replace("|", "\\|") for cell in cells)


def split_id(id_: str, columns: int) -> list[str]:
    """The cells from which `join_id` made `id_`."""
    if columns == 1:
        return [id_]
    return [re.sub(r"\\([\\|])", r"\1", part) for part in _PART.findall(id_)]


def joined_ids(
    source: Source, names: Sequence[str], texts: Sequence[Array], lines: NDArray[np.int64]
) -> list[str]:
    """Each row's ID, from the ID columns. Their cells must all be filled, and the IDs differ."""
    columns = [_filled(source, name, text, lines) for name, text in zip(names, texts, strict=True)]
    ids = columns[0] if len(names) == 1 else list(map(join_id, zip(*columns, strict=True)))
    if len(set(ids)) == len(ids):
        return ids
    seen: dict[str, int] = {}
    row = next(row for row, each in enumerate(ids) if seen.setdefault(each, row) != row)
    remedy = (
        "A spreadsheet seems to have rounded the IDs: export them again, as text."
        if _SCIENTIFIC.fullmatch(ids[row])
        else "Keep one row per ID, or list in `id` all the columns that tell rows apart."
    )
    raise source.error(
        f"duplicate ID {quote(ids[row])}, which is also on {source.unit} {lines[seen[ids[row]]]} "
        f"({count_of(len(ids) - len(set(ids)), 'duplicate')} in all). {remedy}",
        int(lines[row]),
    )


def _filled(source: Source, name: str, text: Array, lines: NDArray[np.int64]) -> list[str]:
    if text.null_count:
        raise source.error(
            f"the ID in column {quote(name)} is empty ({count_of(text.null_count, 'such row')}). "
            "Give each row an ID, and remove rows that are not data, such as units or notes.",
            int(lines[arrays.first(arrays.mask(text.is_null()))]),
        )
    cells: list[str] = text.to_pylist()
    if pc.all(pc.string_is_ascii(text)).as_py():
        return cells
    return [unicodedata.normalize("NFC", cell) for cell in cells]


def _without_point_zero(text: str) -> str:
    return _POINT_ZERO.sub("", text) if "." in text or "," in text else text


_CAUSES: tuple[tuple[Callable[[str], str], str], ...] = (
    (_without_point_zero, 'one side wrote them as decimals, with ".0" at the end'),
    (lambda text: text.lstrip("0"), "one side lost or added leading zeros"),
    (str.casefold, "they differ in letter case"),
    (
        lambda text: _without_point_zero(text).lstrip("0").casefold(),
        'they differ in more than one of ".0" at the end, leading zeros and letter case',
    ),
    (lambda text: _PUNCTUATION.sub("", text), "they differ in quotes, spaces or punctuation"),
    (lambda text: "|".join(sorted(text.split("|"))), "their columns are listed in another order"),
)


def id_mismatch_hint(own: Sequence[str], other: Sequence[str]) -> str:
    """A sentence on why these unmatched IDs may be the same ones, or "" if nothing suggests it."""
    for pair, cause in _candidates(own, other):
        if pair:
            return (
                f"The IDs may be the same, but {cause}: {quote(pair[0])} beside {quote(pair[1])}. "
                "Export them as text, spelled alike, at both parties."
            )
    return ""


def _candidates(
    own: Sequence[str], other: Sequence[str]
) -> Iterator[tuple[tuple[str, str] | None, str]]:
    for key, cause in _CAUSES:
        yield _pair(own, other, key), cause
    rounded = "one side rounded them, as spreadsheets do with long numbers and scientific notation"
    yield _rounded_pair(own, other), rounded
    pair = _rounded_pair(other, own)
    yield pair and (pair[1], pair[0]), rounded


def _sample(ids: Sequence[str]) -> Sequence[str]:
    return ids[:: len(ids) // _TRIED + 1]


def _pair(
    own: Sequence[str], other: Sequence[str], key: Callable[[str], str]
) -> tuple[str, str] | None:
    if len(own) > len(other):  # a sample of the shorter side is likelier to hold a match
        pair = _pair(other, own, key)
        return pair and (pair[1], pair[0])
    by_key = {key(each): each for each in _sample(own)}
    for each in other:
        if by_key.get(key(each), each) != each:
            return by_key[key(each)], each
    return None


def _rounded_pair(damaged: Sequence[str], whole: Sequence[str]) -> tuple[str, str] | None:
    """An ID of `damaged` that is one of `whole`, to the digits that it kept."""
    spans = []
    for each in _sample(damaged):
        if _SCIENTIFIC.fullmatch(each):
            value = Decimal(each.replace(",", "."))
            step = 10 ** max(int(value.as_tuple().exponent), 0)
            spans.append((int(value) - step // 2, int(value) + step // 2, each))
        elif _is_long(each) and not each[_EXCEL_DIGITS:].strip("0"):
            step = 10 ** (len(each) - _EXCEL_DIGITS)
            spans.append((int(each) - step // 2, int(each) + step - 1, each))
    if not spans:
        return None
    spans.sort()
    lows = [low for low, _, _ in spans]
    for each in whole:
        if len(each) < 100 and each.isdecimal():
            low, high, text = spans[bisect_right(lows, int(each)) - 1]
            if low <= int(each) <= high and text != each:
                return text, each
    return None


def _is_long(text: str) -> bool:
    return _EXCEL_DIGITS < len(text) < 100 and text.isdecimal()
