"""A sweep's spec: its keys, and the combinations of settings that it asks for."""

import difflib
import itertools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from dpzv.config.loading import key_parts, read_toml, validate
from dpzv.config.schema import Section
from dpzv.errors import InputError

Settings = dict[str, Any]  # by dotted key

# In a grid, these tables are values: each replaces the base config's, and is not merged with it.
WHOLE_TABLES = ("prompt.label_words",)

_MOST_RUNS = 100_000
_BARE = re.compile(r"[A-Za-z0-9_-]+")


class Winners(Section):
    per: list[str] | None = None
    head: Literal["private", "refit"] = "private"
    metric: (
        Literal[
            "accuracy",
            "auc",
            "pr_auc",
            "log_loss",
            "calibration_error",
            "rmse",
            "mae",
            "r2",
            "perplexity",
        ]
        | None
    ) = None
    tolerance: Annotated[float, Field(ge=0, le=1)] = 0.1

    def problem_keys(self, gridded: list[str], usual: list[str], origin: Path) -> list[str]:
        """The keys whose values each get a winner of their own."""
        if self.per is None:
            return usual
        for key in self.per:
            if key not in gridded:
                nearest = difflib.get_close_matches(key, gridded, 1, 0)
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                raise InputError(f"{origin}: winners.per names {key!r}, which no grid sets.{hint}")
        return self.per


class Spec(Section):
    config: str
    command: Literal["simulate", "finetune", "audit"] | None = None
    shared_process: bool = False
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(min_length=1)] | None = None
    set: dict[str, Any] = Field(default_factory=dict)
    grid: Any = Field(default_factory=dict)  # checked in `combinations`, for plainer errors
    winners: Winners = Winners()


def read_spec(path: Path) -> Spec:
    tree = read_toml(path)
    if "config" not in tree and tree.keys() & {"method", "model", "data", "server"}:
        raise InputError(
            f'{path} is a config, not a spec. A spec has config = "{path.name}", and a [grid].'
        )
    return validate(Spec, tree, str(path))


def combinations(spec: Spec, origin: Path) -> Iterator[Settings]:
    """Every grid's settings in the spec's order, with `seed` wherever the spec gives one."""
    grids = spec.grid if isinstance(spec.grid, list) else [spec.grid]
    if not grids or not all(isinstance(grid, dict) for grid in grids):
        raise InputError(f"{origin}: grid must be a [grid] table, or several [[grid]] tables")
    for grid in grids:
        axes = dotted(grid)
        for key, values in axes.items():
            if not isinstance(values, list) or not values:
                raise InputError(
                    f"{origin}: grid key {key!r} needs a list of at least one value "
                    f"(got {values!r:.80}). A fixed setting can go under [set]."
                )
        if seeds := axes.pop("seed", spec.seeds):
            axes["seed"] = seeds
        if (count := math.prod(map(len, axes.values()))) > _MOST_RUNS:
            raise InputError(f"{origin}: a grid has {count:,} runs, and the most is {_MOST_RUNS:,}")
        for values in itertools.product(*axes.values()):
            yield dotted(dict(zip(axes, values, strict=True)), WHOLE_TABLES)


def dotted(table: Mapping[str, Any], whole: Collection[str] = ()) -> Settings:
    """One spelling for each key, whether it was nested, or dotted within quotes."""

    def leaves(parts: list[str], value: Any) -> Iterator[tuple[list[str], Any]]:
        if not isinstance(value, Mapping) or ".".join(parts) in whole:
            yield parts, value
            return
        for inner, its_value in value.items():
            yield from leaves([*parts, inner], its_value)

    flat: Settings = {}
    for outer, tree in table.items():
        for parts, value in leaves(key_parts(outer), tree):
            key = ".".join(
                part if _BARE.fullmatch(part) else json.dumps(part, ensure_ascii=False)
                for part in parts
            )
            if key in flat:
                raise InputError(f"{key} is given twice in one table. Keep one.")
            flat[key] = value
    return flat


def nested(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key_parts(key)
        table = tree
        for section in sections:
            table = table.setdefault(section, {})
            if not isinstance(table, dict):
                raise InputError(f"cannot set {key}: {section!r} is a value, not a section")
        table[name] = dict(value) if isinstance(value, Mapping) else value
    return tree


def plain(value: Any) -> Any:
    """A TOML value as JSON holds it: `inf` and dates become text, and 1.0 becomes 1."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 1e15 else value
    return value if value is None or isinstance(value, str | int) else str(value)
