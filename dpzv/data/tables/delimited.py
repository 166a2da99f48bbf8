"""CSV and TSV: finding the delimiter and the header, then reading the rows with the csv module."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpzv.data.limits import HEAD_ROWS, MAX_CELL_CHARS, MAX_COLUMNS
from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.decoding import open_text
from dpzv.data.tables.grid import Dialect, Grid, Source, is_id
from dpzv.data.tables.header import (
    Header,
    find_header,
    no_header_error,
    notify_titles,
    usual,
    width,
)
from dpzv.data.tables.words import count_of
from dpzv.data.tables.writer import unguard, unguard_all
from dpzv.errors import InputError
from dpzv.text import quote

_DELIMITERS = ("\t", ";", "|", ",")  # on a tie, the one less likely to stand inside a cell
_HEAD_CHARS = 1 << 18
_BLOCK_CHARS = 1 << 22
_BLOCK_CHARS_PER_COLUMN = 1 << 12  # wide tables need long blocks, or per-chunk costs dominate
_LOOSE_CELLS = 1 << 14  # held as Python strings, which take ten times Arrow's memory

Record = tuple[int, list[str]]  # the line on which it starts, and its cells


class _Syntax(NamedTuple):
    delimiter: str
    quoted: bool = True
    skips_spaces: bool = True  # after a delimiter


class _RecordError(Exception):
    """A record cannot be split, because of its quotes or its size."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


@dataclass(frozen=True)
class _Layout:
    syntax: _Syntax
    header: Header
    head: list[Record]  # the first records
    cells: int  # in a usual data row: more than the names if rows end with a separator


def read_delimited(source: Source, path: Path, ids: Sequence[str], dialect: Dialect) -> Grid:
    with open_text(source, path, dialect.encoding) as file:
        layout = _find_layout(source, file, ids, dialect)
        notify_titles(source, layout.header, [row for _, row in layout.head])
        try:
            return _read(source, file, layout, ids)
        except _RecordError as error:
            problem = error
        # Many programs write TSV with no quoting, so a quote is then part of the text.
        if layout.syntax.delimiter == "\t" and (
            bare := _try_layout(file, _Syntax("\t", quoted=False), ids, dialect)
        ):
            with suppress(_RecordError):
                grid = _read(source, file, bare, ids)
                source.notify("quotes do not pair up, and are read as plain text.", problem.line)
                return grid
        raise source.error(str(problem), problem.line)


class _Records:
    """The records that are not blank, and how much of the text they have taken so far."""

    def __init__(self, lines: Iterable[str], syntax: _Syntax) -> None:
        self.chars = 0
        self._syntax = syntax
        self._last_line = ""
        self._reader = self._parser(map(self._take, lines), strict=True)

    @property
    def lines(self) -> int:
        return int(self._reader.line_num)  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Record]:
        while True:
            start = self.lines + 1
            try:
                row = next(self._reader)
            except StopIteration:
                return
            except csv.Error as error:
                row = self._lenient(start, str(error))
            if len(row) > 5 * MAX_COLUMNS:  # some may be empty cells after the last column
                cause = f"there are {len(row):,} columns, and the limit is {MAX_COLUMNS:,}."
                raise _RecordError(start, f"{cause} Check that the file has one row a line.")
            if any(map(str.strip, row)):
                yield start, row

    def _parser(self, lines: Iterable[str], strict: bool) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self._syntax.delimiter,
            quoting=csv.QUOTE_MINIMAL if self._syntax.quoted else csv.QUOTE_NONE,
            skipinitialspace=self._syntax.skips_spaces,
            strict=strict,
        )

    def _take(self, line: str) -> str:
        self.chars += len(line)
        # Fixed-width exports pad with NUL, DOS programs end a file with Ctrl-Z, and files that
        # were joined end to end keep their byte-order marks.
        self._last_line = line.replace("\0", "").replace("\x1a", "").removeprefix("\ufeff")
        return self._last_line

    def _lenient(self, start: int, problem: str) -> list[str]:
        """Accept text after a closing quote, as in `"Bob" Smith`, if no other line is at stake."""
        line, alone = self._last_line, self.lines == start
        if alone and "limit" in problem:
            raise _RecordError(
                start,
                f"a cell is longer than the limit of {MAX_CELL_CHARS:,} characters. Shorten it.",
            )
        is_tsv = self._syntax.delimiter == "\t"
        if not alone or line.count('"') % 2 or is_tsv or len(line) > MAX_CELL_CHARS:
            raise _RecordError(
                start,
                'a quote (") opens a cell and does not close at its end. '
                'Close it, and write a quote inside a cell as two ("").',
            )
        return next(self._parser([line], strict=False))


def _find_layout(source: Source, file: IO[str], ids: Sequence[str], dialect: Dialect) -> _Layout:
    stated = "\t" if dialect.delimiter in ("tab", "\\t") else dialect.delimiter
    if stated is not None and (len(stated) != 1 or not stated.isascii() or stated in '"\r\n\0'):
        raise source.error(
            f"{source.key('delimiter')} is {quote(stated)}. "
            'Set it to one ASCII character, such as ";".'
        )
    syntaxes = [_Syntax(each) for each in (_DELIMITERS if stated is None else [stated])]
    if stated == " ":  # two spaces hold an empty cell, or else they align the columns
        syntaxes.insert(0, _Syntax(" ", skips_spaces=False))
    # Stray quotes in a TSV cut its first rows short, which must not count against the tab.
    bare = [_Syntax("\t", quoted=False)] if stated in (None, "\t") else []
    layouts = {
        syntax: layout
        for syntax in syntaxes + bare
        if (layout := _try_layout(file, syntax, ids, dialect))
    }
    if not layouts:
        raise _no_layout_error(source, file, syntaxes, ids)
    best = max(layouts.values(), key=_fit)
    source.check_width(len(best.header.names))
    return layouts.get(best.syntax._replace(quoted=True), best)


def _head(file: IO[str], syntax: _Syntax) -> list[Record]:
    file.seek(0)
    text = file.read(_HEAD_CHARS) + file.readline() + file.readline()
    head: list[Record] = []
    with suppress(_RecordError):  # a wrong delimiter, or an error that the full pass will report
        head.extend(islice(_Records(io.StringIO(text), syntax), HEAD_ROWS))
    return [(line, [unguard(cell) for cell in row]) for line, row in head]


def _try_layout(
    file: IO[str], syntax: _Syntax, ids: Sequence[str], dialect: Dialect
) -> _Layout | None:
    head = _head(file, syntax)
    rows = [row for _, row in head]
    header = find_header(rows, ids, dialect.header)
    if header is None:
        return None
    named = len(header.names)
    cells = usual([len(row) for row in rows[header.start :] if width(row) <= named <= len(row)])
    return _Layout(syntax, header, head, cells or named)


def _fit(layout: _Layout) -> tuple[bool, int, int, bool]:
    """How well a delimiter explains the first rows."""
    named = len(layout.header.names)
    rows = [row for _, row in layout.head[layout.header.titles :]]
    fitting = sum(width(row) <= named <= len(row) for row in rows)
    splits = named > 1 and usual([len(row) for row in rows]) > 1
    return splits, fitting, named, not splits and layout.syntax.delimiter == ","


def _no_layout_error(
    source: Source, file: IO[str], syntaxes: Sequence[_Syntax], ids: Sequence[str]
) -> InputError:
    heads = [[row for _, row in _head(file, syntax)] for syntax in syntaxes]
    rows = max(heads, key=lambda head: usual([len(row) for row in head]))
    if not rows:
        file.seek(0)
        try:
            next(iter(_Records(file, syntaxes[-1])), None)
        except _RecordError as error:
            return source.error(str(error), error.line)
    return no_header_error(source, rows, ids)


def _read(source: Source, file: IO[str], layout: _Layout, ids: Sequence[str]) -> Grid:
    header = layout.header
    packable = [not is_id(name, ids) for name in header.names]
    columns: list[list[Array]] = [[] for _ in header.names]
    starts = [np.empty(0, np.int64)]
    for lines, cells in _blocks(source, file, layout):
        starts.append(lines)
        for position, chunks in enumerate(columns):
            text = cells.take(np.arange(position, len(cells), len(columns)))
            packed = _packed(text) if packable[position] else None
            chunks.append(unguard_all(text) if packed is None else packed)
    header_line = layout.head[header.titles][0] if header.start > header.titles else None
    point_is_usual = layout.syntax.delimiter == ","
    return Grid(list(header.names), columns, np.concatenate(starts), header_line, point_is_usual)


def _blocks(
    source: Source, file: IO[str], layout: _Layout
) -> Iterator[tuple[NDArray[np.int64], Array]]:
    """The data rows a block at a time: their lines, and their cells one row after another."""
    file.seek(0)
    records = _Records(file, layout.syntax)
    list(islice(records, layout.header.start))
    named, delimiter = len(layout.header.names), layout.syntax.delimiter
    size = max(_BLOCK_CHARS, _BLOCK_CHARS_PER_COLUMN * layout.cells)
    merged = []
    while True:
        end = records.chars + size
        lines, parts = [], []
        loose: list[str] = []
        for line, row in records:
            if records.lines > line and _holds_rows(row, delimiter):
                merged.append((line, records.lines))
            if len(row) != named:
                _check_row(source, layout, line, row)
                del row[named:]
            lines.append(line)
            loose += row
            if len(loose) > _LOOSE_CELLS:
                parts.append(pa.array(loose, pa.string()))
                loose.clear()
            if records.chars > end:
                break
        if not lines:
            break
        cells = pa.concat_arrays([*parts, pa.array(loose, pa.string())])
        yield np.array(lines, np.int64), arrays.tidy(cells)
    if merged:
        source.notify(
            f"a quoted cell runs on to line {merged[0][1]}, though each of these lines looks like "
            f"a row ({count_of(len(merged), 'such cell')}). They are read as one row. If they are "
            'several, put quotes around each cell that has a quote, and double that one ("").',
            merged[0][0],
        )


def _holds_rows(row: Sequence[str], delimiter: str) -> bool:
    """Whether each line of this record would be a whole row, were its quotes plain text."""
    lines = [line for line in delimiter.join(row).split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count(delimiter) == len(row) - 1 for line in lines)


def _check_row(source: Source, layout: _Layout, line: int, row: Sequence[str]) -> None:
    named, delimiter = len(layout.header.names), layout.syntax.delimiter
    # An extra empty cell passes only as the file's habit: alone, it may be a shifted row.
    habits = (layout.cells, len(layout.head[layout.header.titles][1]))
    if width(row) <= named <= len(row) and (len(row) in habits or delimiter == " "):
        return
    remedy = (
        f"Put quotes around cells that hold {quote(delimiter)}"
        if len(row) > named
        else "Complete the row or remove it"
    )
    remedy += source.advice("delimiter", f", or set {{}} if it is not {quote(delimiter)}")
    raise source.error(
        f"the row {quote(delimiter.join(row))} has {count_of(len(row), 'cell')}, but the "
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
