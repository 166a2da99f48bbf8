"""A column as categories or as booleans."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Floats
from dpzv.data.tables.columns import Columns
from dpzv.data.tables.limits import MAX_CATEGORIES
from dpzv.data.tables.words import BOOLEAN_PAIRS, MISSING, PLACEHOLDERS, TRUTH, category_key
from dpzv.text import quote


def categories(table: Columns, name: str) -> tuple[NDArray[np.int32], list[str]]:
    """Each row's code, shape (rows,) with -1 for missing, and the sorted keys that codes index."""
    codes, values = arrays.distinct(table.array(name))
    if len(values) > MAX_CATEGORIES:
        raise table.source.error(
            f"column {quote(name)} has {len(values):,} categories, and the limit is "
            f"{MAX_CATEGORIES:,}. Group them, or remove the column."
        )
    keys = [category_key(value) for value in values.to_pylist()]
    kept = sorted(set(keys) - MISSING)
    index = {key: code for code, key in enumerate(kept)}
    return arrays.spread([index.get(key, -1) for key in keys], codes, np.int32(-1)), kept


def booleans(table: Columns, name: str) -> Floats:
    """The whole column as 0, 1 or NaN, shape (rows,)."""
    codes, values = arrays.distinct(table.array(name))
    truths = [TRUTH.get(category_key(value), np.nan) for value in values.to_pylist()]
    result: Floats = arrays.spread(truths, codes, np.nan)
    table.notify_strays(name, (codes >= 0) & np.isnan(result), "a yes or a no")
    return result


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
