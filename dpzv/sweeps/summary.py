"""From runs to cells with their spread, their winners, the privacy spent, and two CSV files."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dpzv.data.tables import write_csv
from dpzv.errors import InputError
from dpzv.runs.sweep_results import (
    LOWER_IS_BETTER,
    Cell,
    Composed,
    Counts,
    Facts,
    Number,
    Selection,
    Spent,
    Spread,
    Sweep,
    SweepRun,
    Winner,
)
from dpzv.sweeps.commands import Command, Cost
from dpzv.sweeps.grid import Grid, Trial

CSV_FILES = ("runs.csv", "summary.csv")


def summarise(name: str, grid: Grid, runs: Sequence[SweepRun], begun: Sequence[Path]) -> Sweep:
    """`runs` are in the order of `grid.trials`, and `begun` are the folders that cost privacy."""
    members: dict[str, tuple[Trial, list[SweepRun]]] = {}
    for trial, run in zip(grid.trials, runs, strict=True):
        members.setdefault(trial.cell, (trial, []))[1].append(run)
    cells = [_cell(trial, its_runs) for trial, its_runs in members.values()]
    return Sweep(
        name=name,
        kind=grid.command.family,
        audited=grid.audited,
        base=grid.base,
        keys=grid.keys,
        counts=_counts(runs),
        cells=cells,
        selection=Selection(per=grid.per, head=grid.winners.head),
        winners=_winners(grid, cells),
        runs=list(runs),
        spent=_spent(grid.command, begun),
    )


def _counts(runs: Sequence[SweepRun]) -> Counts:
    return Counts(**{s: sum(run.status == s for run in runs) for s in Counts.model_fields})


def _cell(trial: Trial, runs: Sequence[SweepRun]) -> Cell:
    finished = [run for run in runs if run.status == "finished"]
    values: dict[str, list[Number]] = {}
    for run in finished:
        for name, value in run.figures.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return Cell(
        **(finished or runs)[0].model_dump(include=set(Facts.model_fields), exclude_unset=True),
        name=trial.cell,
        settings=trial.settings,
        stated=trial.stated,
        seeds=[run.seed for run in runs],
        counts=_counts(runs),
        overclaims=any(map(_overclaims, finished)),
        figures={name: Spread.over(found) for name, found in values.items()},
    )


def _overclaims(run: SweepRun) -> bool:
    """Whether the run is less private than its config's `privacy.epsilon` suggests."""
    true = run.figures["epsilon"]
    return (math.inf if true is None else true) > run.target_epsilon * 1.001


def _winners(grid: Grid, cells: Sequence[Cell]) -> list[Winner]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.counts.finished and cell.metric:
            groups.setdefault(repr([cell.settings[key] for key in grid.per]), []).append(cell)
    return [_winner(grid, group) for group in groups.values()]


def _winner(grid: Grid, cells: Sequence[Cell]) -> Winner:
    """The best mean on validation rows. Of equals, the first in the spec."""
    metric = grid.winners.metric or cells[0].metric
    figure = f"validation{'_refit' * (grid.winners.head == 'refit')}_{metric}"
    scored = [cell for cell in cells if figure in cell.figures]
    # A cell that spends more than its ε would beat those that keep to it, and for that reason.
    kept = {cell.epsilon_asked for cell in scored if not cell.overclaims}
    rivals = [cell for cell in scored if not (cell.overclaims and cell.epsilon_asked in kept)]
    sign = 1 if metric in LOWER_IS_BETTER else -1
    best = min(rivals, key=lambda cell: sign * cell.figures[figure].mean, default=None)
    reason = None
    if not any(name.startswith("validation") for cell in cells for name in cell.figures):
        reason = "there are no validation rows, and test rows never pick one"
    elif best is None:
        reason = f"the validation rows give no {metric}"
    return Winner.model_validate(
        {
            "for": {key: cells[0].settings[key] for key in grid.per},
            "cell": best and best.name,
            "metric": metric,
            "candidates": len(rivals),
            "barred": len(scored) - len(rivals),
            "reason": reason,
        }
    )


def _spent(command: Command, folders: Sequence[Path]) -> Spent:
    """Basic composition. Runs are summed only with those of the same neighbouring relation."""
    groups: dict[str, list[Cost]] = {}
    for folder in folders:
        if cost := _cost(command, folder):
            groups.setdefault(cost.neighbours, []).append(cost)
    sums = {relation: _compose(costs) for relation, costs in groups.items()}
    unbounded, mixed = len(folders) - sum(map(len, groups.values())), len(sums) > 1
    lines = ["Tuning spends privacy that a single run's ε does not count."]
    for relation, part in sums.items():
        runs = "1 private run" if part.runs == 1 else f"{part.runs:,} private runs"
        lines.append(
            f"Summed over {runs} begun here, ε = {part.epsilon:.4g} and "
            f"δ = {part.delta:.3g}, under {relation}."
        )
    if mixed:
        lines.append("These sums are for different neighbouring relations, and cannot be added.")
    if unbounded:
        lines.append(
            f"No ε holds for the sweep as a whole, since none is known to hold for {unbounded:,} "
            f"of its {len(folders):,} runs."
        )
    lines.append(
        "Winners are picked on validation metrics that have no noise, so no ε covers that choice."
    )
    total = next(iter(sums.values()), _compose([]))
    epsilon, delta = (None, None) if mixed else (total.epsilon, total.delta)
    return Spent(
        runs=len(folders),
        runs_not_private=unbounded,
        epsilon=None if unbounded else epsilon,
        delta=None if unbounded else delta,
        epsilon_of_private_runs=epsilon,
        delta_of_private_runs=delta,
        by_neighbours=sums,
        statement=lines,
    )


def _compose(costs: Sequence[Cost]) -> Composed:
    return Composed(
        runs=len(costs),
        epsilon=math.fsum(cost.epsilon for cost in costs),
        delta=math.fsum(cost.delta for cost in costs),
    )


def _cost(command: Command, folder: Path) -> Cost | None:
    """A run that cannot be read has no bound."""
    try:
        return command.cost(folder)
    except (InputError, LookupError, TypeError, ValueError):
        return None


def write_csv_files(sweep: Sweep, out: Path) -> None:
    """`runs.csv` has a row for each run, and `summary.csv` one for each cell."""
    for name, rows in zip(CSV_FILES, (run_rows(sweep), cell_rows(sweep)), strict=True):
        _write_rows(out / name, rows)


def run_rows(sweep: Sweep) -> list[dict[str, Any]]:
    settings = {cell.name: cell.settings for cell in sweep.cells}
    return [
        {"cell": run.cell, **settings[run.cell]}
        | {"seed": run.seed, "status": run.status, "error": run.error, "folder": run.folder}
        | _listed_facts(run)
        | ({"verdict": run.verdict} if sweep.audited else {})
        | run.figures
        for run in sweep.runs
    ]


def cell_rows(sweep: Sweep) -> list[dict[str, Any]]:
    winners = {winner.cell for winner in sweep.winners}
    return [
        {"cell": cell.name, **cell.settings, **cell.counts.as_dict()}
        | {"winner": cell.name in winners}
        | _listed_facts(cell)
        | {
            f"{name}_{statistic}": value
            for name, spread in cell.figures.items()
            for statistic, value in spread.as_dict().items()
        }
        for cell in sweep.cells
    ]


def _listed_facts(facts: Facts) -> dict[str, Any]:
    listed = {"protects", "holds_against", "shared_process"}
    return facts.model_dump(include=listed, exclude_unset=True)


def _write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    header = list(dict.fromkeys(name for row in rows for name in row))
    write_csv(path, header, ([_csv_value(row.get(name)) for name in header] for row in rows))


def _csv_value(value: Any) -> str | float:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value
