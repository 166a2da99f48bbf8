"""The public order of batches, which every party computes for itself."""

import math
import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt

from dpzv.record import Record


class Schedule(Record):
    """Each epoch cuts a fresh permutation of the rows into nearly equal batches.

    So a row is in one batch per epoch, and in that batch once.
    """

    rows: PositiveInt
    batches: PositiveInt  # per epoch
    steps: NonNegativeInt  # per client
    seed: NonNegativeInt

    @property
    def largest_batch(self) -> int:
        return math.ceil(self.rows / self.batches)

    def batch(self, step: int) -> NDArray[np.int64]:
        """The rows of a step, in rising order."""
        epoch, index = divmod(step, self.batches)
        return _epoch(self.rows, self.batches, self.seed, epoch)[index]

    def uses(self, steps: int) -> int:
        """The most batches that one row is in, among the first `steps`."""
        return math.ceil(steps / self.batches)


def fingerprint(batch: NDArray[np.int64]) -> int:
    """Lets the server see that a client embedded the batch that the schedule names."""
    return zlib.crc32(batch.astype("<i8", copy=False).tobytes())


@lru_cache(maxsize=4)
def _epoch(rows: int, batches: int, seed: int, epoch: int) -> list[NDArray[np.int64]]:
    # numpy promises a stable stream for raw bits, but not for `Generator.permutation`.
    keys = np.random.PCG64([seed, epoch]).random_raw(rows)
    return [np.sort(batch) for batch in np.array_split(np.argsort(keys, kind="stable"), batches)]
