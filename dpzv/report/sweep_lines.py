"""Which of a sweep's cells share a plot, and which share a line."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dpzv.report.sweep_tables import constant_keys, label, scored_rows
from dpzv.report.wording import SUFFIXES, Tree

MOST_LINES = 10
_DATA_KEYS = ("data.dataset", "data.root", "data.train", "model.name")


class Problem(NamedTuple):
    """The finished cells whose scores can be compared: one data set, model and metric."""

    name: str
    metric: str
    part: str  # "test" or "validation"
    cells: list[Tree]

    def spread(self, cell: Tree, head: str) -> Tree | None:
        found: Tree | None = cell["figures"].get(f"{self.part}{SUFFIXES[head]}_{self.metric}")
        return found

    @property
    def epsilons(self) -> list[float]:
        return sorted({float(cell["epsilon_asked"]) for cell in self.cells})


def problems(sweep: Tree) -> list[Problem]:
    groups: dict[tuple[str, str], list[Tree]] = {}
    for cell in sweep["cells"]:
        if cell["counts"]["finished"] and cell["metric"]:
            groups.setdefault((problem_name(sweep, cell), cell["metric"]), []).append(cell)
    return [Problem(*key, scored_rows(cells), cells) for key, cells in groups.items()]


def problem_name(sweep: Tree, cell: Tree) -> str:
    """A cell's data and model. A path keeps only as much of its end as tells it from the others."""
    words = []
    for fact in "dataset", "model":
        if (name := cell.get(fact)) and os.path.isabs(name):
            paths = {path for other in sweep["cells"] if os.path.isabs(path := other[fact] or "")}
            name = os.path.relpath(name, os.path.commonpath(list(map(os.path.dirname, paths))))
        words.append(name)
    return ", ".join(filter(None, words))


def unsaid(sweep: Tree) -> set[str]:
    """The keys that a label within one problem need not name."""
    return {*_DATA_KEYS, *constant_keys(sweep)}


def lines(sweep: Tree, problem: Problem) -> tuple[dict[str, list[Tree]], str]:
    """Each line's cells in order of ε, and a remark if some cells had to be left out."""
    hidden = {"privacy.epsilon", *unsaid(sweep)}
    found = _lines(problem.cells, hidden)
    if len(found) <= MOST_LINES:
        return found, ""
    names = {winner["cell"] for winner in sweep["winners"]}
    winners = [cell for cell in problem.cells if cell["name"] in names]
    tuned = set(sweep["keys"]) - set(sweep["selection"]["per"])
    best = _lines(winners, hidden | tuned)
    if 0 < len(best) <= MOST_LINES:
        return best, "Only the winners on validation rows are drawn."
    first = dict(list(found.items())[:MOST_LINES])
    return first, f"Only the first {MOST_LINES} of {len(found):,} lines are drawn."


def _lines(cells: Sequence[Tree], hidden: Collection[str]) -> dict[str, list[Tree]]:
    groups: dict[str, list[Tree]] = {}
    for cell in cells:
        rest = [value for key, value in cell["settings"].items() if key not in hidden]
        groups.setdefault(repr([cell["method"], rest]), []).append(cell)
    named: dict[str, list[Tree]] = {}
    for group in groups.values():
        name = label(group[0], hidden)
        name += f" ({len(named) + 1})" * (name in named)
        named[name] = sorted(group, key=lambda cell: float(cell["epsilon_asked"]))
    return named
