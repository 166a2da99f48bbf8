"""What one party holds, whatever the source, and how it becomes a matrix."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpzv.data.encoding import ColumnCode
from dpzv.data.projection import Projection
from dpzv.record import Record

Rows = NDArray[np.int64]
Matrix = NDArray[np.float32]

# A row's key is its ID behind one of these, so that a separate test file may reuse IDs.
MAIN, TEST = "m", "t"

_EXCEL_TEXT = re.compile(r"""="((?:[^"]|"")*)"|'([^']+)""")
_TIMESTAMP = re.compile(
    r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d)(?::(\d\d)(\.\d+)?)? ?(?:(Z|UTC)|([+-]\d\d):?(\d\d)?)?"
)


def make_keys(ids: Iterable[str], test_ids: Iterable[str] = ()) -> list[str]:
    return [MAIN + id_ for id_ in ids] + [TEST + id_ for id_ in test_ids]


def numbered_keys(rows: int, test_rows: int) -> list[str]:
    """For a data set without IDs, whose last `test_rows` are its test rows."""
    return make_keys(map(str, range(rows - test_rows)), map(str, range(test_rows)))


def key_id(key: str) -> str:
    return key[1:]


def canonical_id(text: str) -> str:
    """The form in which IDs are matched: without the spellings that exporting programs add.

    Excel's ="007" and '007 are 007, and 2020-01-01T00:00:00.000 is 2020-01-01.
    """
    if match := _EXCEL_TEXT.fullmatch(text):
        text = (match[1] or match[2] or "").replace('""', '"').strip() or text
    if match := _TIMESTAMP.fullmatch(text):
        day, time, seconds, fraction, utc, hours, minutes = match.groups("")
        time += f":{seconds or '00'}{fraction.rstrip('0').rstrip('.')}"
        zone = "+00:00" if utc else hours and f"{hours}:{minutes or '00'}"
        text = f"{day} {time}{zone}".removesuffix(" 00:00:00")
    return text


class Preprocessing(Record):
    """Everything between a party's file and its encoder. It is stored with the weights."""

    columns: tuple[ColumnCode, ...] = ()
    projection: Projection | None = None
    backbone: str | None = None  # its fingerprint. It is public, so nothing was fitted.

    @property
    def fitted(self) -> bool:
        return self.projection is not None or not all(column.stated for column in self.columns)


@dataclass(frozen=True)
class Labels:
    values: NDArray[np.int64] | NDArray[np.float64]  # in the order of the holding's keys
    present: NDArray[np.bool_]
    classes: tuple[str, ...]
    classes_stated: bool
    weights: NDArray[np.float64] | None = None  # for the refit head and the metrics
    times: NDArray[np.float64] | None = None  # by which the rows are split
    times_are_dates: bool = True  # then they are days since 1970


class PartyDataset(ABC):
    party: str
    keys: list[str]

    @property
    def notices(self) -> list[str]:
        return []

    def expect(self, rows: Rows) -> None:  # noqa: B027
        """These are all the rows that `fit` and the next `encode` will be asked for."""

    def release(self) -> None:  # noqa: B027
        """Nothing more will be encoded, so large contents may go."""

    @abstractmethod
    def fit(self, rows: Rows) -> Preprocessing:
        """Learn the preprocessing from these rows alone."""

    @abstractmethod
    def encode(self, preprocessing: Preprocessing, rows: Rows) -> Matrix:
        """[rows, features]. A row's features depend on that row and `preprocessing` only."""

    @abstractmethod
    def contents(self, preprocessing: Preprocessing, rows: Rows) -> Iterable[bytes]:
        """The values that `encode` reads, before any arithmetic."""

    @abstractmethod
    def raw_width(self, preprocessing: Preprocessing) -> int:
        """How many of the party's own columns are in use."""

    def digest(self, preprocessing: Preprocessing, rows: Rows, *extra: bytes) -> str:
        """Tells a resumed party whether its data changed. It never leaves that party."""
        digest = hashlib.sha256()
        for parts in self.contents(preprocessing, rows), extra:
            for part in parts:
                digest.update(part)
        return digest.hexdigest()

    def locate(self, keys: Sequence[str]) -> Rows:
        """The positions of `keys`, with -1 for any that this party lacks."""
        position = {key: row for row, key in enumerate(self.keys)}
        rows = np.fromiter((position.get(key, -1) for key in keys), np.int64, len(keys))
        for at in np.flatnonzero(rows < 0).tolist():  # a stored run may list IDs as written
            rows[at] = position.get(keys[at][:1] + canonical_id(key_id(keys[at])), -1)
        return rows
