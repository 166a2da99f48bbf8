"""All that a sweep asks of the command that it repeats."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from dpzv.runs.progress import Progress

Row = dict[str, Any]
Report = Callable[[Progress], None]

ORIGIN = "the config"


class Cost(NamedTuple):
    epsilon: float
    delta: float
    neighbours: str


class Kind(Protocol):
    """A config is whatever `build` returns. It compares by value, and has `model_dump`."""

    @property
    def family(self) -> str:
        """Either "vertical" or "finetune"."""

    @property
    def free(self) -> re.Pattern[str]:
        """The keys that may change between attempts: where a sweep runs, not what it runs."""

    @property
    def problem_keys(self) -> tuple[str, ...]:
        """The keys whose values each get their own winner, unless the spec says otherwise."""

    def build(self, tree: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
        """A checked config. Errors start with `ORIGIN`."""

    def require_files(self, config: Any) -> None: ...

    def facts(self, config: Any) -> Row:
        """What is known of a run before it begins."""

    def has_begun(self, folder: Path) -> bool: ...

    def run(self, config: Any, folder: Path, report: Report) -> Row:
        """Run, or go on with the run in `folder`, and return its findings."""

    def findings(self, folder: Path) -> Row | None:
        """A finished run's `figures`, and the facts that it has settled."""

    def cost(self, folder: Path) -> Cost | None:
        """An unfinished run is charged its whole plan. None means that no ε holds."""
