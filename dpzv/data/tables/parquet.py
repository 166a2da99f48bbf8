"""Parquet files, whose size is measured before their values are expanded."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from dpzv.data import limits
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.frames import typed_grid
from dpzv.data.tables.grid import Grid, Source, is_id
from dpzv.text import printable, quote

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # in memory; else 8 or stated
_PREFIXED_ROWS = 64


def read_parquet(source: Source, path: Path, ids: Sequence[str]) -> Grid:
    source.unit = "row"
    try:
        with path.open("rb") as raw:
            file = _open(raw)
            schema, rows = file.schema_arrow, file.metadata.num_rows
            source.check_width(len(schema))
            wanted = {each.name for each in schema if is_id(each.name, ids) or _is_flat(each.type)}
            _check_expansion(source, raw, file, wanted, path.stat().st_size)
            batches = list(file.iter_batches(columns=sorted(wanted), use_threads=False))
        for batch in batches:
            batch.validate(full=True)
        # Of two columns with one name, which is an error later, one stands for both.
        places = {name: at for b in batches[:1] for at, name in enumerate(b.schema.names)}
        columns = [
            pa.chunked_array([b[places[each.name]] for b in batches])
            if each.name in places
            else pa.chunked_array([], each.type)
            for each in schema
        ]
        rows = sum(map(len, batches)) if wanted else rows
        return _pandas_grid(source, schema, columns, rows, ids)
    except pa.ArrowMemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise source.error(
            f"the Parquet file is damaged or cut short ({printable(str(error))[:200]}). "
            "Write it again."
        ) from error


def _open(raw: IO[bytes], **options: Any) -> Any:
    # Small buffers keep the peak near the size of the values themselves.
    return pyarrow.parquet.ParquetFile(raw, pre_buffer=False, buffer_size=1 << 16, **options)


def _is_flat(kind: Any) -> bool:
    return not pa.types.is_nested(getattr(kind, "storage_type", kind))


def _check_expansion(
    source: Source, raw: IO[bytes], file: Any, names: set[str], file_bytes: int
) -> None:
    about = file_bytes, source.place(), "If it is a real table, save it as CSV."
    groups = [file.metadata.row_group(at) for at in range(file.num_row_groups)]
    limits.ROWS.check(sum(group.num_rows for group in groups), *about)
    total = 0
    for at, leaf in enumerate(file.schema):
        if leaf.path not in names and leaf.path.partition(".")[0] not in names:
            continue
        chunks = [group.column(at) for group in groups]
        width = leaf.length or _WIDTHS.get(leaf.physical_type, 8)
        stated = sum(max(each.num_values * width, each.total_uncompressed_size) for each in chunks)
        limits.VALUE_BYTES.check(total + stated, *about)
        total += width * sum(chunk.num_values for chunk in chunks)
        if leaf.physical_type == "BYTE_ARRAY" and leaf.path in names:
            encodings = {encoding for chunk in chunks for encoding in chunk.encodings}
            for size in _text_sizes(raw, file.metadata, leaf.path, encodings):
                limits.VALUE_BYTES.check(total := total + size, *about)


def _text_sizes(raw: IO[bytes], metadata: Any, name: str, encodings: set[str]) -> Iterator[int]:
    """The bytes of a column's text, in parts. Parquet stores a repeated value or prefix once."""
    if any(encoding.startswith("DELTA") for encoding in encodings):  # has no dictionary form
        file = _open(raw, metadata=metadata)
        batches = file.iter_batches(_PREFIXED_ROWS, columns=[name], use_threads=False)
        yield from (batch.nbytes for batch in batches)
        return
    file = _open(raw, metadata=metadata, read_dictionary=[name])
    for group in range(file.num_row_groups):
        for text in file.read_row_group(group, [name], use_threads=False).column(0).chunks:
            if pa.types.is_dictionary(text.type):
                yield pc.sum(pc.binary_length(text.dictionary).take(text.indices)).as_py() or 0
            else:
                yield text.nbytes


def _pandas_grid(
    source: Source, schema: Any, columns: list[Array], rows: int, ids: Sequence[str]
) -> Grid:
    """The grid, with what pandas noted in the file about its index and its types."""
    described = schema.pandas_metadata or {}
    indexes = described.get("index_columns", [])
    named = []
    for name, column in zip(schema.names, columns, strict=True):
        if name in indexes and not is_id(name, ids):
            source.notify(f"left out the pandas index {quote(name)}.")
        elif getattr(column.type, "extension_name", None) == "pandas.period":
            # Arrow knows this type only once pandas has used it, and else gives these numbers.
            named.append((name, pa.chunked_array([c.storage for c in column.chunks], pa.int64())))
        else:
            named.append((name, column))
    for index in indexes:
        # pandas stores evenly spaced IDs as a range in the metadata, with no column.
        if isinstance(index, dict) and is_id(name := index.get("name"), ids):
            span = range(index["start"], index["stop"], index["step"])
            if len(span) == rows and not any(is_id(other, [str(name)]) for other, _ in named):
                named.insert(0, (str(name), pa.array(span, pa.int64())))
    grid = typed_grid(source, named, rows, ids)
    for column in described.get("columns", []):
        name = str(column.get("field_name")).strip()
        if column.get("pandas_type") == "categorical":  # those of numbers come back as numbers
            grid.categorical.add(name)
        elif name in grid.names and str(column.get("numpy_type")).startswith("period["):
            source.notify(f"column {quote(name)} is read as a count of periods since 1970.")
    return grid
