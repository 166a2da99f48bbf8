"""Finding the header among a file's first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dpzv.data.tables.grid import Source
from dpzv.data.tables.table import suggestion
from dpzv.data.tables.words import count_of, name_key
from dpzv.errors import InputError
from dpzv.text import quote

Rows = Sequence[Sequence[str]]

_NUMBER = re.compile("-?[0-9]+(?:[.,][0-9]+)?")


@dataclass(frozen=True)
class Header:
    """The column names, and their place among the first non-blank rows."""

    names: list[str]
    titles: int  # rows above the table
    start: int  # the first data row; equal to `titles` if no row holds the names


def width(row: Sequence[str]) -> int:
    """The number of cells up to the last filled one."""
    end = len(row)
    while end and not row[end - 1].strip():
        end -= 1
    return end


def usual(counts: Sequence[int]) -> int:
    """The most frequent count, and the larger on a tie."""
    frequency = Counter(counts)
    return max(frequency, key=lambda count: (frequency[count], count), default=0)


def find_header(rows: Rows, ids: Sequence[str], stated: Sequence[str] | None) -> Header | None:
    """The header of a table that starts with the non-blank `rows`; None if the ID is absent."""
    if not rows:
        return None
    if stated is not None:
        return _stated_header(rows, [name.strip() for name in stated])
    typical = usual([width(row) for row in rows])
    if not ids:
        # Titles and export details fill few of the table's columns.
        found = [
            index
            for index, row in enumerate(rows)
            if _filled(row) > typical / 2 or (width(row) >= typical and not row[0].strip())
        ]
        full = next((at for at in found if width(rows[at]) >= typical), 0)
        # Where the first full row is data, the row above is a header that lacks a name.
        lacking = full > 0 and full - 1 in found and has_numbers(rows[full])
        index = full - lacking
    else:
        key = name_key(ids[0])
        found = [index for index, row in enumerate(rows) if key in map(name_key, row)]
        if not found:
            return None
        # A detail such as "ID,4711" above the table holds the name too.
        index = next((at for at in found if 2 * width(rows[at]) > typical), found[0])
    row = rows[index]
    return Header([name.strip() for name in row[: width(row)]], index, index + 1)


def has_numbers(row: Sequence[str]) -> bool:
    return any(_NUMBER.fullmatch(cell.strip()) for cell in row)


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _stated_header(rows: Rows, names: list[str]) -> Header:
    keys = [name_key(name) for name in names]
    titles = next((at for at, row in enumerate(rows) if len(row) >= min(2, len(names))), 0)
    row = rows[titles]
    repeated = [name_key(cell) for cell in row[: width(row)]] == keys
    return Header(names, titles, titles + repeated)


def notify_titles(source: Source, header: Header, rows: Rows) -> None:
    if header.titles:
        text = " ".join(cell for cell in rows[0] if cell.strip())
        source.notify(
            f"skipped {count_of(header.titles, 'title row')} above the table ({quote(text)})."
        )


def no_header_error(source: Source, rows: Rows, ids: Sequence[str]) -> InputError:
    """Why `find_header` found nothing."""
    header = find_header(rows, (), None)
    if header is None or not ids:
        return source.error("the file is empty. Export it again.")
    return source.error(
        f"there is no ID column {quote(ids[0])}. {suggestion(ids[0], header.names)} "
        "Set `id` for this party to one of them, or `header` if the file has no header row."
    )
