"""Columns that have types already: a DataFrame's, Arrow's, or a spreadsheet's Python objects."""

import datetime
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.grid import Grid, Source, is_id
from dpzv.data.tables.ids import float_id
from dpzv.data.tables.words import number_text
from dpzv.text import cause, quote

if TYPE_CHECKING:
    import pandas

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def read_frame(source: Source, frame: "pandas.DataFrame", ids: Sequence[str]) -> Grid:
    source.unit = "row"
    source.check_width(frame.shape[1])
    series = [(_label(label), column) for label, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if is_id(name, ids) and not any(is_id(other, [str(name)]) for other, _ in series):
            series.insert(0, (str(name), frame.index.get_level_values(level).to_series()))
    named = [(name, _from_series(source, name, each, is_id(name, ids))) for name, each in series]
    grid = typed_grid(source, named, len(frame), ids)
    grid.categorical |= {name.strip() for name, each in series if each.dtype.name == "category"}
    return grid


def _label(label: object) -> str:
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _from_series(source: Source, name: str, series: Any, holds_ids: bool) -> Array:
    try:
        name.encode()
        if (array := _as_arrow(series)) is not None:
            return array
        if series.dtype.kind == "c":
            source.notify(
                f"column {quote(name)} holds complex numbers, which are read as text. "
                "Put their real and imaginary parts in two columns."
            )
        values = [None if gap else value for value, gap in zip(series, series.isna(), strict=True)]
        if holds_ids:
            return object_ids(source, values, range(1, len(values) + 1), exact_integers=True)
        if all(isinstance(each, datetime.timedelta | None) for each in values) and any(values):
            return pa.array(values, pa.duration("us"))
        return object_column(values)
    except UnicodeError as error:
        raise source.error(
            f"column {quote(name)} holds text that is not valid Unicode. "
            "Load it again with the right encoding."
        ) from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise _conversion_error(source, name, error) from error


def _as_arrow(series: Any) -> Array | None:
    """None where only the values' own text is faithful, as for periods and intervals."""
    # Arrow would convert mixed objects to the type of the first, such as times to dates.
    if series.dtype != object or len(set(map(type, series.dropna()))) <= 1:
        with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
            array = pa.array(series, from_pandas=True)
            if not pa.types.is_dictionary(array.type):
                return None if isinstance(array.type, pa.BaseExtensionType) else array
            return array if _is_plain(array.type.value_type) else None
    return None


def _conversion_error(source: Source, name: str, error: Exception) -> Exception:
    return source.error(
        f"column {quote(name)} has a value that cannot be read ({cause(error)}). "
        "Correct it, or remove the column."
    )


def typed_grid(
    source: Source, named: Sequence[tuple[str, Array]], rows: int, ids: Sequence[str]
) -> Grid:
    """A grid of these Arrow columns, without those whose type has no stored form."""
    grid = Grid([], [], np.arange(1, rows + 1), point_is_usual=True)
    for name, array in named:
        try:
            if pa.types.is_dictionary(array.type):
                array = array.cast(array.type.value_type)
            column = _ids(source, array) if is_id(name, ids) else _stored(array)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OverflowError) as error:
            raise _conversion_error(source, name, error) from error
        if column is None:
            source.notify(f"left out column {quote(name)}, whose type is {quote(str(array.type))}.")
            continue
        grid.names.append(name.strip())
        grid.columns.append(column.chunks if isinstance(column, pa.ChunkedArray) else [column])
    return grid


def _ids(source: Source, array: Array) -> Array:
    if pa.types.is_floating(array.type):
        values = list(array.to_numpy(zero_copy_only=False))
    elif (text := _text(array)) is None:  # UUIDs and raw bytes
        values = [each.hex() if isinstance(each, bytes) else each for each in array.to_pylist()]
    elif pa.types.is_decimal(array.type):
        return pc.replace_substring_regex(text, r"\.0+$", "")
    else:
        return text
    return object_ids(source, values, range(1, len(array) + 1), exact_integers=True)


def _stored(array: Array) -> Array | None:
    """The column in one of the stored types, or None if it has no such form."""
    kind = array.type
    if pa.types.is_float16(kind):
        return array.cast(pa.float32())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array
    if pa.types.is_date32(kind):  # Arrow checks only some of its casts for overflow
        array = array.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return array.cast(options=pc.CastOptions(pa.timestamp("us"), allow_time_truncate=True))
    if pa.types.is_duration(kind):
        return pa.array(arrays.floats(array.cast(pa.int64())) * _SECONDS[kind.unit])
    if pa.types.is_decimal(kind):  # through text, which rounds as a CSV file would
        return array.cast(pa.string()).cast(pa.float64())
    return _text(array)


def _is_plain(kind: Any) -> bool:
    return not pa.types.is_nested(kind) and not isinstance(kind, pa.BaseExtensionType)


def _text(array: Array) -> Array | None:
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError):
        if _is_plain(array.type):
            return arrays.tidy(array.cast(pa.string()))
    return None


def object_text(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, float | np.floating | Fraction):
        return number_text(float(value))
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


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
