"""What each format's reader is given, and the named columns that it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dpzv.data.limits import MAX_COLUMNS
from dpzv.data.tables.arrays import Array
from dpzv.data.tables.words import name_key
from dpzv.errors import InputError


@dataclass
class Source:
    """A party's file, as messages name it, and the notices gathered about it.

    Messages speak of a party and of the keys in its config section. A caller with another config
    gives `keys`, such as {"encoding": "data.encoding"}: messages then name no party, and advise
    only those keys.
    """

    party: str
    path: str | None  # None for a DataFrame
    unit: str = "line"
    notices: list[str] = field(default_factory=list)
    keys: Mapping[str, str] | None = None

    def key(self, name: str) -> str:
        """The config key `name`, as the user spells it."""
        return (self.keys or {}).get(name, f"`{name}`")

    def advice(self, name: str, words: str) -> str:
        """`words` with the key `name` in place of "{}", or "" if the user has no such key."""
        if self.keys is None:
            return words.replace("{}", f"`{name}` for this party", 1)
        return words.replace("{}", self.keys[name], 1) if name in self.keys else ""

    def place(self, line: int | None = None) -> str:
        origin = "DataFrame" if self.path is None else f"file {self.path}"
        whole = f"party {self.party!r}, {origin}" if self.keys is None else origin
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
    categorical: set[str] = field(default_factory=set)  # columns stored with the type "category"

    def keep_columns(self, positions: Sequence[int]) -> None:
        self.names = [self.names[position] for position in positions]
        self.columns = [self.columns[position] for position in positions]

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


def is_id(name: object, ids: Sequence[str]) -> bool:
    """Whether `name` is that of one of the ID columns."""
    return name is not None and name_key(str(name)) in map(name_key, ids)


@dataclass(frozen=True)
class Dialect:
    """Each field is a key of the party's config section. None means: detect it."""

    header: tuple[str, ...] | None = None  # column names, for a file without a header row
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    sheet: str | None = None
