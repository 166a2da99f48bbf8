"""From results to rows, from rows to cells with their spread, and from cells to winners."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from dpzv.sweeps.grid import Grid, Run, plain
from dpzv.sweeps.kinds import Kind, Row

RUNS_FOLDER = "runs"
LOWER_IS_BETTER = ("rmse", "mae", "log_loss", "perplexity", "calibration_error")
_FACTS = ("method", "dataset", "model", "epsilon_asked", "protects", "metric", "shared_process")


def describe_run(kind: Kind, run: Run, findings: Row | None) -> Row:
    row: Row = {
        "name": run.name,
        "cell": run.cell,
        "folder": f"{RUNS_FOLDER}/{run.name}",
        "seed": run.seed,
        "status": "pending" if findings is None else "finished",
        "error": None,
        **dict.fromkeys(_FACTS),
        "verdict": None,
        "figures": {},
    }
    return row | (plain(kind.facts(run.config)) if run.config else {}) | (findings or {})


def summarise(grid: Grid, rows: Sequence[Row]) -> dict[str, Any]:
    """`sweep.json`, but for what the runs have spent. `rows` is in the order of `grid.runs`."""
    members: dict[str, tuple[Run, list[Row]]] = {}
    for run, row in zip(grid.runs, rows, strict=True):
        members.setdefault(run.cell, (run, []))[1].append(row)
    cells = [_cell(run, its_rows) for run, its_rows in members.values()]
    return {
        "kind": grid.kind.family,
        "audited": grid.audited,
        "base": grid.base,
        "keys": grid.keys,
        "counts": _counts(rows),
        "cells": cells,
        "selection": {"per": grid.per, "head": grid.winners.head},
        "winners": _winners(grid, cells),
        "runs": rows,
    }


def _counts(rows: Sequence[Row]) -> dict[str, int]:
    return {s: sum(row["status"] == s for row in rows) for s in ("finished", "failed", "pending")}


def _cell(run: Run, rows: Sequence[Row]) -> Row:
    finished = [row for row in rows if row["status"] == "finished"]
    values: dict[str, list[float]] = {}
    for row in finished:
        for name, value in row["figures"].items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {
        "name": run.cell,
        "settings": run.settings,
        "stated": run.stated,
        "seeds": [row["seed"] for row in rows],
        "counts": _counts(rows),
        **{fact: (finished or rows)[0][fact] for fact in _FACTS},
        "overclaims": any(map(_overclaims, finished)),
        "figures": {name: spread(found) for name, found in values.items()},
    }


def _overclaims(row: Row) -> bool:
    """Whether the run is less private than its config's `privacy.epsilon` suggests."""
    true = row["figures"]["epsilon"]
    return (math.inf if true is None else float(true)) > float(row["epsilon_asked"]) * 1.001


def spread(values: Sequence[float]) -> dict[str, float | None]:
    return {
        "mean": float(statistics.mean(values)),
        "std": statistics.stdev(values) if len(values) > 1 else None,
        "min": min(values),
        "max": max(values),
        "count": len(values),
    }


def _winners(grid: Grid, cells: Sequence[Row]) -> list[Row]:
    groups: dict[str, list[Row]] = {}
    for cell in cells:
        if cell["counts"]["finished"] and cell["metric"]:
            groups.setdefault(repr([cell["settings"][key] for key in grid.per]), []).append(cell)
    return [_winner(grid, group) for group in groups.values()]


def _winner(grid: Grid, cells: Sequence[Row]) -> Row:
    """The best mean on validation rows. Of equals, the first in the spec."""
    metric = grid.winners.metric or cells[0]["metric"]
    figure = f"validation{'_refit' * (grid.winners.head == 'refit')}_{metric}"
    scored = [cell for cell in cells if figure in cell["figures"]]
    # A cell that spends more than its ε would beat those that keep to it, and for that reason.
    kept = {cell["epsilon_asked"] for cell in scored if not cell["overclaims"]}
    rivals = [cell for cell in scored if not (cell["overclaims"] and cell["epsilon_asked"] in kept)]
    sign = 1 if metric in LOWER_IS_BETTER else -1
    best = min(rivals, key=lambda cell: sign * cell["figures"][figure]["mean"], default=None)
    reason = None
    if not any(name.startswith("validation") for cell in cells for name in cell["figures"]):
        reason = "there are no validation rows, and test rows never pick one"
    elif best is None:
        reason = f"the validation rows give no {metric}"
    return {
        "for": {key: cells[0]["settings"][key] for key in grid.per},
        "cell": best and best["name"],
        "metric": metric,
        "candidates": len(rivals),
        "barred": len(scored) - len(rivals),
        "reason": reason,
    }
