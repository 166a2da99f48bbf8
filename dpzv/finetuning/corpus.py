"""Records of text: their split into training, validation and test rows, and made-up ones."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dpzv.errors import InputError
from dpzv.text import quote


class Row(NamedTuple):
    """One record, which is the unit of privacy."""

    texts: tuple[str, ...]  # one for each of the corpus's columns
    label: int | None = None


@dataclass(frozen=True)
class Corpus:
    columns: tuple[str, ...]
    classes: tuple[str, ...]  # none for next-token training
    train: list[Row]
    validation: list[Row]
    test: list[Row]
    classes_stated: bool = True

    @property
    def splits(self) -> dict[str, list[Row]]:
        return {"train": self.train, "validation": self.validation, "test": self.test}


def hold_out(rows: Sequence[Row], fraction: float) -> tuple[list[Row], list[Row]]:
    """Training and validation rows. A row's side depends on its own text alone.

    So adding a record moves no other, copies stay together, and all seeds share one validation set.
    """
    held = [_draw(row, "validation") < fraction for row in rows]
    train, validation = (
        [row for row, is_held in zip(rows, held, strict=True) if is_held == side]
        for side in (False, True)
    )
    return train, validation


def at_most(rows: Sequence[Row], count: int | None) -> list[Row]:
    """A fixed sample, since a file may be sorted by class."""
    if count is None or count >= len(rows):
        return list(rows)
    return _shuffled(rows, "scoring")[:count]


def shots(rows: Sequence[Row], classes: Sequence[str], count: int, seed: int) -> list[Row]:
    """`count` rows of each class. The choice reads every label, and no ε covers it."""
    held = Counter(row.label for row in rows)
    for label, name in enumerate(classes):
        if held[label] < count:
            raise InputError(
                f"data.shots is {count}, but class {quote(name)} has only {held[label]} "
                "training rows"
            )
    taken: Counter[int | None] = Counter()
    chosen = []
    for row in _shuffled(rows, f"shots {seed}"):
        if taken[row.label] < count:
            taken[row.label] += 1
            chosen.append(row)
    return chosen


def _shuffled(rows: Iterable[Row], purpose: str) -> list[Row]:
    ranked = sorted(enumerate(rows), key=lambda pair: _draw(pair[1], f"{purpose} {pair[0]}"))
    return [row for _, row in ranked]


def _draw(row: Row, purpose: str) -> float:
    digest = hashlib.blake2b("\0".join([purpose, *row.texts]).encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64


# Made-up public rows show a model's scales without touching any private record.
_TEXTS = (
    "",
    "nothing much",
    "a real pleasure",
    "slow , dull and far too long",
    "Thank you, that helped a lot.",
    "It broke after two days.",
    "the meeting was moved to next week",
    "Where does the river reach the sea?",
    "How can I learn to draw?",
    "Prices rose by three percent last year.",
    "not bad , but not what we had hoped for",
    "The museum opened in 1920 and has since been rebuilt twice.",
    "We waited for an hour, and nobody came to tell us why.",
    "warm , funny and full of small surprises",
    "The patient reported mild pain and was sent home.",
    "It does the job, although the second half could have been shorter.",
)


def probe_rows(columns: int, classes: int) -> list[Row]:
    """The labels take turns, so about half of them are wrong."""
    return [
        Row(
            tuple(_TEXTS[(number + 5 * column) % len(_TEXTS)] for column in range(columns)),
            number % classes if classes else None,
        )
        for number in range(len(_TEXTS))
    ]
