"""The label column, as class indices or as clamped numbers."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Mask
from dpzv.data.tables.columns import Columns
from dpzv.data.tables.limits import MAX_CLASSES
from dpzv.data.tables.number_columns import numbers, read_numerals
from dpzv.data.tables.words import MISSING, PLACEHOLDERS, TRUTH, category_key, count_of
from dpzv.text import quote

_MOST_NUMERIC_CLASSES = 20
_CLASSES_SHOWN = 10
_SEPARATORS = re.compile(r"""[\u0300-\u036f"']|(?<=[^\W\d])[ _-]+(?=\w)|^0+(?=\d)""")


@dataclass(frozen=True)
class Labels:
    values: NDArray[Any]  # (rows,): int64 class indices or float64; 0 where no label is present
    present: Mask  # (rows,)
    classes: tuple[str, ...]  # display names; empty for regression


def read_labels(
    table: Columns,
    name: str,
    classes: Sequence[str] | None,
    label_range: tuple[float, float] | None,
) -> Labels:
    """Regression targets if `label_range` is given, and else classes: those stated or found."""
    name = table.require(name)
    if label_range is not None:
        return _targets(table, name, *label_range)
    codes, values = arrays.distinct(table.array(name))
    stated = classes is not None
    if classes is None:
        classes = _found_classes(table, name, values, int((codes >= 0).sum()))
    index = _class_index(table, classes)
    texts = values.to_pylist()
    found = [index.get(_class_key(text), -1) for text in texts]
    labels = arrays.spread(found, codes, np.int64(-1))
    unknown = [at < 0 and not _is_missing(text) for at, text in zip(found, texts, strict=True)]
    if any(unknown):
        raise table.cell_error(
            name,
            arrays.first(arrays.spread(unknown, codes, np.False_)),
            f"is not one of the classes ({_listed(classes)}). "
            f"Correct the label, or add it to {table.source.key('classes')}.",
        )
    table.notify_strays(name, (codes >= 0) & (labels < 0), "a label")
    if not stated:
        counts = np.bincount(labels[labels >= 0], minlength=len(classes))
        for doubt in _doubts(dict(zip(classes, counts.tolist(), strict=True))):
            table.notify(name, doubt)
    return Labels(np.maximum(labels, 0), labels >= 0, tuple(classes))


def _targets(table: Columns, name: str, low: float, high: float) -> Labels:
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise table.source.error(
            f"`label_range` is [{low}, {high}]. Give two finite numbers, the smaller first."
        )
    values = numbers(table, name)
    present = ~np.isnan(values)
    if not present.any():
        raise table.source.error(
            f"the label column {quote(name)} holds no numbers. "
            "Check `label`, or remove `label_range` if the labels are classes."
        )
    if outside := int(((values < low) | (values > high)).sum()):
        table.notify(
            name, f"has {count_of(outside, 'label')} outside `label_range`, clamped to it."
        )
    return Labels(np.where(present, np.clip(values, low, high), 0.0), present, ())


def _class_key(text: str) -> str:
    """A dot at the end does not count: the UCI Adult test file has one after each label."""
    key = category_key(text)
    return category_key(key.removesuffix(".")) or key


def _is_missing(text: str) -> bool:
    return category_key(text) in MISSING or _class_key(text) in MISSING


def _class_index(table: Columns, classes: Sequence[str]) -> dict[str, int]:
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise table.source.error(
            f"{table.source.key('classes')} has {count_of(len(classes), 'name')}. "
            f"List from 2 to {MAX_CLASSES:,}."
        )
    index: dict[str, int] = {}
    for position, each in enumerate(classes):
        earlier = index.setdefault(_class_key(each), position)
        if earlier != position:
            raise table.source.error(
                f"{table.source.key('classes')} has both {quote(classes[earlier])} and "
                f"{quote(each)}, which match the same labels. Remove one."
            )
    return index


def _found_classes(table: Columns, name: str, values: Array, filled: int) -> list[str]:
    """The classes in the file. Neither their order nor their names depend on the rows' order."""
    column, label = f"the label column {quote(name)}", table.source.key("label")
    spellings: dict[str, list[str]] = {}
    for text in values.to_pylist():
        if not _is_missing(text):
            spellings.setdefault(_class_key(text), []).append(text)
            if len(spellings) > MAX_CLASSES:
                break
    keys = sorted(spellings)
    if not keys:
        raise table.source.error(f"{column} is empty. Check {label}, or fill the column.")
    readings = read_numerals(pa.array(keys, pa.string()))
    amounts = np.where(np.isnan(readings.point), readings.comma, readings.point)
    if np.isinf(amounts).any() and readings.numeric.all():
        numbers(table, name)  # reports the line
    numeric = int(readings.numeric.sum())
    fractional = bool((amounts[np.isfinite(amounts)] % 1).any())
    if numeric > _MOST_NUMERIC_CLASSES or (fractional and numeric > max(2, filled / 2)):
        regression = table.source.advice(
            "label_range", "Set {} to [low, high] from what is publicly known, not from the data. "
        )
        raise table.source.error(
            f"{column} has many different numbers, as for a regression. {regression}"
            f"If the numbers are classes, list them in {table.source.key('classes')}."
        )
    if len(keys) > MAX_CLASSES:
        raise table.source.error(
            f"{column} has more classes than the limit of {MAX_CLASSES:,}. "
            f"Check {label}, or group the classes."
        )
    if len(keys) == 1:
        raise table.source.error(
            f"{column} has a single class, {quote(min(spellings[keys[0]]))}. "
            "Training needs rows of at least two."
        )
    if readings.numeric.all():
        return [keys[position] for position in np.argsort(amounts, kind="stable")]
    names = [min(spellings[key], key=lambda text: (len(text), text)) for key in keys]
    return [each[:-1] for each in names] if all(map(_has_end_dot, names)) else names


def _has_end_dot(text: str) -> bool:
    return len(text) > 1 and text.endswith(".") and not text.endswith("..")


def _doubts(counts: dict[str, int]) -> Iterator[str]:
    """Why some of these classes, each with its number of rows, may not be meant as classes."""
    if alike := [f"{quote(one)} and {quote(other)}" for one, other in _look_alikes(counts)]:
        yield (
            f"has classes that look alike, but count as different: "
            f"{'; '.join(alike[:_CLASSES_SHOWN])}. If they are the same, spell them the same."
        )
    blanks = [each for each in counts if _class_key(each) in PLACEHOLDERS]
    if blanks and len(counts) > 2 and not (blanks == ["-"] and "+" in counts):
        yield (
            f"has {_listed(blanks)} among its classes. If that means that there is no label, "
            "leave those cells empty."
        )
    if single := [each for each, count in counts.items() if count == 1]:
        yield (
            f"has only one row for {len(single):,} of its {len(counts):,} classes "
            f"({_listed(single)}), too few to learn from. Correct or group them."
        )


def _look_alikes(counts: dict[str, int]) -> list[tuple[str, str]]:
    """Pairs of classes: 1 and TRUE, "not spam" and "not_spam", M and Male, "yse" and "yes"."""
    if len(counts) == 2:
        return []
    names = {_class_key(each): each for each in counts}
    words = [key for key in names if key not in PLACEHOLDERS]
    truths = 2 * sum(key in TRUTH for key in words) > len(words)
    pairs: list[tuple[str, str]] = []
    seen: dict[object, str] = {}
    for key in words:
        bare = _SEPARATORS.sub("", unicodedata.normalize("NFD", key))
        pairs.append((seen.setdefault(TRUTH.get(bare, bare) if truths else bare, key), key))
    spelled = [key for key in words if key.replace(" ", "").isalpha()]
    short = [(a, b) for a in spelled if len(a) < 4 for b in spelled if b != a and b.startswith(a)]
    if 3 * len(short) >= len(words):  # one such pair among many is chance, as "cat" and "cattle"
        pairs += short
    for key in spelled:
        common = [each for each in spelled if counts[names[each]] >= 10 * counts[names[key]]]
        close = [each for each in common if sorted(each) == sorted(key)]
        pairs += [(each, key) for each in close or difflib.get_close_matches(key, common, 1, 0.75)]
    unique = dict.fromkeys((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1])
    return [(names[one], names[other]) for one, other in unique]


def _listed(classes: Sequence[str]) -> str:
    shown = ", ".join(quote(each) for each in classes[:_CLASSES_SHOWN])
    return shown + ", ..." * (len(classes) > _CLASSES_SHOWN)
