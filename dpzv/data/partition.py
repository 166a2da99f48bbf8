"""Which part of an image or of a text each client holds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Columns = Sequence[Sequence[str]]


class Box(NamedTuple):
    """In pixels. The bottom row and the right column lie outside."""

    top: int
    bottom: int
    left: int
    right: int


def grid(clients: int) -> tuple[int, int]:
    """The rows and columns of patches, as near a square as the count allows."""
    rows = max(n for n in range(1, math.isqrt(clients) + 1) if not clients % n)
    return rows, clients // rows


def box(side: int, index: int, clients: int, patches: bool) -> Box:
    rows, columns = grid(clients) if patches else (clients, 1)
    down, across = _share(side, index // columns, rows), _share(side, index % columns, columns)
    return Box(down.start, down.stop, across.start, across.stop)


def strip(side: int, index: int, clients: int) -> range:
    """A client's pixels: whole pixel rows while there are enough, else an even run of pixels."""
    unit = side if clients <= side else 1
    count = side * side // unit
    return range(unit * (count * index // clients), unit * (count * (index + 1) // clients))


def passage(columns: Columns, index: int, clients: int) -> Columns:
    """A client's columns of text: whole ones while there are enough, else a run of the words."""
    if clients <= len(columns):
        return columns[_share(len(columns), index, clients)]
    rows = (" ".join(cells).split() for cells in zip(*columns, strict=True))
    return [[" ".join(words[_share(len(words), index, clients)]) for words in rows]]


def _share(count: int, index: int, parts: int) -> slice:
    return slice(count * index // parts, count * (index + 1) // parts)
