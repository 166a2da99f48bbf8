"""Training, validation and test rows, chosen from the seed and the IDs alone."""

import hashlib
from collections.abc import Collection

from pydantic import NonNegativeInt

from dpzv.data.dataset import TEST
from dpzv.record import Record


class Counts(Record):
    """Rows are ordered training first, then validation, then test."""

    train: NonNegativeInt
    validation: NonNegativeInt
    test: NonNegativeInt

    @property
    def total(self) -> int:
        return self.train + self.validation + self.test


def split(
    keys: Collection[str],
    seed: int,
    validation_fraction: float,
    test_fraction: float,
    most: int | None = None,
) -> tuple[list[str], Counts]:
    """Order the keys by a seeded hash. Keys from separate test files replace `test_fraction`.

    Beyond `most` keys, the same share of each file's is kept.
    """
    salt = seed.to_bytes(8, "little")

    def rank(key: str) -> bytes:
        return hashlib.blake2b(key.encode(), digest_size=16, salt=salt).digest()

    given = sorted(key for key in keys if key.startswith(TEST))
    main = sorted((key for key in keys if not key.startswith(TEST)), key=rank)
    if most is not None and len(keys) > most:
        given = sorted(sorted(given, key=rank)[: round(len(given) * most / len(keys))])
        main = main[: most - len(given)]
    drawn = 0 if given else round(len(main) * test_fraction)
    validation = round(len(main) * validation_fraction)
    train = max(len(main) - validation - drawn, 0)
    return main + given, Counts(train=train, validation=validation, test=drawn + len(given))
