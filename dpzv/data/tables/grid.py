"""What each file format hands over: named columns, and where every row came from."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dpzv.data.tables.arrays import Array
from dpzv.data.tables.limits import MAX_COLUMNS
from dpzv.errors import InputError


@dataclass
class Source:
    """A party's file, as messages name it, and the notices gathered about it."""

    party: str
    path: str | None  # None for a DataFrame
    unit: str = "line"
    notices: list[str] = field(default_factory=list)

    def place(self, line: int | None = None) -> str:
        origin = "DataFrame" if self.path is None else f"file {self.path}"
        whole = f"party {self.party!r}, {origin}"
        return whole if line is None else f"{whole}, {self.unit} {line}"

    def error(self, cause: str, line: int | None = None) -> InputError:
        return InputError(f"{self.place(line)}: {cause}")

    def notify(self, text: str, line: int | None = None) -> None:
        notice = f"{self.place(line)}: {text}"
        if notice not in self.notices:
            self.notices.append(notice)

    def check_width(self, columns: int, line: int | None = None) -> None:
        if columns > MAX_COLUMNS:
            raise self.error(
                f"there are {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Remove the columns that the model does not need.",
                line,
            )


@dataclass
class Grid:
    """A table before its names and IDs are checked."""

    names: list[str]
    columns: list[list[Array]]  # each a list of chunks
    lines: NDArray[np.int64]  # where each row starts in the file, from 1
    header_line: int | None = None
    point_is_usual: bool = False  # whether the format suggests that 1.234 is a little over 1

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Leave out the other rows, a chunk at a time so that memory does not double."""
        self.lines = self.lines[rows]
        for chunks in self.columns:
            start = 0
            for index, chunk in enumerate(chunks):
                part = rows[start : start + len(chunk)]
                start += len(chunk)
                if not part.all():
                    chunks[index] = chunk.filter(part)
