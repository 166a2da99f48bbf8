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

from dpzv.data.limits import MAX_CLASSES
from dpzv.data.tables import arrays
from dpzv.data.tables.arrays import Array, Mask
from dpzv.data.tables.number_columns import numbers, parse_numbers
from dpzv.data.tables.table import Table
from dpzv.data.tables.words import MISSING, PLACEHOLDERS, TRUTH, category_key, count_of
from dpzv.text import quote

_MOST_NUMERIC_CLASSES = 20
_CLASSES_SHOWN = 10
_INCIDENTAL = re.compile(
    r"""[\u0300-\u036f\u00ad\u200b-\u200f\u2060\ufeff"'‘’“”]"""  # accents, invisibles and quotes
    r"|(?<=[^\W\d])[ _-]+(?=\w)|^0+(?=\d)|(?<=\w)[,;:!?]+$"
)


@dataclass(frozen=True)
class LabelColumn:
    values: NDArray[Any]  # (rows,): int64 class indices or float64; 0 where no label is present
    present: Mask  # (rows,)
    classes: tuple[str, ...]  # display names; empty for regression


def read_labels(
    table: Table,
    name: str,
    classes: Sequence[str] | None,
    label_range: tuple[float, float] | None,
) -> LabelColumn:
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
    table.notify_invalid(name, (codes >= 0) & (labels < 0), "a label")
    if not stated:
        counts = np.bincount(labels[labels >= 0], minlength=len(classes))
        for warning in _class_warnings(dict(zip(classes, counts.tolist(), strict=True))):
            table.notify(name, warning)
    return LabelColumn(np.maximum(labels, 0), labels >= 0, tuple(classes))


def _targets(table: Table, name: str, low: float, high: float) -> LabelColumn:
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
    return LabelColumn(np.where(present, np.clip(values, low, high), 0.0), present, ())


def _class_key(text: str) -> str:
    """A dot at the end does not count: the UCI Adult test file has one after each label."""
    key = category_key(text)
    return category_key(key.removesuffix(".")) or key


def _is_missing(text: str) -> bool:
    return category_key(text) in MISSING or _class_key(text) in MISSING


def _class_index(table: Table, classes: Sequence[str]) -> dict[str, int]:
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


def _found_classes(table: Table, name: str, values: Array, filled: int) -> list[str]:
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
    parsed = parse_numbers(pa.array(keys, pa.string()))
    amounts = parsed.values
    if np.isinf(amounts).any() and parsed.numeric.all():
        numbers(table, name)  # reports the line
    numeric = int(parsed.numeric.sum())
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
    if parsed.numeric.all():
        return [keys[position] for position in np.argsort(amounts, kind="stable")]
    names = [min(spellings[key], key=lambda text: (len(text), text)) for key in keys]
    return [each[:-1] for each in names] if all(map(_has_end_dot, names)) else names


def _has_end_dot(text: str) -> bool:
    return len(text) > 1 and text.endswith(".") and not text.endswith("..")


def _class_warnings(counts: dict[str, int]) -> Iterator[str]:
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
    bare = {
        each: _INCIDENTAL.sub("", unicodedata.normalize("NFKD", _class_key(each)))
        for each in counts
        if _class_key(each) not in PLACEHOLDERS
    }
    truths = 2 * sum(key in TRUTH for key in bare.values()) > len(bare)
    first: dict[object, str] = {}
    pairs = [
        (first.setdefault(TRUTH.get(key, key) if truths else key, each), each)
        for each, key in bare.items()
    ]
    # Of two classes, one is no slip for the other, however alike: "fraud" and "no fraud".
    words = {key: each for each, key in bare.items() if key.isalpha() and len(counts) > 2}
    short = [(a, b) for a in words if len(a) < 4 for b in words if b != a and b.startswith(a)]
    if 3 * len(short) >= len(bare):  # one such pair among many is chance, as "cat" and "cattle"
        pairs += [(words[a], words[b]) for a, b in short]
    for key, each in words.items():
        common = [other for other in words if counts[words[other]] >= 10 * counts[each]]
        close = [other for other in common if sorted(other) == sorted(key)]
        close = close or difflib.get_close_matches(key, common, 1, 0.75)
        pairs += [(words[other], each) for other in close]
    return list(dict.fromkeys((min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]))


def _listed(classes: Sequence[str]) -> str:
    shown = ", ".join(quote(each) for each in classes[:_CLASSES_SHOWN])
    return shown + ", ..." * (len(classes) > _CLASSES_SHOWN)
