"""Which type a column has, or why it is of no use."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Floats, Mask
from dpzv.data.tables.columns import Columns
from dpzv.data.tables.date_columns import iso_stamps, read_dates
from dpzv.data.tables.limits import MAX_CATEGORIES
from dpzv.data.tables.numerals import read_numerals
from dpzv.data.tables.word_columns import is_boolean
from dpzv.data.tables.words import MISSING, PLACEHOLDERS, TRUTH, category_key

Kind = Literal["number", "category", "boolean", "date", "dropped"]

_STRAY_SHARE = 0.05
_FEW_VALUES = 10
_FEW_WORDS = 3
_TRIAL_VALUES = 1_000


@dataclass(frozen=True)
class Detected:
    kind: Kind
    reason: str = ""  # why the column is dropped


_ALL_MISSING = Detected("dropped", "all cells are missing")
_CONSTANT = Detected("dropped", "constant: all cells have the same value")


def detect(table: Columns, name: str, rows: NDArray[np.int64]) -> Detected:
    """The column's type, judged from `rows` alone."""
    array = table.array(name).take(pa.array(rows, pa.int64()))
    if arrays.is_date(array):
        return _of_values("date", arrays.floats(array.cast(pa.int64())))
    if pa.types.is_boolean(array.type):
        return _of_values("boolean", arrays.floats(array))
    plain = arrays.try_cast(array, pa.float64()) if arrays.is_text(array) else array
    if plain is not None:
        return _of_values("number", arrays.floats(plain))
    codes, values = arrays.distinct(array)
    counts = np.bincount(codes[codes >= 0], minlength=len(values))
    kind = spelled_kind(values, counts)
    missing = _among(values, MISSING if kind == "category" else PLACEHOLDERS)
    filled = int(counts[~missing].sum())
    different = _count_different(values.filter(~missing))
    if not filled:
        return _ALL_MISSING
    if different == 1 and filled == len(rows):
        return _CONSTANT
    if kind == "category" and different > max(_FEW_VALUES, filled / 2):
        return Detected(
            "dropped", f"near-unique text: {different:,} different values in {filled:,} cells"
        )
    return Detected("category" if different == 1 else kind)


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


def spelled_kind(values: Array, counts: NDArray[np.int64]) -> Kind:
    """The type of a text column, from its distinct values and how often each occurs."""
    filled = ~_among(values, PLACEHOLDERS)
    values, counts = values.filter(filled), counts[filled]
    if not len(values):
        return "category"
    if len(values) <= _TRIAL_VALUES and is_boolean(words := values.to_pylist()):
        both = len({TRUTH.get(category_key(word)) for word in words}) > 1
        return "boolean" if both else "category"
    if _mostly(values, counts, lambda text: read_numerals(text).numeric):
        return "number"
    return "date" if _mostly(values, counts, _are_dates) else "category"


def _are_dates(values: Array) -> Mask:
    if iso_stamps(values) is not None:
        return np.ones(len(values), dtype=np.bool_)
    return np.asarray(~np.isnan(read_dates(values)[:, :2]).all(axis=1))


def _mostly(values: Array, counts: NDArray[np.int64], test: Callable[[Array], Mask]) -> bool:
    """Whether the cells that fail `test` are few enough to be strays."""
    if len(values) > 10 * _TRIAL_VALUES:  # spares a parse of every name or address
        trial = values.take(np.linspace(0, len(values) - 1, _TRIAL_VALUES).astype(np.int64))
        if test(trial).mean() < 0.25:
            return False
    passed = test(values)
    good, strays = int(counts[passed].sum()), int(counts[~passed].sum())
    if not strays:
        return True
    if passed.sum() <= _FEW_VALUES and good > 2 * passed.sum():
        # A short scale with a level such as "3+" or "10A" is a set of categories.
        if arrays.matches(values.filter(~passed), ".*[0-9].*").any():
            return False
    elif passed.sum() > _FEW_VALUES and (~passed).sum() <= _FEW_WORDS and good >= strays:
        return True  # a measurement, and a few ways to say that there is none
    return strays <= max(1, _STRAY_SHARE * (good + strays)) and good >= 3 * strays
