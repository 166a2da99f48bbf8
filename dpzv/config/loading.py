"""From TOML and `--set` values to a checked config whose paths are absolute."""

import copy
import difflib
import os
import tomllib
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from pydantic import BaseModel, ValidationError

from dpzv.config.parsing import key_parts as key_parts
from dpzv.config.parsing import parse_toml, require_limits
from dpzv.config.parsing import read_toml as read_toml
from dpzv.config.schema import Config
from dpzv.errors import InputError

_Schema = TypeVar("_Schema", bound=BaseModel)

_MOST_PROBLEMS = 20
# "*" stands for any client's name.
_PATHS = (
    "data.root",
    "data.train",
    "data.validation",
    "data.test",
    "model.cache_dir",
    "audit.secrets_file",
    "privacy.ledger",
    "server.data",
    "server.test_data",
    "clients.*.data",
    "clients.*.test_data",
)
# Either a name on the Hugging Face Hub, or a folder.
_NAMES = ("model.name", "model.pretrained", "clients.*.pretrained", "data.hub")
_FACTORIES = ("method", "model.encoder", "model.head", "clients.*.encoder")


def load_config(path: Path, settings: Mapping[str, Any] | None = None) -> Config:
    return build_config(read_tree(path), settings, str(path))


def read_tree(path: Path) -> dict[str, Any]:
    """A config file, less the `[audit]` table that only `dpzv audit` reads."""
    tree = anchored(read_toml(path), path.parent)
    return {key: value for key, value in tree.items() if key != "audit"}


def build_config(
    tree: Mapping[str, Any], settings: Mapping[str, Any] | None = None, origin: str = "the config"
) -> Config:
    merged = overridden(tree, settings)
    if is_finetune(merged):
        raise InputError(f"{origin} is for `dpzv finetune`, and this command is for vertical runs")
    return validate(Config, merged, origin)


def is_finetune(tree: Mapping[str, Any], settings: Mapping[str, Any] | None = None) -> bool:
    """Whether a config's tree, with its overrides, is for `finetune` rather than `simulate`."""
    flat = flatten(overridden(tree, settings))
    return "model.name" in flat or flat.get("method") in ("dpzero", "mezo", "dp-sgd", "sgd")


def overridden(tree: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """`settings` maps dotted keys to values. Relative paths start at the working directory."""
    merged = copy.deepcopy(dict(tree))
    for key, value in (settings or {}).items():
        parts = key_parts(key)
        require_limits(value, f"the setting {key:.60}", len(parts))
        _assign(merged, parts, copy.deepcopy(value), key)
    return anchored(merged, Path())


def parse_settings(pairs: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE texts. A value that is not TOML is a string."""
    settings = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set needs KEY=VALUE, as in privacy.epsilon=2, not {pair!r:.80}")
        try:
            settings[key.strip()] = parse_toml(f"value = {text}", f"--set {key:.60}")["value"]
        except tomllib.TOMLDecodeError:
            settings[key.strip()] = text
    return settings


def to_toml(config: BaseModel) -> str:
    """Every key that has a value, defaults included."""
    tree = config.model_dump(exclude_none=True)
    return tomli_w.dumps({key: value for key, value in tree.items() if value != {}})


def validate(schema: type[_Schema], tree: Mapping[str, Any], origin: str) -> _Schema:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        lines = [_explain(schema, problem) for problem in error.errors()[:_MOST_PROBLEMS]]
        if (more := error.error_count() - len(lines)) > 0:
            lines.append(f"and {more:,} more problems")
        raise InputError(f"{origin}: " + "\n".join(lines)) from None


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables to dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def anchored(tree: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Make the tree's paths absolute in place, and those of what lies in `folder`."""
    for pattern in _PATHS:
        for table, key in _places(tree, pattern.split(".")):
            table[key] = os.path.abspath(folder / os.path.expanduser(table[key]))
    for pattern in _NAMES:
        for table, key in _places(tree, pattern.split(".")):
            path = folder / os.path.expanduser(table[key])
            if table[key] and (os.path.isdir(path) or str(table[key]).startswith((".", "~"))):
                table[key] = os.path.abspath(path)
    for pattern in _FACTORIES:
        for table, key in _places(tree, pattern.split(".")):
            module, _, factory = str(table[key]).rpartition(":")
            file = folder / (module if module.endswith(".py") else f"{module}.py")
            if module and (module.endswith(".py") or os.path.isfile(file)):
                table[key] = f"{os.path.abspath(file)}:{factory}"
    return tree


def _places(table: Any, parts: list[str]) -> Iterator[tuple[dict[str, Any], str]]:
    if not isinstance(table, dict):
        return
    for key in table if parts[0] == "*" else table.keys() & {parts[0]}:
        if len(parts) > 1:
            yield from _places(table[key], parts[1:])
        elif isinstance(table[key], str | os.PathLike):
            if "\0" in str(table[key]):
                raise InputError(f"{key} = {table[key]!r:.80} holds a NUL, as no path or name can")
            yield table, key


def _assign(tree: Any, parts: list[str], value: Any, key: str) -> None:
    for part in parts[:-1]:
        tree = tree.setdefault(part, {})
        if not isinstance(tree, dict):
            raise InputError(f"cannot set {key}: {part!r} is a value, not a section")
    section = isinstance(tree.get(parts[-1]), dict) and parts[-1] not in (
        "label_words",
        "threshold",
    )
    if isinstance(value, Mapping) and section:
        for inner, its_value in value.items():
            _assign(tree[parts[-1]], [inner], its_value, key)
    else:
        tree[parts[-1]] = value


def _explain(schema: type[BaseModel], problem: Any) -> str:
    place = [str(part)[:100] for part in problem["loc"]]
    key = ".".join(place)
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key!r}. Did you mean {_nearest(schema, place)!r}?"
    if problem["type"] == "missing":
        return f"{key} is not set"
    if problem["type"] == "model_type":
        return f"{key} must be a section of keys (got {problem['input']!r:.80})"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if isinstance(problem["input"], dict):
        return f"{key}: {reason}" if key else reason
    return f"{key} {reason} (got {problem['input']!r:.80})"


def _nearest(schema: type[BaseModel], place: list[str]) -> str:
    """The known key most like a wrong one, which may be misspelt or in the wrong section."""

    def likeness(known: list[str]) -> float:
        name = difflib.SequenceMatcher(None, known[-1], place[-1].lower()).ratio()
        initials = "".join(word[0] for word in known[-1].split("_")) == place[-1]
        return max(name, initials) + 0.25 * (known[:-1] == place[:-1])

    return ".".join(max(_keys(schema, [], place), key=likeness))


def _keys(schema: type[BaseModel], prefix: list[str], near: list[str]) -> Iterator[list[str]]:
    for name, field in schema.model_fields.items():
        key, inner = [*prefix, name], field.annotation
        yield key
        if typing.get_origin(inner) is dict:
            named = near[: len(key)] == key and len(near) > len(key)
            key, inner = [*key, near[len(key)] if named else "NAME"], typing.get_args(inner)[1]
        if isinstance(inner, type) and issubclass(inner, BaseModel):
            yield from _keys(inner, key, near)
