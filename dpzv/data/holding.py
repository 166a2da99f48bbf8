"""What one party holds, whatever the source, and how it becomes a matrix."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dpzv.data.projection import Projection
from dpzv.record import Record

Rows = NDArray[np.int64]
Matrix = NDArray[np.float32]

# A row's key is its ID behind one of these, so that a separate test file may reuse IDs.
MAIN, TEST = "m", "t"


def make_keys(ids: Iterable[str], test_ids: Iterable[str] = ()) -> list[str]:
    return [MAIN + id_ for id_ in ids] + [TEST + id_ for id_ in test_ids]


def numbered_keys(rows: int, test_rows: int) -> list[str]:
    """For a data set without IDs, whose last `test_rows` are its test rows."""
    return make_keys(map(str, range(rows - test_rows)), map(str, range(test_rows)))


def key_id(key: str) -> str:
    return key[1:]


class ColumnCode(Record):
    """How one column of a table turns into numbers."""

    name: str
    kind: Literal["number", "category", "boolean", "date", "dropped"]
    stated: bool = False  # by the config, so nothing was fitted
    reason: str = ""  # why it is dropped
    centre: float = 0.0
    spread: float = 1.0
    edges: tuple[float, ...] = ()  # between quantile bins
    missing: bool = False  # whether a missing cell has an indicator of its own
    values: tuple[str, ...] = ()
    means: tuple[float, ...] = ()  # subtracted from the indicators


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


class Holding(ABC):
    party: str
    keys: list[str]
    id_name: str = "id"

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
        return np.fromiter((position.get(key, -1) for key in keys), np.int64, len(keys))
