"""Files that are not tables: plain text with one record a line, and JSON."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas

from dpzv.data.tables import Table
from dpzv.data.tables.decoding import open_text
from dpzv.data.tables.grid import Source
from dpzv.data.tables.reader import read_records
from dpzv.text import quote

_KINDS = {list: "an array", str: "a string", bool: "true or false", type(None): "null"}


def read_lines(source: Source, path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    try:
        with open_text(source, path, encoding) as file:
            lines = {number: line.strip() for number, line in enumerate(file, 1) if line.strip()}
    except OSError as error:
        raise source.error(f"the file cannot be read ({error.strerror})") from error
    if not lines:
        raise source.error("the file has no text. Give one record a line.")
    return lines


def read_json(source: Source, path: Path, encoding: str | None) -> tuple[Table, dict[str, bool]]:
    """One object a line, or one array of objects.

    Keys that hold lists or objects are left out of the table. They come beside it, each with
    whether it looks like a conversation.
    """
    numbers, records, nested = [], [], dict[str, bool]()
    for number, record in _values(source, read_lines(source, path, encoding)):
        if not isinstance(record, dict):
            kind = _KINDS.get(type(record), "a number")
            raise source.error(
                f'this is not a JSON object, but {kind}. Write a record as {{"text": "..."}}.',
                number,
            )
        cells = {}
        for key, cell in record.items():
            _require_whole(source, number, key, key)
            if isinstance(cell, list | dict):
                turns = isinstance(cell, list) and any(isinstance(turn, dict) for turn in cell)
                nested[key] = nested.get(key, False) or turns
            elif cell is not None and not (isinstance(cell, float) and math.isnan(cell)):
                cells[key] = str(cell)
                _require_whole(source, number, key, cells[key])
            else:
                cells[key] = ""
        numbers.append(number)
        records.append({key: cell or None for key, cell in cells.items()})
    frame = pandas.DataFrame(records, dtype=object).drop(columns=list(nested), errors="ignore")
    if frame.empty:
        raise source.error(nested_problem(nested) if nested else "the file has no records.")
    unit = source.unit
    table = read_records(source, frame, numbers)
    source.unit = unit
    return table, nested


def nested_problem(keys: dict[str, bool]) -> str:
    return (
        "lists and objects cannot be read as text, and stand under "
        f"{', '.join(map(quote, sorted(keys)[:8]))}. Join each record into one string."
    )


def _values(source: Source, lines: dict[int, str]) -> Iterator[tuple[int, Any]]:
    """Each value beside its line or, in an array, its place."""
    first, *_ = lines.values()
    if first.startswith("["):
        whole = "\n".join(lines.get(number, "") for number in range(1, max(lines) + 1))
        array = _parsed(source, whole, 1)
        source.unit = "record"
        yield from enumerate(array, 1)
    else:
        yield from ((number, _parsed(source, line, number)) for number, line in lines.items())


def _parsed(source: Source, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise source.error(
            f"this is not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno}). "
            "Give one whole object a line, or one array of objects.",
            line + error.lineno - 1,
        ) from error
    except RecursionError as error:
        raise source.error("this JSON is nested too deeply.", line) from error
    except ValueError as error:
        raise source.error("a number here has too many digits. Put it in quotes.", line) from error


def _require_whole(source: Source, number: int, key: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise source.error(
            f"{quote(key)} holds \\u{ord(text[error.start]):04x}, which is half of a character "
            "such as an emoji. The text was probably cut there. Remove it.",
            number,
        ) from error
