"""CSV output whose text a spreadsheet will not run as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow.compute as pc

from dpzv.data.tables.arrays import Array
from dpzv.errors import InputError
from dpzv.storage import replacing

# Text that has apostrophes before the sign gets one more, so that taking one off is always right.
_FORMULA = "'*[-=+@＝＋－＠]"
_NEEDS_GUARD = re.compile(_FORMULA)
_PLAIN_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def guard(text: str) -> str:
    bare = text.replace("\0", "").lstrip()
    return f"'{bare}" if _NEEDS_GUARD.match(bare) and not _PLAIN_NUMBER.fullmatch(bare) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _NEEDS_GUARD.match(text) else text


def unguard_all(text: Array) -> Array:
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, f"^'({_FORMULA})", r"\1", max_replacements=1)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    """Write UTF-8 for its owner alone, whole or not at all. NaN becomes an empty cell."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write {path} ({error.strerror or error}). Choose another path."
        ) from error
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(guard, header))
        writer.writerows(map(_cell, row) for row in rows)


def _cell(value: str | float) -> str:
    if isinstance(value, str):
        return guard(value)
    return str(value) if value == value else ""
