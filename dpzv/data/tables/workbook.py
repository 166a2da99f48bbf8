"""Excel workbooks (xlsx)."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpzv.data import limits
from dpzv.data.limits import HEAD_ROWS, MAX_SHEET_ROWS, MAX_XLSX_BYTES
from dpzv.data.tables.frames import object_column, object_ids, object_text
from dpzv.data.tables.grid import Dialect, Grid, Source, is_id
from dpzv.data.tables.header import Header, find_header, no_header_error, notify_titles
from dpzv.data.tables.words import name_key
from dpzv.text import quote

# What openpyxl and the ZIP and XML parsers below it raise for a file that is not a workbook.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)
_CELLS_PER_EMPTY_ROW = 5  # what one costs in time
_ZERO_PADDED = re.compile("00+")


def read_workbook(source: Source, path: Path, ids: Sequence[str], dialect: Dialect) -> Grid:
    import openpyxl

    source.unit = "row"
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions
        try:
            reader = _RowReader(source, path.stat().st_size)
            reader.check_archive(file)
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheet, header = _choose_sheet(reader, book.worksheets, ids, dialect)
                source.unit = f"sheet {quote(sheet.title)}, row"
                grid = _read_sheet(reader, sheet, header, ids)
            _check_formulas(source, file, sheet.title, grid)
            return grid
        except _DAMAGE as error:
            raise source.error(
                "this is a ZIP archive but not a readable xlsx workbook. "
                "Unpack it if it holds the table, or save the table again as xlsx or CSV."
            ) from error


def _value(cell: Any) -> object:
    value = cell.value
    if type(value) is int and _ZERO_PADDED.fullmatch(cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # the user sees 007
    return None if isinstance(value, str) and not value.strip() else value


class _RowReader:
    """Reads a workbook's sheets, and counts what they expand to together."""

    def __init__(self, source: Source, file_bytes: int) -> None:
        self.source = source
        self._about = file_bytes, source.place(), "If it is a real table, save it as CSV."
        self._cells = self._characters = 0

    def check_archive(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
            limits.WORKBOOK_BYTES.check(size, *self._about)
            if size > MAX_XLSX_BYTES:
                raise self.source.error(
                    f"the workbook decompresses to {size:,} bytes, and the limit is "
                    f"{MAX_XLSX_BYTES:,}. Save the sheet as CSV."
                )
            tags = 0
            for member in archive.infolist():
                with archive.open(member) as part:
                    while block := part.read(1 << 20):
                        limits.WORKBOOK_TAGS.check(tags := tags + block.count(b"<"), *self._about)

    def count_cells(self, cells: int) -> None:
        self._cells += cells
        limits.WORKBOOK_CELLS.check(self._cells, *self._about)

    def rows(self, sheet: Any) -> Iterator[tuple[int, list[object]]]:
        """The non-blank rows with their numbers, each up to its last filled cell."""
        sheet.reset_dimensions()  # some programs state a wrong size
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            if number > MAX_SHEET_ROWS:
                raise self.source.error(
                    f"a sheet has over {MAX_SHEET_ROWS:,} rows. Save it as CSV."
                )
            # The file leaves out empty cells and rows, and stores a repeated text once.
            self.count_cells(len(cells) or _CELLS_PER_EMPTY_ROW)
            row = [None if cell.value is None else _value(cell) for cell in cells]
            while row and row[-1] is None:
                row.pop()
            if row:
                self._characters += sum(len(each) for each in row if type(each) is str)
                limits.WORKBOOK_TEXT.check(self._characters, *self._about)
                yield number, row


def _choose_sheet(
    reader: _RowReader, sheets: list[Any], ids: Sequence[str], dialect: Dialect
) -> tuple[Any, Header]:
    source = reader.source
    if dialect.sheet is None:
        candidates = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    else:
        candidates = [each for each in sheets if name_key(each.title) == name_key(dialect.sheet)]
        if not candidates:
            raise source.error(
                f"there is no sheet {quote(dialect.sheet)}. "
                f"Set `sheet` for this party to one of {_titles(sheets)}."
            )
    heads = [
        [[object_text(value) for value in row] for _, row in islice(reader.rows(each), HEAD_ROWS)]
        for each in candidates
    ]
    found = [
        (sheet, header, head)
        for sheet, head in zip(candidates, heads, strict=True)
        if (header := find_header(head, ids, dialect.header))
    ]
    if not found:
        raise no_header_error(source, max(heads, key=len, default=[]), ids)
    if len(found) > 1:
        raise source.error(
            f"the sheets {_titles([sheet for sheet, _, _ in found])} could each be the table. "
            + (source.advice("sheet", "Set {}.") or "Keep one of them.")
        )
    sheet, header, head = found[0]
    notify_titles(source, header, head)
    return sheet, header


def _titles(sheets: list[Any]) -> str:
    return ", ".join(quote(sheet.title) for sheet in sheets)


def _read_sheet(reader: _RowReader, sheet: Any, header: Header, ids: Sequence[str]) -> Grid:
    source = reader.source
    source.check_width(len(header.names))
    rows = reader.rows(sheet)
    above = [number for number, _ in islice(rows, header.start)]
    values: list[list[object]] = [[] for _ in header.names]
    lines = []
    for number, row in rows:
        if len(row) > len(values):
            raise source.error(
                f"{quote(object_text(row[-1]))} stands to the right of the last named column. "
                "Name its column, or clear the cell.",
                number,
            )
        lines.append(number)
        reader.count_cells(len(values) - len(row))
        row.extend([None] * (len(values) - len(row)))
        for column, value in zip(values, row, strict=True):
            column.append(value)
    columns = [
        [object_ids(source, column, lines, exact_integers=False)]
        if is_id(name, ids)
        else [object_column(column)]
        for name, column in zip(header.names, values, strict=True)
    ]
    header_line = above[-1] if header.start > header.titles else None
    return Grid(header.names, columns, np.array(lines, dtype=np.int64), header_line)


def _check_formulas(source: Source, file: IO[bytes], title: str, grid: Grid) -> None:
    """A workbook that a script wrote has formulas without results, which look like empty cells."""
    import openpyxl

    empty = [at for at, (cells,) in enumerate(grid.columns) if cells.null_count == len(cells)]
    if not empty or not len(grid.lines):
        return
    number = int(grid.lines[0])
    with closing(openpyxl.load_workbook(file, read_only=True)) as book:
        row = next(book[title].iter_rows(number, number, 1, len(grid.names)))
    for position in empty:
        if row[position].data_type == "f":
            source.notify(
                f"column {quote(grid.names[position])} has formulas but no stored results. "
                "To use it, open the workbook in a spreadsheet program and save it.",
                number,
            )
