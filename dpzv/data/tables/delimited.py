"""CSV and TSV.

Arrow parses each block in which every line is one well-formed row. Any other block goes through
the csv module, which can say on which line something is wrong.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
    Header,
    find_header,
    no_header_error,
    notify_titles,
    usual,
    width,
)
from dpzv.data.tables.limits import HEAD_ROWS
from dpzv.data.tables.records import Lines, QuoteError, Record, records
from dpzv.data.tables.words import count_of, name_key
from dpzv.data.tables.writer import unguard, unguard_all
from dpzv.text import quote

_DELIMITERS = ("\t", ";", "|", ",")  # on a tie, the one less likely to stand inside a cell
_HEAD_CHARS = 1 << 18
_BLOCK_CHARS = 1 << 22
_BLOCK_CHARS_PER_COLUMN = 1 << 12  # wide tables need long blocks, or per-chunk costs dominate


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    quoted: bool
    header: Header
    head: list[Record]  # the first non-blank records
    cells: int  # in a usual data row: more than the names if rows end with a separator


def read_delimited(source: Source, path: Path, id_column: str | None, dialect: Dialect) -> Grid:
    with open_text(source, path, dialect.encoding) as file:
        layout = _layout(source, file, id_column, dialect)
        notify_titles(source, layout.header, [row for _, row in layout.head])
        try:
            try:
                return _read(source, file, layout, id_column)
            except QuoteError:
                if layout.delimiter != "\t" or not layout.quoted:
                    raise
            # Many programs write TSV with no quoting, so a quote is then part of the text.
            unquoted = _try_layout(file, "\t", False, id_column, dialect)
            return _read(source, file, unquoted or layout, id_column)
        except QuoteError as error:
            raise source.error(str(error), error.line) from None


def _head(file: IO[str], delimiter: str, quoted: bool) -> list[Record]:
    file.seek(0)
    text = file.read(_HEAD_CHARS) + file.readline() + file.readline()
    found = records(Lines(io.StringIO(text)), delimiter, quoted)
    head: list[Record] = []
    with suppress(QuoteError):  # a wrong delimiter, or an error that the full pass will report
        head.extend(islice((record for record in found if width(record[1])), HEAD_ROWS))
    return head


def _try_layout(
    file: IO[str], delimiter: str, quoted: bool, id_column: str | None, dialect: Dialect
) -> _Layout | None:
    head = _head(file, delimiter, quoted)
    rows = [row for _, row in head]
    header = find_header(rows, id_column, dialect.header)
    if header is None:
        return None
    named = len(header.names)
    cells = usual([len(row) for row in rows[header.start :] if width(row) <= named <= len(row)])
    return _Layout(delimiter, quoted, header, head, cells or named)


def _layout(source: Source, file: IO[str], id_column: str | None, dialect: Dialect) -> _Layout:
    stated = "\t" if dialect.delimiter in ("tab", "\\t") else dialect.delimiter
    if stated is not None and (len(stated) != 1 or not stated.isascii() or stated in '"\r\n\0'):
        raise source.error(
            f'`delimiter` is {quote(stated)}. Set it to one ASCII character, such as ";".'
        )
    delimiters = _DELIMITERS if stated is None else (stated,)
    tried = (_try_layout(file, each, True, id_column, dialect) for each in delimiters)
    layouts = [layout for layout in tried if layout]
    if not layouts:
        heads = [[row for _, row in _head(file, each, False)] for each in delimiters]
        widest = max(heads, key=lambda rows: usual([len(row) for row in rows]))
        if find_header(widest, id_column, dialect.header):
            file.seek(0)
            try:
                for _ in islice(records(Lines(file), delimiters[-1], True), HEAD_ROWS):
                    pass
            except QuoteError as error:
                raise source.error(str(error), error.line) from None
        raise no_header_error(source, widest, id_column)
    best = max(layouts, key=_fit)
    source.check_width(len(best.header.names))
    return best


def _fit(layout: _Layout) -> tuple[bool, int, int, bool]:
    """How well a delimiter explains the first rows."""
    named = len(layout.header.names)
    rows = [row for _, row in layout.head[layout.header.titles :]]
    fitting = sum(width(row) <= named <= len(row) for row in rows)
    splits = named > 1 and usual([len(row) for row in rows]) > 1
    return splits, fitting, named, not splits and layout.delimiter == ","


def _read(source: Source, file: IO[str], layout: _Layout, id_column: str | None) -> Grid:
    header = layout.header
    names = [unguard(name) for name in header.names]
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
    source: Source, file: IO[str], layout: _Layout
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


def _parse_regular(block: str, layout: _Layout) -> list[Array] | None:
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


def _check_row(source: Source, layout: _Layout, line: int, row: Sequence[str]) -> None:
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
    raise source.error(
        f"the row {quote(layout.delimiter.join(row))} has {count_of(len(row), 'cell')}, but the "
        f"header names {count_of(named, 'column')}. {remedy}, or set `delimiter` for this party "
        f"if it is not {quote(layout.delimiter)}.",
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
