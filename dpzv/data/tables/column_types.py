"""Which type a column has or why it is of no use, and its cells in that type's plain spelling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpzv.data.limits import MAX_CATEGORIES
from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.date_columns import date_texts, dates, iso_stamps, parse_dates
from dpzv.data.tables.number_columns import numbers, parse_numbers, plain_numbers
from dpzv.data.tables.table import Table
from dpzv.data.tables.words import (
    MISSING,
    PLACEHOLDERS,
    TRUTH,
    category_key,
    is_boolean,
    number_text,
)

Kind = Literal["number", "category", "boolean", "date", "dropped"]

_INVALID_SHARE = 0.05
_FEW_VALUES = 10
_FEW_WORDS = 3
_TRIAL_VALUES = 1_000
# "NA" is also a country, a region and a class name, so its reader decides.
_BLANKED = MISSING - {"na"}


@dataclass(frozen=True)
class Detected:
    kind: Kind
    reason: str = ""  # why the column is dropped


_ALL_MISSING = Detected("dropped", "all cells are missing")
_CONSTANT = Detected("dropped", "constant: all cells have the same value")


def detect(table: Table, name: str, rows: NDArray[np.int64], stated: str | None = None) -> Detected:
    """The column's type, judged from `rows` alone. The config may have `stated` it."""
    if stated == "number":
        return _of_values("number", numbers(table, name)[rows])
    array = table.array(name).take(pa.array(rows, pa.int64()))
    categorical = stated == "category" or table.require(name) in table.categorical
    if not categorical and (typed := _typed(array)):
        return typed
    codes, values = arrays.distinct(array)
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    categorical &= len(values) <= MAX_CATEGORIES
    kind = "category" if categorical else _text_kind(values, counts, table.dialect.date_order)
    missing = _among(values, MISSING if kind == "category" else PLACEHOLDERS)
    filled = int(counts[~missing].sum())
    different = _count_different(values.filter(~missing))
    if not filled:
        return _ALL_MISSING
    if different == 1 and filled == len(rows):
        return _CONSTANT
    near_unique = different > max(_FEW_VALUES, filled / 2)
    if kind == "category" and near_unique and not categorical:
        if _text_kind(values, counts, "ymd") == "date":
            advice = table.source.advice("date_order", 'If they are, set {} to "ymd".')
            table.notify(name, f"has cells that could be dates with the year first. {advice}")
        return Detected(
            "dropped", f"near-unique text: {different:,} different values in {filled:,} cells"
        )
    if kind == "number" and _are_codes(values):
        kind = "number" if near_unique or different > MAX_CATEGORIES // 2 else "category"
        other = "category" if kind == "number" else "number"
        table.notify(
            name,
            f"has leading zeros, as codes do, and is read as a {kind}. "
            f'If it is a {other}, give it {{ type = "{other}" }} under `columns`.',
        )
    return Detected("category" if different == 1 else kind)


def plain_cells(table: Table, name: str) -> list[str]:
    """The column as text that reads back the same from a comma-separated UTF-8 file."""
    array = table.array(name)
    if arrays.is_date(array):
        return date_texts(dates(table, name))
    if pa.types.is_floating(array.type):
        return [number_text(value) for value in arrays.floats(array).tolist()]
    codes, values = arrays.distinct(array)
    words = ["" if word.casefold() in _BLANKED else word for word in values.to_pylist()]
    cells: list[str] = np.array([*words, ""], dtype=object)[codes].tolist()
    if not arrays.is_text(array) or table.require(name) in table.categorical:
        return cells
    if plain_numbers(table, name) is not None or _are_codes(values):
        return cells
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    kind = _text_kind(values, counts, table.dialect.date_order)
    if kind == "number":
        respelled = [number_text(value) for value in numbers(table, name).tolist()]
    elif kind == "date":
        respelled = date_texts(dates(table, name))
    else:
        return cells
    return [new or old for new, old in zip(respelled, cells, strict=True)]


def _typed(array: Array) -> Detected | None:
    """The type of a column whose cells need no look at their spelling."""
    if arrays.is_date(array):
        return _of_values("date", arrays.floats(array.cast(pa.int64())))
    if pa.types.is_boolean(array.type):
        return _of_values("boolean", arrays.floats(array))
    plain = arrays.try_cast(array, pa.float64()) if arrays.is_text(array) else array
    if plain is None or (arrays.is_text(array) and _are_codes(array.drop_null())):
        return None
    return _of_values("number", arrays.floats(plain))


def _are_codes(text: Array) -> bool:
    """Whether all cells are digits and some have a leading zero, as ZIP codes do."""
    text = text.filter(~_among(text, PLACEHOLDERS))
    return bool(pc.all(pc.ascii_is_decimal(text)).as_py() and arrays.matches(text, "0.+").any())


def _of_values(kind: Kind, values: Floats) -> Detected:
    filled = values[~np.isnan(values)]
    if not len(filled):
        return _ALL_MISSING
    if filled.min() < filled.max() or np.isinf(filled[0]):  # the reader reports an infinity
        return Detected(kind)
    # One value beside empty cells is a tick box. As a category, its presence still counts.
    return _CONSTANT if len(filled) == len(values) else Detected("category")


def _among(values: Array, words: frozenset[str]) -> Mask:
    return arrays.mask(pc.is_in(pc.utf8_lower(values), pa.array(sorted(words))))


def _count_different(values: Array) -> int:
    if len(values) > MAX_CATEGORIES:
        return len(pc.utf8_lower(values).unique())
    return len({category_key(value) for value in values.to_pylist()})


def _text_kind(values: Array, counts: NDArray[np.int64], date_order: str | None) -> Kind:
    """The type of a text column, from its distinct values and how often each occurs."""
    filled = ~_among(values, PLACEHOLDERS)
    values, counts = values.filter(filled), counts[filled]
    if not len(values):
        return "category"
    if len(values) <= _TRIAL_VALUES and is_boolean(words := values.to_pylist()):
        both = len({TRUTH.get(category_key(word)) for word in words}) > 1
        return "boolean" if both else "category"
    if _mostly(values, counts, lambda text: parse_numbers(text).numeric):
        return "number"
    dated = _mostly(values, counts, lambda text: _are_dates(text, date_order))
    return "date" if dated else "category"


def _are_dates(values: Array, date_order: str | None) -> Mask:
    if iso_stamps(values) is not None:
        return np.ones(len(values), dtype=np.bool_)
    return np.asarray(~np.isnan(parse_dates(values, date_order == "ymd")[0]).all(axis=0))


def _mostly(values: Array, counts: NDArray[np.int64], test: Callable[[Array], Mask]) -> bool:
    """Whether the cells that fail `test` are few enough to be invalid."""
    if len(values) > 10 * _TRIAL_VALUES:  # spares a parse of every name or address
        trial = values.take(np.linspace(0, len(values) - 1, _TRIAL_VALUES).astype(np.int64))
        if test(trial).mean() < 0.25:
            return False
    passed = test(values)
    good, invalid = int(counts[passed].sum()), int(counts[~passed].sum())
    if not invalid:
        return True
    if passed.sum() <= _FEW_VALUES and good > 2 * passed.sum():
        # A short scale with a level such as "3+" or "10A" is a set of categories.
        if arrays.matches(values.filter(~passed), ".*[0-9].*").any():
            return False
    elif passed.sum() > _FEW_VALUES and (~passed).sum() <= _FEW_WORDS and good >= invalid:
        return True  # a measurement, and a few ways to say that there is none
    return invalid <= max(1, _INVALID_SHARE * (good + invalid)) and good >= 3 * invalid
