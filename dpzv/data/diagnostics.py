"""Notices about what spoils a score: cells unlike training's, and leaks of labels or test rows.

None of them refuses anything, changes a feature, or leaves the party.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dpzv.data import encoding
from dpzv.data.dataset import Rows, canonical_id
from dpzv.data.encoding import ColumnCode, ColumnFormat
from dpzv.data.tables import LabelColumn, Table, arrays
from dpzv.data.tables.number_columns import parse_numbers
from dpzv.data.tables.words import count_of, name_key
from dpzv.text import quote

_MANY = 0.1  # of a column's cells
_MORE_EMPTY = 0.25  # than in training, as a share of the cells
_MOVED_MEAN = 0.5  # standard deviations
_MOVED_SHARE = 0.25  # of the cells, which would have to change their category
_SAMPLE_ROWS = 5_000
_FORMAT_WORDS = {
    ".": "a decimal point",
    ",": "a decimal comma",
    "dmy": "the day first",
    "mdy": "the month first",
}
_COPY_SUFFIX = re.compile(r"(?:\.[0-9]|_x|_y|[ _]copy)$")  # as pandas and people name a second one
_LEAK = "Scores will look better than they are. If it is the label, add it to `drop`."


def cell_notices(table: Table, code: ColumnCode, rows: Rows, cells: NDArray[Any]) -> list[str]:
    """Compare a column's `rows` with training. `cells` are their numbers, or category slots."""
    if not len(rows):
        return []
    name, is_category = table.require(code.name), code.kind == "category"
    filled = cells < len(code.values) if is_category else ~np.isnan(cells)
    found = [*_emptiness(code, len(rows) - int(filled.sum()), len(rows))]
    if filled.any():
        rows, cells = rows[filled], cells[filled]
        found += _format_changes(code.format, table.formats.get(name, ColumnFormat()))
        lost, what = _unrepresentable(code, cells)
        if lost.mean() >= _MANY:
            found.append(
                f"has {lost.sum():,} of {count_of(len(rows), 'filled cell')} {what} "
                f"(first {table.example(name, int(rows[lost].min()))})."
            )
        elif not code.stated:
            found += _category_drift(code, cells) if is_category else _number_drift(code, cells)
    return [f"{table.source.place()}: column {quote(name)} {text}" for text in found]


def _emptiness(code: ColumnCode, empty: int, rows: int) -> Iterator[str]:
    usual = code.means[-1] if code.missing else 0.0
    chance = 3 * (usual * (1 - usual) / rows) ** 0.5
    if empty == rows or empty / rows > usual + _MORE_EMPTY + chance:
        training = "" if code.stated else f", against {usual:.0%} in training"
        yield f"is empty in {empty:,} of {count_of(rows, 'row')}{training}."


def _format_changes(trained: ColumnFormat, now: ColumnFormat) -> Iterator[str]:
    for key in "decimal", "date_order":
        before, after = getattr(trained, key), getattr(now, key)
        if before and after and before != after:
            yield (
                f"is read with {_FORMAT_WORDS[after]}, but had {_FORMAT_WORDS[before]} in "
                f"training. If that is wrong, set `{key}` for this party."
            )
    if trained.units is None or now.units is None:
        return
    known = set(now.units) & set(trained.units)
    if not known and (trained.units or "%" in now.units):
        before, after = (", ".join(map(quote, each.units or ())) for each in (trained, now))
        yield (
            f"has {after or 'no unit'}, but had {before or 'no unit'} in training. "
            "Check that its numbers are on the same scale."
        )


def _unrepresentable(code: ColumnCode, cells: NDArray[Any]) -> tuple[NDArray[np.bool_], str]:
    """Which filled cells the code cannot represent, and words for those."""
    if code.kind == "category":
        known = "the stated categories" if code.stated else "the categories kept from training"
        shown = ", ".join(map(quote, code.values[:3])) + ", ..." * (len(code.values) > 3)
        return cells < 0, f"that match none of {known} ({shown}), and so all count alike"
    low, high = encoding.usual_range(code)
    span = "" if code.stated or code.kind == "date" else f", {low:,.8g} to {high:,.8g}"
    known = "the stated range" if code.stated else "the range of the training rows"
    return (cells < low) | (cells > high), f"outside {known}{span}"


def _number_drift(code: ColumnCode, values: encoding.Numbers) -> Iterator[str]:
    shift = float(encoding.squashed(code, values).mean())
    if abs(shift) > _MOVED_MEAN + 3 / len(values) ** 0.5:
        yield (
            f"has moved far from training: its mean is {abs(shift):.1f} standard deviations "
            f"{'higher' if shift > 0 else 'lower'}."
        )


def _category_drift(code: ColumnCode, slots: NDArray[np.int64]) -> Iterator[str]:
    kinds, slots = len(code.values), slots[slots >= 0]
    before = np.array(code.means[:kinds]) / sum(code.means[:kinds])
    now = np.bincount(slots, minlength=kinds) / len(slots)
    if np.abs(now - before).sum() / 2 > _MOVED_SHARE + (kinds / len(slots)) ** 0.5:
        most = int((now - before).argmax())
        yield (
            f"has moved far from training: {quote(code.values[most])} is {now[most]:.0%} of its "
            f"cells, and was {before[most]:.0%}."
        )


def check_label_name(table: Table, in_use: Sequence[str], label: str) -> None:
    """A client has no labels to compare with, so the name is all that it can go by."""
    for name in in_use:
        if _stem(label) in (_stem(name), _stem(_COPY_SUFFIX.sub("", name))):
            table.notify(name, f"is a feature, but has the label's name. {_LEAK}")


def _stem(name: str) -> str:
    return re.sub("[_.-]", "", name_key(name))


def check_label_copies(
    table: Table, features: Sequence[str], label: str, labels: LabelColumn
) -> None:
    """Look for a server's column that is its label over again, in whatever spelling or unit."""
    rows = np.flatnonzero(labels.present)
    rows = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    truth = labels.values[rows] if labels.classes else _amounts(table.array(label).take(rows))
    for name in features:
        cells = table.array(name).take(rows)
        if _gives_class(cells, truth) if labels.classes else _is_collinear(_amounts(cells), truth):
            table.notify(
                name, f"is a feature, but all but copies the label {quote(label)}. {_LEAK}"
            )


def _gives_class(cells: arrays.Array, classes: NDArray[Any]) -> bool:
    """Whether a few values undo 98% of the errors of always guessing the commonest class."""
    codes, values = arrays.distinct(cells)
    sizes = np.bincount(classes)
    errors = len(classes) - sizes.max(initial=0)
    if errors < 5 or len(values) > min(2 * len(sizes), len(classes) / 5):
        return False
    counts = np.zeros((len(values) + 1, len(sizes)), np.int64)
    np.add.at(counts, (codes, classes), 1)
    return bool(len(classes) - counts.max(1).sum() <= 0.02 * errors)


def _amounts(cells: arrays.Array) -> encoding.Numbers:
    parsed = parse_numbers(cells.cast(pa.string()))
    either = parsed.comma if parsed.marks == {","} else parsed.point
    return np.where(np.isfinite(either), either, np.nan)


def _is_collinear(values: encoding.Numbers, truth: encoding.Numbers) -> bool:
    both = ~np.isnan(values) & ~np.isnan(truth)
    if both.sum() < max(10, len(truth) / 2):
        return False
    with np.errstate(all="ignore"):
        return bool(abs(np.corrcoef(values[both], truth[both])[0, 1]) > 0.999)


def check_test_rows(table: Table, test: Table, in_use: Sequence[str]) -> None:
    """Look for test rows that are in the training file too.

    A test file may reuse IDs for other rows, and rows with few columns are often equal by chance.
    """
    names = [name for name in in_use if test.find(name)]
    if not names:
        return
    ours, theirs = _row_hashes(table, names), _row_hashes(test, names)
    position = {canonical_id(id_): row for row, id_ in enumerate(table.ids)}
    twins = np.array([position.get(canonical_id(id_), -1) for id_ in test.ids])
    copies, how = int((ours[twins] == theirs)[twins >= 0].sum()), "IDs and cells"
    shared, counts = int((twins >= 0).sum()), np.unique(ours, return_counts=True)[1]
    equal = (int((counts * (counts - 1)).sum()) + 1) / len(ours) ** 2  # for any two rows
    if not (0 < copies == shared or _is_beyond_chance(copies, equal * shared)):
        # A new row repeats a training row as often as one training row repeats another.
        repeats = (int(counts[counts > 1].sum()) + 1) / len(ours)
        copies, how = int(np.isin(theirs, ours).sum()), "cells"
        if repeats > _MANY or not _is_beyond_chance(copies, repeats * len(theirs)):
            return
    test.source.notify(
        f"{copies:,} of its {count_of(len(theirs), 'test row')} are also in the training file, "
        f"with the same {how}. Test scores will look better than they are: remove those rows "
        "from one file."
    )


def _is_beyond_chance(count: int, expected: float) -> bool:
    """Whether Chernoff's bound gives so high a count a chance below one in a thousand."""
    return count > expected and count * math.log(count / expected) - count + expected > 7


def _row_hashes(table: Table, names: Sequence[str]) -> NDArray[np.uint64]:
    """Equal for rows with equal cells, whether a file or a DataFrame holds them."""
    hashes = np.zeros(len(table.ids), np.uint64)
    for name in names:
        codes, values = arrays.distinct(table.array(name))
        plain = arrays.try_cast(values, pa.float64())
        amounts = _amounts(values) if plain is None else arrays.floats(plain)
        cells, words = pd.util.hash_array(amounts), np.isnan(amounts)
        lower = pc.utf8_lower(values.filter(words))
        cells[words] = pd.util.hash_array(lower.to_numpy(zero_copy_only=False))
        hashes = pd.util.hash_array(hashes) ^ arrays.spread(cells, codes, np.uint64(0))
    return hashes
