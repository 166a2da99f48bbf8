"""From the types that Python users pass to those of a config file. It imports nothing heavy."""

import datetime
import os
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from enum import Enum
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from dpzv.config import SERVER
from dpzv.config.loading import key_parts
from dpzv.errors import InputError

_COLUMN_LISTS = ("use", "drop", "header", "text")
_MOST_ITEMS = 1_000_000
_DEEPEST = 16


def path(value: Any, argument: str, example: str) -> Path:
    text = os.fsdecode(value) if isinstance(value, str | bytes | os.PathLike) else None
    if text is None or "\0" in text:
        raise _wrong(argument, "a path", f'{argument}="{example}"', value)
    return Path(text)


def by_party(value: Any, argument: str) -> dict[str, Any]:
    example = f'{argument}={{"bank": bank, "telecom": "telecom.csv"}}'
    if not isinstance(value, Mapping):
        raise _wrong(argument, "a mapping from each party's name to its table", example, value)
    return _by_text(value, argument)


def modules(value: Any) -> dict[str, Any]:
    """A party given None keeps its built-in module."""
    from torch import nn

    example = 'modules={"bank": encoder, "server": head}'
    if value is None or (isinstance(value, list | tuple) and not value):
        return {}
    if not isinstance(value, Mapping | nn.ModuleDict):
        raise _wrong("modules", "a mapping from a party's name to its module", example, value)
    given = {party: each for party, each in _by_text(value, "modules").items() if each is not None}
    for party, each in given.items():
        if not (callable(each) or isinstance(each, str)):
            expected = "a torch.nn.Module or a factory(inputs, outputs)"
            raise _wrong(f"modules[{party!r}]", expected, example, each)
    return given


def column(value: Any, argument: str) -> str:
    """A column's name as text. A tuple names a column of a MultiIndex."""
    parts = value if isinstance(value, tuple) else (value,)
    if not all(
        isinstance(part, str | Real | datetime.date | Enum) or _is_scalar(part) for part in parts
    ):
        example = f'{argument}="customer"' if argument == "id" else f'{argument}="outcome"'
        raise _wrong(argument, "the name of a column, not its values", example, value)
    return " ".join(map(_text, parts))


def id_columns(value: Any, sources: Mapping[str, Any]) -> dict[str, str | list[str]]:
    """Each party's ID column or columns. A mapping may leave out those that call it "id"."""
    given = _by_text(value, "id") if isinstance(value, Mapping) else dict.fromkeys(sources, value)
    require_parties(given, sources, "id")
    found: dict[str, str | list[str]] = {}
    for party, source in sources.items():
        names = given.get(party, "id")
        several = isinstance(names, list | tuple | range) or (
            getattr(names, "ndim", 0) == 1 and not hasattr(names, "iloc")
        )
        if isinstance(names, tuple) and names in list(getattr(source, "columns", ())):
            several = False
        if isinstance(names, Set):  # parties must list them in one order
            names, several = sorted(names, key=str), True
        found[party] = [column(name, "id") for name in names] if several else column(names, "id")
    return found


def require_parties(given: Iterable[str], parties: Iterable[str], argument: str) -> None:
    for name in set(given) - set(parties):
        raise InputError(
            f"{argument}: {name!r} is not a party. The parties are {', '.join(parties)}."
        )


def settings(value: Any) -> dict[str, Any]:
    """Dotted keys, or nested mappings, to plain values."""
    example = 'settings={"train.epochs": 5}'
    if value is None or (isinstance(value, list | tuple) and not value):
        return {}
    if not isinstance(value, Mapping):
        raise _wrong("settings", "a mapping from config keys to values", example, value)
    for key in value:
        if not isinstance(key, str):
            raise _wrong("a key of settings", "text", example, key)
    return {_text(key): plain(each, *key_parts(_text(key))) for key, each in value.items()}


def plain(value: Any, *key: str) -> Any:
    """`value` as TOML would hold it under `key`. What has no such form is left for the schema."""
    if len(key) > _DEEPEST:
        raise InputError(f"settings: {key[0]} is nested too deeply, or contains itself")
    # A party's own keys. Under `columns`, any of these words may be a column's name.
    own = key[-1] if key[:-1] == (SERVER,) or (key[0] == "clients" and len(key) == 3) else None
    if value is None:
        return None
    if isinstance(value, Mapping) or (own == "class_weights" and hasattr(value, "iloc")):
        named = _by_text(value, ".".join(key))
        return {name: plain(each, *key, name) for name, each in named.items()}
    if own == "class_weights":
        example = 'settings={"server.class_weights": {0: 1, 1: 3}}'
        raise _wrong("server.class_weights", "a mapping from class to weight", example, value)
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    several = several and not _is_scalar(value)
    if own == "label" or (own == "id" and not several):
        return column(value, own)
    if own in _COLUMN_LISTS or own == "id":
        return [column_name(name) for name in (_items(value, key) if several else [value])]
    if several and key[-1] in ("classes", "categories"):
        # These are names, and a float32 0.1 is "0.1" only through its own shortest text.
        items = _items(value, key)
        return [str(each) if isinstance(each, Real) else _scalar(each) for each in items]
    if several:
        return [plain(each, *key, "") for each in _items(value, key)]
    return _scalar(value)


def _items(values: Any, key: tuple[str, ...]) -> list[Any]:
    items = list(islice(values, _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise InputError(f"settings: {'.'.join(key)} has more than {_MOST_ITEMS:,} items")
    if type(values) in (set, frozenset):  # their order differs between processes
        items.sort(key=lambda item: (0, item) if isinstance(item, Real) else (1, str(item)))
    return items


def _is_scalar(value: Any) -> bool:
    """Of NumPy or PyTorch."""
    return getattr(value, "ndim", None) == 0 and hasattr(value, "item")


def _scalar(value: Any) -> Any:
    if isinstance(value, Enum):
        value = value.value
    if _is_scalar(value):
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | Decimal):
        return float(value)
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, str | datetime.date) or type(value).__name__ == "device":
        return str(value).removesuffix(" 00:00:00" * (not isinstance(value, str)))
    return value


def _text(value: Any) -> str:
    return str(value.value if isinstance(value, Enum) else value)


def column_name(label: Any) -> str:
    return " ".join(map(_text, label)) if isinstance(label, tuple) else _text(label)


def _by_text(mapping: Any, argument: str) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in mapping.items():
        if (name := column_name(key)) in named:
            raise InputError(f"{argument} has two keys that read {name!r}. Keep one.")
        named[name] = value
    return named


def _wrong(argument: str, expected: str, example: str, value: Any) -> InputError:
    return InputError(
        f"{argument} must be {expected}, as in {example} (got {type(value).__name__})"
    )
