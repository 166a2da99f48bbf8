"""What a user may state about a file that is ambiguous."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Dialect:
    """Each field is a key of the party's config section. None means: detect it."""

    header: tuple[str, ...] | None = None  # column names, for a file without a header row
    encoding: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    sheet: str | None = None
