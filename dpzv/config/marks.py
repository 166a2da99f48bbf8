"""What a key's annotation can say about it. An unmarked key is a party's own, and stays fixed."""

from collections.abc import Iterator, Mapping
from enum import Enum, auto

from pydantic import BaseModel
from pydantic.fields import FieldInfo


class Mark(Enum):
    SHARED = auto()
    SHARED_IF_CHANGED = auto()
    OFFERED = auto()
    FREE = auto()


# A client and the server must agree on it. Every peer of protocol 1 expects exactly these keys.
SHARED = Mark.SHARED
# The same for a later key, which is sent only when it is not at its default.
SHARED_IF_CHANGED = Mark.SHARED_IF_CHANGED
# A Flower client without a config takes it from the server. For numbers and fixed choices only:
# never for what a client reads, how it shows its IDs, or how much it reveals.
OFFERED = Mark.OFFERED
# It may change when a run resumes: where files lie, and how processes run.
FREE = Mark.FREE


def fields(section: object, prefix: str = "") -> Iterator[tuple[str, FieldInfo, object]]:
    """Every dotted key under a section, with its field and its value."""
    if isinstance(section, Mapping):
        for name, inner in section.items():
            yield from fields(inner, f"{prefix}{name}.")
    elif isinstance(section, BaseModel):
        for name, field in type(section).model_fields.items():
            value = getattr(section, name)
            yield prefix + name, field, value
            yield from fields(value, f"{prefix}{name}.")


def marked(section: BaseModel, mark: Mark, prefix: str = "") -> list[str]:
    """The dotted keys under a section that carry the mark."""
    return [key for key, field, _ in fields(section, prefix) if mark in field.metadata]
