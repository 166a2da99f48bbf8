"""Parquet files and pandas DataFrames, whose columns have types already."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.grid import Grid, Source
from dpzv.data.tables.objects import object_column, object_ids
from dpzv.data.tables.words import name_key
from dpzv.text import printable, quote

if TYPE_CHECKING:
    import pandas

_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}


def read_parquet(source: Source, path: Path, id_column: str | None) -> Grid:
    import pyarrow.parquet

    source.unit = "row"
    try:
        # Small buffers and batches keep the peak near the size of the values themselves.
        with (
            path.open("rb") as raw,
            pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 16) as file,
        ):
            source.check_width(len(file.schema_arrow))
            table = pa.Table.from_batches(file.iter_batches(use_threads=False), file.schema_arrow)
        table.validate(full=True)
        described = table.schema.pandas_metadata or {}
        indexes = described.get("index_columns", [])
    except (pa.ArrowException, OSError, ValueError) as error:
        raise source.error(
            f"the Parquet file is damaged or cut short ({printable(str(error))[:200]}). "
            "Write it again."
        ) from error
    named = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name in indexes and not _is_id(name, id_column):
            source.notify(f"left out the pandas index {quote(name)}.")
        else:
            named.append((name, column))
    for index in indexes:
        # pandas stores evenly spaced IDs as a range in the metadata, with no column.
        if isinstance(index, dict) and _is_id(index.get("name"), id_column):
            span = range(index["start"], index["stop"], index["step"])
            if len(span) == table.num_rows and not any(_is_id(n, id_column) for n, _ in named):
                named.insert(0, (str(index["name"]), pa.array(span, pa.int64())))
    grid = _grid(source, named, table.num_rows, id_column)
    # Parquet gives categories of numbers back as plain numbers.
    grid.categorical |= {
        str(column.get("field_name")).strip()
        for column in described.get("columns", [])
        if column.get("pandas_type") == "categorical"
    }
    return grid


def read_frame(source: Source, frame: "pandas.DataFrame", id_column: str | None) -> Grid:
    source.unit = "row"
    source.check_width(frame.shape[1])
    series = [(_label(label), column) for label, column in frame.items()]
    if not any(_is_id(name, id_column) for name, _ in series):
        for level, name in enumerate(frame.index.names):
            if _is_id(name, id_column):
                series.insert(0, (str(name), frame.index.get_level_values(level).to_series()))
    named = [(name, _from_series(source, each, _is_id(name, id_column))) for name, each in series]
    return _grid(source, named, len(frame), id_column)


def _label(label: object) -> str:
    return " ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _is_id(name: object, id_column: str | None) -> bool:
    return name is not None and id_column is not None and name_key(str(name)) == name_key(id_column)


def _from_series(source: Source, series: Any, is_id: bool) -> Array:
    # Arrow would convert mixed objects to the type of the first, such as times to dates.
    if series.dtype != object or len(set(map(type, series.dropna()))) <= 1:
        try:
            array = pa.array(series, from_pandas=True)
            if not isinstance(array.type, pa.BaseExtensionType):
                return array
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass
    values = [None if gap else value for value, gap in zip(series, series.isna(), strict=True)]
    try:
        if is_id:
            return object_ids(source, values, range(1, len(values) + 1), exact_integers=True)
        return object_column(values)
    except UnicodeError as error:
        raise source.error(
            f"column {quote(str(series.name))} holds text that is not valid Unicode. "
            "Load it again with the right encoding."
        ) from error


def _grid(source: Source, named: list[tuple[str, Array]], rows: int, id_column: str | None) -> Grid:
    grid = Grid([], [], np.arange(1, rows + 1), point_is_usual=True)
    for name, array in named:
        if pa.types.is_dictionary(array.type):
            grid.categorical.add(name.strip())
            array = array.cast(array.type.value_type)
        column = _ids(source, array) if _is_id(name, id_column) else _stored(array)
        if column is None:
            source.notify(f"left out column {quote(name)}, whose type is {quote(str(array.type))}.")
            continue
        grid.names.append(name.strip())
        grid.columns.append(column.chunks if isinstance(column, pa.ChunkedArray) else [column])
    return grid


def _ids(source: Source, array: Array) -> Array:
    if pa.types.is_floating(array.type):
        values = list(array.to_numpy(zero_copy_only=False))
        return object_ids(source, values, range(1, len(array) + 1), exact_integers=True)
    text = _text(array)
    if text is None:  # UUIDs and raw bytes
        values = [each.hex() if isinstance(each, bytes) else each for each in array.to_pylist()]
        return object_ids(source, values, range(1, len(array) + 1), exact_integers=True)
    if pa.types.is_decimal(array.type):
        return pc.replace_substring_regex(text, r"\.0+$", "")
    return text


def _stored(array: Array) -> Array | None:
    """The column in one of the stored types, or None if it has no such form."""
    kind = array.type
    if pa.types.is_float16(kind):
        return array.cast(pa.float32())
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return array
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return array.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_duration(kind):
        return pa.array(arrays.floats(array.cast(pa.int64())) * _SECONDS[kind.unit])
    if pa.types.is_decimal(kind):  # through text, which rounds as a CSV file would
        return array.cast(pa.string()).cast(pa.float64())
    return _text(array)


def _text(array: Array) -> Array | None:
    if pa.types.is_nested(array.type) or isinstance(array.type, pa.BaseExtensionType):
        return None
    try:
        return arrays.tidy(array.cast(pa.string()))
    except pa.ArrowException:
        return None
