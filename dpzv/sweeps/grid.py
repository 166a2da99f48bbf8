"""From a spec to its trials, each with a checked config and a lasting name. Nothing runs here."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dpzv.config.loading import anchored, key_parts, read_toml
from dpzv.errors import InputError
from dpzv.sweeps.commands import ORIGIN, Command, choose_command
from dpzv.sweeps.spec import (
    WHOLE_TABLES,
    Settings,
    Spec,
    Winners,
    combinations,
    dotted,
    nested,
    plain,
    read_spec,
)

_LONGEST_SLUG = 100
# Building a config may change what a grid gave for these.
_SETTLED = ("privacy.epsilon", *WHOLE_TABLES)
_SEALED = "sealed."  # an open method drops these keys
# Sweeps that were stored under these defaults left them out of their runs' names.
_FORMER_DEFAULTS = {"train.codec": "fp16", "train.direction_shape": "unit"}
_UNKNOWN_KEY = re.compile(rf"^(?:{ORIGIN}: )?(unknown key .*)$", re.MULTILINE)


@dataclass(frozen=True)
class Trial:
    """One cell under one seed."""

    name: str
    cell: str
    seed: Any
    stated: list[str]  # the keys that its own grid sets
    settings: Settings  # its value of every key that any grid sets, fit for JSON
    config: Any  # of the grid's command, or None
    problem: str | None  # why it has no config
    # Its names from when some of its settings were defaults, with the settings that each omits.
    former_names: Mapping[str, Settings] = field(default_factory=dict)


@dataclass(frozen=True)
class Grid:
    command: Command
    audited: bool
    base: dict[str, str]  # what all runs share, as text
    keys: list[str]
    per: list[str]
    winners: Winners
    trials: list[Trial]


class _Base:
    """Later layers win: the base config, [set], a grid, --set."""

    def __init__(self, spec: Spec, origin: Path, overrides: Settings, first: Settings) -> None:
        """`first` is any one cell's settings, since a grid may be what names the model."""
        path, fixed = origin.parent / Path(spec.config).expanduser(), dotted(spec.set)
        tree = read_toml(path)
        self.command = choose_command(spec, origin, tree, fixed | first | overrides)
        # Paths are kept as written, so that a spec can move together with its files.
        shared = dotted(tree) | fixed | overrides
        shared.pop("seed", None)  # a run's name has it
        shared |= {"command": "audit"} if spec.command == "audit" else {}
        shared |= {"shared_process": True} if spec.shared_process else {}
        free = self.command.free_keys.fullmatch
        self.shared = {key: repr(plain(value)) for key, value in shared.items() if not free(key)}
        self._tree = anchored(tree, path.parent)
        self._folder, self._fixed, self._overrides = origin.parent, fixed, overrides

    def build(self, settings: Settings) -> Any:
        ours = anchored(nested(self._fixed | settings), self._folder)
        return self.command.build(self._tree, dotted(ours, settings) | self._overrides)

    def changes(self, settings: Settings, config: Any) -> Settings:
        """The settings that make a difference, so that two spellings of a cell share a name."""
        needed = dict(settings)
        for key in sorted(settings):
            fewer = {other: value for other, value in needed.items() if other != key}
            try:
                if self.build(fewer) == config:
                    needed = fewer
            except InputError:
                continue
        return needed


def expand(path: Path, settings: Mapping[str, Any]) -> Grid:
    spec, overrides = read_spec(path), dotted(settings)
    asked = list(combinations(spec, path))
    base = _Base(spec, path, overrides, asked[0])
    gridded = list(dict.fromkeys(key for each in asked for key in each if key != "seed"))
    keys = [key for key in gridded if key not in overrides]
    by_name: dict[str, Trial] = {}
    for each in asked:
        trial = _trial(base, {k: v for k, v in each.items() if k not in overrides}, keys, path)
        by_name.setdefault(trial.name, trial)
    trials = list(by_name.values())
    if not any(trial.config for trial in trials):
        raise InputError(f"{path}: no cell can run. {trials[0].problem}")
    for key in keys:
        if key.startswith(_SEALED) and not any(key in trial.stated for trial in trials):
            raise InputError(
                f'{path}: a grid sets {key}, but none of its cells has method "sealed"'
            )
    varying = [key for key in keys if len({repr(trial.settings[key]) for trial in trials}) > 1]
    usual = [key for key in base.command.problem_keys if key in varying]
    per = [key for key in spec.winners.problem_keys(gridded, usual, path) if key in keys]
    audited = spec.command == "audit"
    return Grid(base.command, audited, base.shared, keys, per, spec.winners, trials)


def _trial(base: _Base, asked: Settings, keys: list[str], origin: Path) -> Trial:
    stated = [key for key in asked if key != "seed"]
    try:
        config = base.build(asked)
        base.command.require_files(config)
    except InputError as error:
        if unknown := _UNKNOWN_KEY.findall(str(error)):
            raise InputError(f"{origin}: " + "\n".join(unknown)) from None
        problem, seed = str(error).removeprefix(f"{ORIGIN}: "), plain(asked.get("seed"))
        # The refused 8.0 must not take the name of the valid 8.
        cell = _name({key: asked[key] for key in stated}, repr(asked | {"seed": None}))
        values = {key: plain(asked.get(key)) for key in keys}
        return Trial(f"{cell}_seed-{_slug(repr(seed))}", cell, seed, stated, values, None, problem)
    changes = {key: value for key, value in base.changes(asked, config).items() if key != "seed"}
    cell, tree = _name(changes), config.model_dump()
    if tree["method"] != "sealed":
        stated = [key for key in stated if not key.startswith(_SEALED)]
    written = {key: asked[key] for key in stated if key not in _SETTLED}
    values = {key: plain(written[key] if key in written else _look_up(tree, key)) for key in keys}
    seed = tree["seed"]
    former = {f"{name}_seed-{seed}": omitted for name, omitted in _former_cells(changes)}
    return Trial(f"{cell}_seed-{seed}", cell, seed, stated, values, config, None, former)


def _former_cells(changes: Settings) -> Iterator[tuple[str, Settings]]:
    keys = [key for key, value in _FORMER_DEFAULTS.items() if changes.get(key) == value]
    for count in range(1, len(keys) + 1):
        for omitted in itertools.combinations(keys, count):
            kept = {key: value for key, value in changes.items() if key not in omitted}
            yield _name(kept), {key: changes[key] for key in omitted}


def _look_up(tree: Any, key: str) -> Any:
    for part in key_parts(key):
        tree = tree.get(part) if isinstance(tree, dict) else None
    return tree


def _name(settings: Settings, salt: str = "") -> str:
    """Readable as far as is safe in a path. The hash keeps apart what the slug merges."""
    pairs = sorted((key, plain(value)) for key, value in settings.items())
    slug = "_".join(_slug(f"{key_parts(key)[-1]}-{value}") for key, value in pairs) or "base"
    digest = hashlib.sha256(json.dumps([pairs, salt]).encode()).hexdigest()
    return f"{slug[:_LONGEST_SLUG]}_{digest[:10]}"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", text.lower()).strip("-.")[:40]
