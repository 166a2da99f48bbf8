"""How a text file is laid out: its delimiter, its header and the length of its rows."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

from dpzv.data.tables.dialect import Dialect
from dpzv.data.tables.grid import Source
from dpzv.data.tables.header import (
    Header,
    find_header,
    no_header_error,
    usual,
    width,
)
from dpzv.data.tables.limits import HEAD_ROWS
from dpzv.data.tables.records import Lines, QuoteError, Record, records
from dpzv.data.tables.writer import unguard
from dpzv.errors import InputError
from dpzv.text import quote

_DELIMITERS = ("\t", ";", "|", ",")  # on a tie, the one less likely to stand inside a cell
_HEAD_CHARS = 1 << 18


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoted: bool
    header: Header
    head: list[Record]  # the first non-blank records
    cells: int  # in a usual data row: more than the names if rows end with a separator


def _head(file: IO[str], delimiter: str, quoted: bool) -> list[Record]:
    file.seek(0)
    text = file.read(_HEAD_CHARS) + file.readline() + file.readline()
    found = records(Lines(io.StringIO(text)), delimiter, quoted)
    head: list[Record] = []
    with suppress(QuoteError):  # a wrong delimiter, or an error that the full pass will report
        head.extend(islice((record for record in found if width(record[1])), HEAD_ROWS))
    return [(line, [unguard(cell) for cell in row]) for line, row in head]


def try_layout(
    file: IO[str], delimiter: str, quoted: bool, id_column: str | None, dialect: Dialect
) -> Layout | None:
    head = _head(file, delimiter, quoted)
    rows = [row for _, row in head]
    header = find_header(rows, id_column, dialect.header)
    if header is None:
        return None
    named = len(header.names)
    cells = usual([len(row) for row in rows[header.start :] if width(row) <= named <= len(row)])
    return Layout(delimiter, quoted, header, head, cells or named)


def find_layout(source: Source, file: IO[str], id_column: str | None, dialect: Dialect) -> Layout:
    stated = "\t" if dialect.delimiter in ("tab", "\\t") else dialect.delimiter
    if stated is not None and (len(stated) != 1 or not stated.isascii() or stated in '"\r\n\0'):
        raise source.error(
            f"{source.key('delimiter')} is {quote(stated)}. "
            'Set it to one ASCII character, such as ";".'
        )
    delimiters = _DELIMITERS if stated is None else (stated,)
    tried = {each: try_layout(file, each, True, id_column, dialect) for each in delimiters}
    layouts = [layout for layout in tried.values() if layout]
    # Stray quotes in a TSV cut its first rows short, which must not count against the tab.
    if "\t" in delimiters and (bare := try_layout(file, "\t", False, id_column, dialect)):
        layouts.append(bare)
    if not layouts:
        raise _no_layout_error(source, file, delimiters, id_column)
    best = max(layouts, key=_fit)
    source.check_width(len(best.header.names))
    return tried[best.delimiter] or best


def _no_layout_error(
    source: Source, file: IO[str], delimiters: Sequence[str], id_column: str | None
) -> InputError:
    heads = [[row for _, row in _head(file, each, True)] for each in delimiters]
    rows = max(heads, key=lambda head: usual([len(row) for row in head]))
    if not rows:
        file.seek(0)
        try:
            any(width(row) for _, row in records(Lines(file), delimiters[-1], True))
        except QuoteError as error:
            return source.error(str(error), error.line)
    return no_header_error(source, rows, id_column)


def _fit(layout: Layout) -> tuple[bool, int, int, bool]:
    """How well a delimiter explains the first rows."""
    named = len(layout.header.names)
    rows = [row for _, row in layout.head[layout.header.titles :]]
    fitting = sum(width(row) <= named <= len(row) for row in rows)
    splits = named > 1 and usual([len(row) for row in rows]) > 1
    return splits, fitting, named, not splits and layout.delimiter == ","
