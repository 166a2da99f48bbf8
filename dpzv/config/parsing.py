"""TOML text to a tree, within limits that keep the parser and its callers quick."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpzv.errors import InputError

MOST_MEGABYTES = 8
MOST_LEVELS = 32
_MOST_DIGITS = 1000
_LARGEST = 10**_MOST_DIGITS

# Each may lack its end, so that no match fails and the search stays linear.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?<![\w-])(?:[\w-]++[ \t]*+\.[ \t]*+){{{MOST_LEVELS}}}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_MEGABYTES * 10**6 + 1)
        if len(content) > MOST_MEGABYTES * 10**6:
            raise InputError(f"{path} is over {MOST_MEGABYTES} MB, which is too large for a config")
        wide = content[:2] in (b"\xff\xfe", b"\xfe\xff")
        return parse_toml(content.decode("utf-16" if wide else "utf-8-sig"), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error!s:.300}") from error


def parse_toml(text: str, origin: str) -> dict[str, Any]:
    """Raises `TOMLDecodeError` for what is not TOML, and `InputError` beyond the limits."""
    # The parser's time and memory grow with the square of a dotted key's length.
    if _LONG_KEY.search(_STRING_OR_COMMENT.sub("x", text)):
        raise _too_deep(origin)
    try:
        tree = tomllib.loads(text)
    except RecursionError:
        raise _too_deep(origin) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # Python's own limit on digits
        raise _too_long(origin) from None
    require_limits(tree, origin)
    return tree


def require_limits(value: object, origin: str, level: int = 0) -> None:
    """`level` is the number of tables and lists that `value` lies in."""
    if level > MOST_LEVELS:
        raise _too_deep(origin)
    if isinstance(value, int) and abs(value) >= _LARGEST:
        raise _too_long(origin)
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            require_limits(inner, origin, level + 1)


def key_parts(key: str) -> list[str]:
    """A dotted key, whose parts may be quoted as in TOML."""
    origin = f"the key {key!r:.60}"
    try:
        tree: Any = parse_toml(f"{key} = 0", origin)
    except tomllib.TOMLDecodeError:
        require_limits(None, origin, key.count(".") + 1)
        return key.split(".")
    parts = []
    while isinstance(tree, dict) and len(tree) == 1:
        ((part, tree),) = tree.items()
        parts.append(part)
    return parts or [key]


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin} nests tables or lists more than {MOST_LEVELS} levels deep")


def _too_long(origin: str) -> InputError:
    return InputError(f"{origin} holds a number of more than {_MOST_DIGITS:,} digits")
