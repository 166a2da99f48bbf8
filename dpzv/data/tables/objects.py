"""Columns of Python objects, as a spreadsheet or a DataFrame of mixed types holds them."""

import datetime
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import pyarrow as pa

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.grid import Source
from dpzv.data.tables.ids import float_id
from dpzv.data.tables.words import number_text


def object_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating):
        return number_text(float(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)


def object_column(values: Sequence[object]) -> Array:
    """Numbers if all values are numbers, and else text."""
    kinds = set(map(type, values)) - {type(None)}
    if float in kinds and kinds <= {int, float}:
        return pa.array(np.array(values, dtype=np.float64), from_pandas=True)
    return arrays.tidy(pa.array([_unambiguous_text(value) for value in values], pa.string()))


def _unambiguous_text(value: object) -> str:
    text = object_text(value)
    # As text, 1.234 could be taken for a thousand. 1.2340 cannot.
    return text + "0" if isinstance(value, float) and text[-4:-3] == "." else text


def object_ids(
    source: Source, values: Sequence[object], lines: Sequence[int], exact_integers: bool
) -> Array:
    """IDs as text. A spreadsheet holds every number as a float, so its integers are not exact."""
    texts = []
    for value, line in zip(values, lines, strict=True):
        whole = isinstance(value, Integral) and not isinstance(value, bool)
        if isinstance(value, np.floating):
            texts.append(float_id(source, float(value), line, np.finfo(value.dtype).nmant + 1))
        elif isinstance(value, float) or (whole and not exact_integers):
            texts.append(float_id(source, float(str(value)), line))
        else:
            texts.append(object_text(value))
    return arrays.tidy(pa.array(texts, pa.string()))
