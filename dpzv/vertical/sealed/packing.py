"""Where rows, target columns and directions sit in the polynomials of the encrypted sums.

Rows go in blocks of B. With c target columns, the server puts row i, column j of a block at
coefficient i + B·j. The client puts row i of a group's d-th direction at B − 1 − i + B·c·d.
Their product then holds that direction's sum for column j at B·(c·d + j + 1) − 1. No other
pair of coefficients meets there, even where the product wraps round.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dpzv.errors import InputError
from dpzv.vertical.sealed.bfv import DATA_PRIMES, DEGREE, KEY_PRIMES, PLAIN_MODULUS

QUERY_SCALE = 1 << 12
TARGET_SCALE = 1 << 10
SUM_SCALE = QUERY_SCALE * TARGET_SCALE

_CAPACITY = PLAIN_MODULUS // 2 // SUM_SCALE  # the largest noisy sum, in real units
_NOISE_REACH = 9  # standard deviations; `SecretRandom.normal` stays below 8.3
_MOST_BLOCKS = 4096  # 1.6 GB of encrypted targets
_LARGEST_GROUP = 4
# A request can leak only through the encryption noise that the queries multiply, which grows
# at most with rows × group. Sharing is allowed only below what a million rows have without it.
_MOST_GROUPED_ROWS = 1_000_000
_BLOCK_COST = 2 * DATA_PRIMES  # a block's bytes, in units of a request's ciphertext


@dataclass(frozen=True)
class Layout:
    """Both sides get it from `choose_layout`, on public numbers. All its arrays are uint64."""

    rows: int
    columns: int
    directions: int
    group: int  # directions that share a ciphertext

    @property
    def block_rows(self) -> int:
        return DEGREE // (self.columns * self.group)

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)

    @property
    def groups(self) -> int:
        return -(-self.directions // self.group)

    @property
    def outputs(self) -> NDArray[np.int64]:
        """[group × columns]: the coefficients that hold a group's sums."""
        return self.block_rows * np.arange(1, self.group * self.columns + 1, dtype=np.int64) - 1

    @property
    def key_shape(self) -> tuple[int, ...]:
        return KEY_PRIMES, DEGREE

    @property
    def targets_shape(self) -> tuple[int, ...]:
        return self.blocks, 2, DATA_PRIMES, DEGREE

    @property
    def request_shape(self) -> tuple[int, ...]:
        return self.groups, DEGREE + self.group * self.columns

    @property
    def answer_shape(self) -> tuple[int, ...]:
        return self.directions, self.columns

    def block(self, index: int) -> slice:
        return slice(index * self.block_rows, min((index + 1) * self.block_rows, self.rows))

    def pack_targets(self, targets: NDArray[np.int64]) -> NDArray[np.int64]:
        """A block's [rows, columns] to [N]."""
        polynomial = np.zeros(DEGREE, np.int64)
        slots = polynomial[: self.columns * self.block_rows].reshape(self.columns, -1)
        slots[:, : len(targets)] = targets.T
        return polynomial

    def pack_queries(self, queries: NDArray[np.int16]) -> NDArray[np.int64]:
        """A block's [rows, directions], for the directions of one group, to [N]."""
        rows, directions = queries.shape
        polynomial = np.zeros(DEGREE, np.int64)
        slots = polynomial[: directions * self.columns * self.block_rows].reshape(directions, -1)
        slots[:, self.block_rows - rows : self.block_rows] = queries[::-1].T
        return polynomial

    def pack_outputs(self, values: NDArray[np.uint64]) -> NDArray[np.int64]:
        """[group × columns] words below t to [N]."""
        polynomial = np.zeros(DEGREE, np.int64)
        polynomial[self.outputs] = values
        return polynomial


class MalformedWords(ValueError):
    """A peer's array cannot be used. The text rests on that array alone, so the peer may see it."""


def most_request_words(directions: int, columns: int) -> int:
    """In any layout of up to that many directions."""
    return directions * (DEGREE + _LARGEST_GROUP * columns)


def choose_layout(rows: int, columns: int, directions: int, noise_std: float = 0.0) -> Layout:
    """The layout that sends the fewest bytes. `noise_std` is that of each sum, in real units."""
    if min(rows, columns, directions) < 1:
        raise InputError(
            "Encrypted sums need at least one row, one target column and one direction, "
            f"not {rows}, {columns} and {directions}."
        )
    instead = 'or set sealed.labels = "randomised".'
    if not rows + _NOISE_REACH * noise_std < _CAPACITY:
        remedy = "Train on fewer rows" if rows > _NOISE_REACH * noise_std else "Raise ε"
        raise InputError(
            f"Encrypted sums would overflow: {rows:,} rows plus {_NOISE_REACH} times the noise's "
            f"standard deviation of {noise_std:.3g} must stay below {_CAPACITY:,}. "
            f"{remedy}, {instead}"
        )
    if columns > DEGREE:
        raise InputError(
            f"Encrypted sums hold at most {DEGREE:,} classes, not {columns:,}. "
            f"Merge classes, {instead}"
        )
    most_rows = _MOST_BLOCKS * (DEGREE // columns)
    if rows > most_rows:
        raise InputError(
            f"With {columns:,} classes, encrypted sums hold at most {most_rows:,} rows, not "
            f"{rows:,}. Train on fewer rows, merge classes, {instead}"
        )
    largest = min(_LARGEST_GROUP, DEGREE // columns, max(_MOST_GROUPED_ROWS // rows, 1))
    layouts = (Layout(rows, columns, directions, group) for group in range(1, largest + 1))
    return min(layouts, key=lambda layout: _BLOCK_COST * layout.blocks + layout.groups)
