"""Training, validation and test rows, chosen from the seed, the IDs and perhaps dates: no label."""

import functools
import hashlib
from collections.abc import Collection, Mapping

import numpy as np
from pydantic import NonNegativeInt

from dpzv.data.dataset import TEST
from dpzv.errors import InputError
from dpzv.record import Record


class Counts(Record):
    """Rows are ordered training first, then validation, then test."""

    train: NonNegativeInt
    validation: NonNegativeInt
    test: NonNegativeInt

    @property
    def total(self) -> int:
        return self.train + self.validation + self.test


def rank(key: str, seed: int) -> bytes:
    return hashlib.blake2b(key.encode(), digest_size=16, salt=seed.to_bytes(8, "little")).digest()


def split(
    keys: Collection[str],
    seed: int,
    validation_fraction: float,
    test_fraction: float,
    most: int | None = None,
    times: Mapping[str, float] | None = None,
) -> tuple[list[str], Counts]:
    """Order the keys by a seeded hash. Keys from separate test files replace `test_fraction`.

    Beyond `most` keys, the same share of each file's is kept. With `times`, the earliest rows
    train and the latest are tested, and rows of one time stay together. Each part keeps the hash's
    order, so that its rows' order tells nothing more of their times.
    """
    order = functools.partial(rank, seed=seed)
    given = sorted(key for key in keys if key.startswith(TEST))
    main = sorted((key for key in keys if not key.startswith(TEST)), key=order)
    if most is not None and len(keys) > most:
        given = sorted(sorted(given, key=order)[: round(len(given) * most / len(keys))])
        main = main[: most - len(given)]
    drawn = 0 if given else round(len(main) * test_fraction)
    validation = round(len(main) * validation_fraction)
    train = max(len(main) - validation - drawn, 0)
    if times is not None and main:
        when = np.array([times[key] for key in main])
        parts = _parts_by_time(when, [train, validation, drawn])
        main = [main[row] for row in np.argsort(parts, kind="stable")]
        train, validation, drawn = np.bincount(parts, minlength=3).tolist()
    return main + given, Counts(train=train, validation=validation, test=drawn + len(given))


def _parts_by_time(times: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Each row's part. A part that is to have rows ends at the time nearest to its size."""
    distinct, ranks, counts = np.unique(times, return_inverse=True, return_counts=True)
    wanted = [part for part, size in enumerate(sizes) if size]
    if len(distinct) < len(wanted):
        raise InputError(
            f"server.split_by: the common rows have only {len(distinct)} different "
            f"date{'s' * (len(distinct) > 1)}, and {len(wanted)} parts need one each. Choose a "
            "finer column, or set data.validation_fraction = 0."
        )
    parts, start = np.empty(len(distinct), np.int64), 0
    for done, part in enumerate(wanted, start=1):
        nearest = int(np.abs(counts.cumsum() - sum(sizes[: part + 1])).argmin())
        end = min(max(nearest, start), len(distinct) - 1 - (len(wanted) - done)) + 1
        parts[start:], start = part, end
    found: np.ndarray = parts[ranks]
    return found
