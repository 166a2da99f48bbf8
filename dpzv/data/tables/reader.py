"""The one entry point: any supported source, checked and made a `Table`."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpzv.data.limits import MAX_CELL_CHARS
from dpzv.data.tables import arrays
from dpzv.data.tables.delimited import read_delimited
from dpzv.data.tables.frames import read_frame
from dpzv.data.tables.grid import Dialect, Grid, Source, is_id
from dpzv.data.tables.header import has_numbers
from dpzv.data.tables.ids import joined_ids
from dpzv.data.tables.table import Table, suggestion
from dpzv.data.tables.words import count_of, name_key
from dpzv.data.tables.workbook import read_workbook
from dpzv.text import quote

if TYPE_CHECKING:
    import pandas

_DETECT_ALL = Dialect()
_UNNAMED = re.compile(r"|Unnamed: [0-9.]+|__index_level_[0-9]+__")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an xls workbook, or one with a password",
    b"%PDF-": "a PDF",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"BZh91AY": "compressed with bzip2",
    b"ARROW1": "a Feather file",
    b"SQLite format": "a database",
}


def read_table(
    party: str,
    source: "Path | pandas.DataFrame",
    id_column: str | Sequence[str] | None,
    dialect: Dialect = _DETECT_ALL,
    *,
    keys: Mapping[str, str] | None = None,
) -> Table:
    """Read CSV or TSV (gzipped too), Parquet, xlsx or a DataFrame. Content decides, not suffix.

    `id_column` may be several columns. With none, the rows get the IDs "1", "2", ...
    For `keys`, see `Source`.
    """
    is_path = isinstance(source, str | os.PathLike)
    origin = Source(party, str(source) if is_path else None, keys=keys)
    if dialect.header is not None and not any(name.strip() for name in dialect.header):
        raise origin.error("`header` is empty. List the column names, or leave it out.")
    ids = [id_column] if isinstance(id_column, str) else list(id_column or ())
    try:
        if is_path:
            return _table(origin, _read_file(origin, Path(source), ids, dialect), ids, dialect)
        import pandas

        if not isinstance(source, pandas.DataFrame):
            raise origin.error(f"got {type(source).__name__}. Pass a path or a pandas DataFrame.")
        return _table(origin, read_frame(origin, source, ids), ids, dialect)
    except MemoryError:
        pass  # leaving the handler frees what was read
    raise origin.error(
        "the table does not fit in this process's memory limit. "
        "Remove rows or columns, or allow more memory."
    )


def read_records(source: Source, frame: "pandas.DataFrame", lines: Sequence[int]) -> Table:
    """The table of records that the caller has parsed from these `lines` of `source`."""
    grid = read_frame(source, frame, ())
    source.unit, grid.lines = "line", np.array(lines, np.int64)
    return _table(source, grid, (), _DETECT_ALL)


def _read_file(source: Source, path: Path, ids: Sequence[str], dialect: Dialect) -> Grid:
    try:
        if not path.is_file():
            problem = "this is a folder or a pipe" if path.exists() else "there is no such file"
            raise source.error(f"{problem}. Give the path of the party's table.")
        with path.open("rb") as file:
            magic = file.read(16)
        if magic.startswith(b"PAR1") and not magic[4:5].decode("latin-1").isprintable():
            from dpzv.data.tables.parquet import read_parquet  # its libraries take memory

            return read_parquet(source, path, ids)
        if magic.startswith(b"PK\x03\x04"):
            return read_workbook(source, path, ids, dialect)
        for mark, what in _OTHER_FORMATS.items():
            if magic.startswith(mark):
                raise source.error(f"this is {what}. Save the table as CSV, Parquet or plain xlsx.")
        return read_delimited(source, path, ids, dialect)
    except OSError as error:
        raise source.error(
            f"the file cannot be read ({error.strerror or error}). Check its path and permissions."
        ) from error


def _table(source: Source, grid: Grid, ids: Sequence[str], dialect: Dialect) -> Table:
    _require_rows(source, grid)
    _check_cell_sizes(source, grid)
    _drop_unnamed_columns(source, grid, ids)
    _check_names(source, grid)
    positions = [_id_position(source, grid, name) for name in ids]
    _drop_blank_rows(grid)
    _require_rows(source, grid)
    _drop_repeated_headers(source, grid)
    _drop_totals(source, grid, positions)
    _require_rows(source, grid)
    if not ids:
        return _numbered(source, grid, dialect)
    names = [grid.names[position] for position in positions]
    texts = [arrays.join(grid.columns[position]) for position in positions]
    grid.keep_columns([at for at in range(len(grid.names)) if at not in positions])
    return Table(source, grid, dialect, names, joined_ids(source, names, texts, grid.lines))


def _numbered(source: Source, grid: Grid, dialect: Dialect) -> Table:
    if grid.header_line and dialect.header is None and has_numbers(grid.names):
        source.notify(
            "this row has numbers, and is read as the column names. If it is data, "
            + (source.advice("header", "set {}.") or "add a header row."),
            grid.header_line,
        )
    name = "id"
    while is_id(name, grid.names):
        name = f"row_{name}"
    return Table(source, grid, dialect, [name], [str(row + 1) for row in range(len(grid.lines))])


def _require_rows(source: Source, grid: Grid) -> None:
    if not len(grid.lines):
        raise source.error("the table is empty: it has no data rows. Export it again.")


def _check_cell_sizes(source: Source, grid: Grid) -> None:
    for name, chunks in zip(grid.names, grid.columns, strict=True):
        start = 0
        for chunk in chunks:
            if arrays.is_text(chunk) and _longest(chunk) > MAX_CELL_CHARS:
                long = arrays.mask(pc.greater(pc.utf8_length(chunk), MAX_CELL_CHARS))
                if long.any():
                    raise source.error(
                        f"a cell in column {quote(name)} is longer than the limit of "
                        f"{MAX_CELL_CHARS:,} characters. Shorten it, or remove the column.",
                        int(grid.lines[start + arrays.first(long)]),
                    )
            start += len(chunk)


def _longest(text: arrays.Array) -> int:
    return int(pc.max(pc.binary_length(text)).as_py() or 0)


def _drop_unnamed_columns(source: Source, grid: Grid, ids: Sequence[str]) -> None:
    kept = []
    for position, (name, chunks) in enumerate(zip(grid.names, grid.columns, strict=True)):
        if is_id(name, ids):
            kept.append(position)
        elif name in ("index", "level_0") and _counts_rows(chunks):
            source.notify(f"left out column {quote(name)}, a pandas index.")
        elif not _UNNAMED.fullmatch(name):
            kept.append(position)
        elif any(chunk.null_count < len(chunk) for chunk in chunks):
            what = "has no name" if position else "has no name, like a pandas index"
            source.notify(f"left out column {position + 1}, which {what}. Name it to use it.")
    grid.keep_columns(kept)


def _counts_rows(chunks: list[arrays.Array]) -> bool:
    values = arrays.try_cast(arrays.join(chunks).cast(pa.string()), pa.float64())
    return values is not None and np.array_equal(arrays.floats(values), np.arange(len(values)))


def _check_names(source: Source, grid: Grid) -> None:
    if not grid.names:
        raise source.error(
            f"no column has a name. Add a header row{source.advice('header', ', or set {}')}."
        )
    seen: dict[str, str] = {}
    for name in grid.names:
        key = name_key(name)
        if key in seen:
            or_header = source.advice("header", ", or set {} if this row is data")
            raise source.error(
                f"duplicate column name: {quote(seen[key])} and {quote(name)}. Rename one (case "
                f"and spaces do not count){or_header}.",
                grid.header_line,
            )
        seen[key] = name


def _id_position(source: Source, grid: Grid, id_column: str) -> int:
    keys = [name_key(name) for name in grid.names]
    if name_key(id_column) not in keys:
        raise source.error(
            f"there is no ID column {quote(id_column)}. {suggestion(id_column, grid.names)} "
            "Set `id` for this party to one of them."
        )
    return keys.index(name_key(id_column))


def _drop_blank_rows(grid: Grid) -> None:
    blank = np.ones(len(grid.lines), dtype=np.bool_)
    for chunks in grid.columns:
        blank &= np.concatenate([arrays.mask(each.is_null(nan_is_null=True)) for each in chunks])
        if not blank.any():
            return
    grid.keep(~blank)


def _drop_repeated_headers(source: Source, grid: Grid) -> None:
    """Files that were joined end to end have a header for each part."""
    if len(grid.names) < 2:
        return
    repeats = np.ones(len(grid.lines), dtype=np.bool_)
    for name, chunks in zip(grid.names, grid.columns, strict=True):
        if not any(map(arrays.is_text, chunks)):
            return
        repeats &= arrays.mask(pc.equal(pc.utf8_ltrim(arrays.join(chunks), "\ufeff"), name))
        if not repeats.any():
            return
    source.notify(
        f"skipped {count_of(int(repeats.sum()), 'repeat')} of the header.",
        int(grid.lines[arrays.first(repeats)]),
    )
    grid.keep(~repeats)


def _drop_totals(source: Source, grid: Grid, id_positions: Sequence[int]) -> None:
    """Leave out a last row that says "Total" in place of an ID, or in its first filled cell."""
    if len(grid.lines) < 2:
        return

    def last(chunks: list[arrays.Array]) -> object:
        return next(chunk for chunk in reversed(chunks) if len(chunk))[-1].as_py()

    ordered = [grid.columns[position] for position in id_positions] + grid.columns
    chunks = next((each for each in ordered if last(each) is not None), None)
    word = None if chunks is None else last(chunks)
    if chunks is None or not isinstance(word, str) or not _TOTAL.fullmatch(word):
        return
    if pc.sum(pc.equal(arrays.join(chunks), word)).as_py() == 1:  # else it is a category
        source.notify(f"skipped the last row, a total ({quote(word)}).", int(grid.lines[-1]))
        grid.keep(np.arange(len(grid.lines)) < len(grid.lines) - 1)
