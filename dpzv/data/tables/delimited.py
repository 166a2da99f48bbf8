"""CSV and TSV.

Arrow parses each block in which every line is one well-formed row. Any other block goes through
the csv module, which can say on which line something is wrong.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.decoding import open_text
from dpzv.data.tables.dialect import Dialect
from dpzv.data.tables.grid import Grid, Source
from dpzv.data.tables.header import (
    notify_titles,
    width,
)
from dpzv.data.tables.layout import Layout, find_layout, try_layout
from dpzv.data.tables.records import Lines, QuoteError, records
from dpzv.data.tables.words import count_of, name_key
from dpzv.data.tables.writer import unguard_all
from dpzv.text import quote

_BLOCK_CHARS = 1 << 22
_BLOCK_CHARS_PER_COLUMN = 1 << 12  # wide tables need long blocks, or per-chunk costs dominate


def read_delimited(source: Source, path: Path, id_column: str | None, dialect: Dialect) -> Grid:
    with open_text(source, path, dialect.encoding) as file:
        layout = find_layout(source, file, id_column, dialect)
        notify_titles(source, layout.header, [row for _, row in layout.head])
        try:
            return _read(source, file, layout, id_column)
        except QuoteError as error:
            problem = error
        # Many programs write TSV with no quoting, so a quote is then part of the text.
        if layout.delimiter == "\t" and (bare := try_layout(file, "\t", False, id_column, dialect)):
            with suppress(QuoteError):
                grid = _read(source, file, bare, id_column)
                source.notify("quotes do not pair up, and are read as plain text.", problem.line)
                return grid
        raise source.error(str(problem), problem.line)


def _read(source: Source, file: IO[str], layout: Layout, id_column: str | None) -> Grid:
    header = layout.header
    names = list(header.names)
    id_key = None if id_column is None else name_key(id_column)
    packable = [name_key(name) != id_key for name in names]
    columns: list[list[Array]] = [[] for _ in names]
    starts = [np.empty(0, np.int64)]
    for lines, block in _blocks(source, file, layout):
        starts.append(lines)
        for chunks, text, pack in zip(columns, block, packable, strict=True):
            packed = _packed(text) if pack else None
            chunks.append(unguard_all(text) if packed is None else packed)
    header_line = layout.head[header.titles][0] if header.start > header.titles else None
    return Grid(names, columns, np.concatenate(starts), header_line, layout.delimiter == ",")


def _blocks(
    source: Source, file: IO[str], layout: Layout
) -> Iterator[tuple[NDArray[np.int64], list[Array]]]:
    """The data rows' lines and their columns of text, a block at a time."""
    file.seek(0)
    lines = Lines(file)
    found = records(lines, layout.delimiter, layout.quoted)
    if layout.header.start:
        last_above = layout.head[layout.header.start - 1][0]
        while next(found)[0] < last_above:
            pass
    size = max(_BLOCK_CHARS, _BLOCK_CHARS_PER_COLUMN * layout.cells)
    while block := lines.block(size):
        columns = _parse_regular(block, layout)
        if columns is not None:
            start = lines.count + 1
            lines.count += len(columns[0])
            yield np.arange(start, lines.count + 1), columns
            continue
        lines.put_back(block)
        kept = []
        while lines.waiting:
            line, row = next(found)
            if width(row):
                _check_row(source, layout, line, row)
                kept.append((line, row))
        if kept:
            cells = islice(zip(*(row for _, row in kept), strict=False), len(layout.header.names))
            yield (
                np.array([line for line, _ in kept], dtype=np.int64),
                [arrays.tidy(pa.array(column, pa.string())) for column in cells],
            )


def _parse_regular(block: str, layout: Layout) -> list[Array] | None:
    """The block's columns, if each of its lines is exactly one row."""
    if layout.quoted and '"' in block:
        delimiter = f"\\x{ord(layout.delimiter):02x}"
        cell = f'(?:"(?:[^"\\n]|"")*"|[^"\\n{delimiter}]*)'
        if not arrays.matches(pa.array([block]), f"(?:{cell}[{delimiter}\\n])*")[0]:
            return None
    data = block.encode()
    names = [str(index) for index in range(layout.cells)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data)),
            pyarrow.csv.ParseOptions(
                delimiter=layout.delimiter, quote_char='"' if layout.quoted else False
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.num_rows != np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")):
        return None
    columns = [arrays.tidy(column.combine_chunks()) for column in table.columns]
    named = len(layout.header.names)
    if any(column.null_count < len(column) for column in columns[named:]):
        return None
    return columns[:named]


def _check_row(source: Source, layout: Layout, line: int, row: Sequence[str]) -> None:
    named = len(layout.header.names)
    # An extra empty cell passes only as the file's habit: alone, it may be a shifted row.
    habits = (named, layout.cells, len(layout.head[layout.header.titles][1]))
    if width(row) <= named <= len(row) and len(row) in habits:
        return
    remedy = (
        f"Put quotes around cells that hold {quote(layout.delimiter)}"
        if len(row) > named
        else "Complete the row or remove it"
    )
    remedy += source.advice("delimiter", f", or set {{}} if it is not {quote(layout.delimiter)}")
    raise source.error(
        f"the row {quote(layout.delimiter.join(row))} has {count_of(len(row), 'cell')}, but the "
        f"header names {count_of(named, 'column')}. {remedy}.",
        line,
    )


def _packed(text: Array) -> Array | None:
    """Long decimals as floats, which take a third of the memory. Their spelling tells nothing."""
    filled = len(text) - text.null_count
    if not filled or pc.sum(pc.binary_length(text)).as_py() <= 8 * filled:
        return None
    points = np.count_nonzero(np.frombuffer(text.buffers()[2], np.uint8) == ord("."))
    values = arrays.try_cast(text, pa.float64()) if 2 * points > filled else None
    if values is None or not pc.all(pc.less(pc.abs(values), 2.0**53)).as_py():
        return None
    return values
