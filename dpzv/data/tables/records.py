"""Splitting delimited text into records, with the line on which each starts."""

import csv
from collections import deque
from collections.abc import Iterator
from typing import IO

from dpzv.data.tables.limits import MAX_CELL_CHARS

Record = tuple[int, list[str]]


class QuoteError(Exception):
    """A record cannot be split, because of its quotes or the size of a cell."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


class Lines:
    """A text file, taken a block or a line at a time, that counts the lines handed out."""

    def __init__(self, file: IO[str]) -> None:
        self.count = 0
        self.last = ""
        self.waiting: deque[str] = deque()
        self._file = file

    def __iter__(self) -> "Lines":
        return self

    def __next__(self) -> str:
        line = self.waiting.popleft() if self.waiting else self._file.readline()
        if not line:
            raise StopIteration
        self.count += 1
        self.last = _without_padding(line)
        return self.last

    def block(self, size: int) -> str:
        """Whole lines of about `size` characters. The caller counts them or puts them back."""
        text = self._file.read(size) + self._file.readline()
        return _without_padding(text if text.endswith("\n") or not text else text + "\n")

    def put_back(self, block: str) -> None:
        self.waiting.extend(line + "\n" for line in block[:-1].split("\n"))


def _without_padding(text: str) -> str:
    """Fixed-width exports pad with NUL, and DOS programs end a file with Ctrl-Z."""
    return text.replace("\0", "").replace("\x1a", "")


def records(lines: Lines, delimiter: str, quoted: bool) -> Iterator[Record]:
    """Every record, blank ones too. No line is taken beyond the record that is returned."""
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        start = lines.count + 1
        try:
            yield start, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield start, _lenient(lines, start, delimiter, str(error))


def _lenient(lines: Lines, start: int, delimiter: str, problem: str) -> list[str]:
    """Accept text after a closing quote, as in `"Bob" Smith`, where no other line is at stake."""
    line = lines.last
    alone = lines.count == start
    if alone and "limit" in problem:
        raise QuoteError(
            start, f"a cell is longer than the limit of {MAX_CELL_CHARS:,} characters. Shorten it."
        )
    if not alone or line.count('"') % 2 or delimiter == "\t" or len(line) > MAX_CELL_CHARS:
        raise QuoteError(
            start,
            'a quote (") opens a cell and does not close at its end. '
            'Close it, and write a quote inside a cell as two ("").',
        )
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
