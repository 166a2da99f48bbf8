"""An audit's own keys: the `[audit]` table of a config."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from dpzv.config.loading import key_parts, read_toml, validate
from dpzv.config.methods import OPEN_METHODS, is_external
from dpzv.config.schema import Count, Epsilon, Section, Width
from dpzv.errors import InputError

REPLIES, HEAD, LABELS, FEATURES = "replies", "head", "labels", "features"
_TABLE = "audit"

_Options = TypeVar("_Options", bound=Section)
_Item = TypeVar("_Item")


def _as_list(value: Any) -> Any:
    """So that `--set audit.parts=head,labels` and `--set audit.epsilons=2` need no brackets."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list) else [value]


def _methods(names: list[str]) -> list[str]:
    if not all(name in OPEN_METHODS or is_external(name) for name in names):
        raise ValueError(f'must be among {", ".join(OPEN_METHODS)}, or "module:Class"')
    return names


Several = Annotated[
    list[_Item],
    BeforeValidator(_as_list),
    Field(min_length=1),
    AfterValidator(lambda items: list(dict.fromkeys(items))),
]
Confidence = Annotated[float, Field(ge=0.5, le=0.999999)]


class Options(Section):
    """None means "derive it"."""

    parts: Several[Literal["bound", "replies", "head", "labels", "features"]] = Field(
        default=["bound", "labels", "features"]
    )
    confidence: Confidence = 0.95
    canaries: Count | None = None
    guesses: Count | None = None
    clients: Several[str] | None = None
    methods: Annotated[Several[str], AfterValidator(_methods)] | None = None
    epsilons: Several[Epsilon] | None = None
    known_labels: Annotated[int, Field(ge=4, le=2000)] = 100
    label_rows: Annotated[int, Field(ge=100, lt=2**31)] = 20_000
    most_replies: Count = 4000
    directions: Several[Width] | None = None
    widths: Several[Width] | None = None
    upload_epsilons: Several[Epsilon] | None = None
    known_rows: Annotated[int, Field(ge=4, le=2000)] = 100
    feature_rows: Annotated[int, Field(ge=100, le=20_000)] = 1600

    def asks_for(self, part: str) -> bool:
        return part in self.parts or (part in (REPLIES, HEAD) and "bound" in self.parts)

    @model_validator(mode="after")
    def _enough_canaries(self) -> Self:
        if self.canaries and self.guesses and self.guesses > self.canaries:
            raise ValueError(f"guesses is {self.guesses}, more than the {self.canaries} canaries")
        return self


def split_audit(
    path: Path, settings: Mapping[str, Any], schema: type[_Options]
) -> tuple[dict[str, Any], dict[str, Any], _Options]:
    """A config file's tree and the `--set` values without the audit's keys, and those keys."""
    tree, rest = read_toml(path), {}
    table = tree.pop(_TABLE, {})
    for key, value in settings.items():
        first, *inner = key_parts(key)
        if first != _TABLE:
            rest[key] = value
            continue
        given = {".".join(inner): value} if inner else value
        if not (isinstance(table, dict) and isinstance(given, dict)):
            raise InputError(f"cannot set {key}: {_TABLE} is a section, as in audit.parts=bound")
        table |= given
    return tree, rest, parse_options(table, schema, str(path))


def parse_options(table: Any, schema: type[_Options], origin: str) -> _Options:
    """An `[audit]` table. Errors name its keys as a config spells them."""
    options: _Options = validate(_config_of(schema), {_TABLE: table}, origin).audit
    return options


@functools.cache
def _config_of(schema: type[Section]) -> Any:
    return create_model("AuditConfig", __base__=Section, audit=(schema, ...))
