"""A sweep's cells as labels and tables of plain text, for the terminal and the page alike."""

import json
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dpzv.report.wording import METRICS, MISSING, Table, counted, format_cell, score
from dpzv.runs.sweep_results import Cell, Spread, Sweep

# The models that a run scores, and what each adds to "validation" or "test" in a figure's name.
_SUFFIXES = {"private": "", "refit": "_refit", "tuned": "", "untrained": "_untrained"}
_MODELS = {"vertical": ("private", "refit"), "finetune": ("tuned", "untrained")}
# By heading: a figure and its unit.
_COSTS = {
    "vertical": {
        "bits a row": ("disclosed_bits_per_row", "count"),
        "bytes up": ("bytes_up", "bytes"),
        "bytes down": ("bytes_down", "bytes"),
        "client's peak": ("client_peak_memory_bytes", "bytes"),
        "server's peak": ("server_peak_memory_bytes", "bytes"),
        "training time": ("seconds", "seconds"),
    },
    "finetune": {
        "tuned weights": ("tuned_weights", "count"),
        "steps": ("steps", "count"),
        "peak memory": ("peak_memory_bytes", "bytes"),
        "peak CUDA memory": ("peak_cuda_bytes", "bytes"),
        "training time": ("seconds", "seconds"),
    },
}
_DATA_KEYS = ("data.dataset", "data.root", "data.train", "model.name")
_SHORT = {
    "privacy.epsilon": "ε",
    "data.dataset": "data set",
    "model.name": "model",
    "train.directions": "K",
    "privacy.accounting": "accounting",
}


class Problem(NamedTuple):
    """The finished cells whose scores can be compared: one data set, model and metric."""

    name: str
    metric: str
    part: str  # "test" or "validation"
    cells: list[Cell]

    def spread(self, cell: Cell, head: str) -> Spread | None:
        return cell.figures.get(f"{self.part}{_SUFFIXES[head]}_{self.metric}")

    @property
    def epsilons(self) -> list[float]:
        return sorted({cell.target_epsilon for cell in self.cells})


def problems(sweep: Sweep) -> list[Problem]:
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in sweep.cells:
        if cell.counts.finished and cell.metric:
            groups.setdefault((problem_name(sweep, cell), cell.metric), []).append(cell)
    return [Problem(*key, _scored_rows(cells), cells) for key, cells in groups.items()]


def problem_name(sweep: Sweep, cell: Cell) -> str:
    """A cell's data and model. A path keeps only as much of its end as tells it from the others."""
    words = []
    for fact in "dataset", "model":
        if (name := getattr(cell, fact)) and os.path.isabs(name):
            paths = set(filter(os.path.isabs, (getattr(each, fact) or "" for each in sweep.cells)))
            name = os.path.relpath(name, os.path.commonpath(list(map(os.path.dirname, paths))))
        words.append(name)
    return ", ".join(filter(None, words))


def unsaid(sweep: Sweep) -> set[str]:
    """The keys that a label within one problem need not name."""
    return {*_DATA_KEYS, *constant_keys(sweep)}


def setting(value: object) -> str:
    if value is None:
        return "default"
    if isinstance(value, dict):
        return " / ".join(f"{key}: {setting(inner)}" for key, inner in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def key_name(key: str) -> str:
    return _SHORT.get(key, key)


def label(cell: Cell, without: Collection[str] = (), otherwise: str = "the base config") -> str:
    """A cell in a few words: its method, its problem, and what else its own grid sets."""
    method = cell.method or cell.settings.get("method")
    words = [setting(method)] if method and "method" not in without else []
    problem = [key for key in ("data.dataset", "privacy.epsilon") if cell.settings.get(key)]
    for key in dict.fromkeys([*problem, *cell.stated]):
        if key != "method" and key not in without:
            value = setting(cell.settings[key])
            words.append(value if key == "data.dataset" else f"{key_name(key)} = {value}")
    return ", ".join(words) or otherwise


def constant_keys(sweep: Sweep) -> set[str]:
    """The method is not among them: a label always names it."""
    return set(sweep.keys) - {"method", *_varying(sweep, sweep.cells)}


def _scored_rows(cells: Sequence[Cell]) -> str:
    """Test rows, unless there are none."""
    tested = any(name.startswith("test") for cell in cells for name in cell.figures)
    return "test" if tested else "validation"


def _true_epsilon(cell: Cell) -> str:
    if not cell.counts.finished:
        return MISSING
    true, claimed = cell.figures.get("epsilon"), cell.mean("epsilon_claimed")
    text = "NOT private" if true is None else f"{true.max:.3g}"
    return text if claimed is None else f"{text} (claims {claimed:.3g})"


def _protects(cell: Cell) -> str:
    """Cells are compared side by side, so a weaker assumption stands beside its ε."""
    weaker = cell.holds_against not in (None, "any client")
    return (cell.protects or MISSING) + f", against {cell.holds_against}" * weaker


def scores_table(sweep: Sweep, cells: Sequence[Cell]) -> Table:
    keys, part = _varying(sweep, cells), _scored_rows(cells)
    metrics = {cell.metric for cell in cells if cell.metric}
    header = [*(map(key_name, keys) if keys else ["cell"]), "ε protects", "true ε", "seeds"]
    name = METRICS[next(iter(metrics))] if len(metrics) == 1 else "score"
    columns = _MODELS[sweep.kind] if metrics else ()
    header += [f"{part} {name}, {column}" for column in columns]
    rows = []
    for cell in cells:
        metric, done, seeds = cell.metric or "", cell.counts.finished, len(cell.seeds)
        named = f"{METRICS[metric]} " if metric and len(metrics) > 1 else ""
        rows.append(
            ([setting(cell.settings[key]) for key in keys] or [label(cell)])
            + [_protects(cell), _true_epsilon(cell)]
            + [str(done) if done == seeds else f"{done} of {seeds}"]
            + [
                named + _with_spread(cell.figures.get(f"{part}{suffix}_{metric}"), metric)
                for suffix in map(_SUFFIXES.__getitem__, columns)
            ]
        )
    return Table(header, rows, max(len(keys), 1) + 1)


def costs_table(sweep: Sweep, cells: Sequence[Cell], hidden: Collection[str]) -> Table:
    """A figure that no cell has gets no column."""
    costs = _COSTS[sweep.kind].items()
    columns = {k: v for k, v in costs if any(v[0] in cell.figures for cell in cells)}
    rows = [
        [
            label(cell, hidden),
            *(format_cell(cell.mean(name), unit) for name, unit in columns.values()),
        ]
        for cell in cells
    ]
    return Table(["cell", *columns], rows, 1)


def winners_table(sweep: Sweep) -> Table:
    """A cell that had no rival is left out, unless it is the only winner."""
    per, suffix = sweep.selection.per, _SUFFIXES[sweep.selection.head]
    cells = {cell.name: cell for cell in sweep.cells}
    rows, hidden = [], {*per, *constant_keys(sweep)}
    for winner in sweep.winners:
        if winner.cell and (winner.candidates > 1 or len(sweep.winners) == 1):
            cell, metric = cells[winner.cell], winner.metric
            spreads = (cell.figures.get(f"{p}{suffix}_{metric}") for p in ("validation", "test"))
            rows.append(
                [setting(winner.problem[key]) for key in per]
                + [label(cell, hidden, "as configured"), METRICS[metric], str(winner.candidates)]
                + [_with_spread(spread, metric) for spread in spreads]
            )
    header = [*map(key_name, per), "winner", "metric", "out of", "validation", "test"]
    return Table(header, rows, len(per) + 2)


def winners_notes(sweep: Sweep) -> list[str]:
    notes, missing = [], [w.reason for w in sweep.winners if w.cell is None]
    if len(missing) < len(sweep.winners):
        head = f", with the {sweep.selection.head} head" * (sweep.kind == "vertical")
        notes.append(f"Winners have the best mean on validation rows{head}.")
    if (alone := sum(w.candidates == 1 for w in sweep.winners)) and len(sweep.winners) > 1:
        notes.append(f"Not listed: {counted(alone, 'cell')} that won for want of a rival.")
    if barred := sum(winner.barred for winner in sweep.winners):
        notes.append(f"Barred from winning: {counted(barred, 'cell')} whose ε does not hold.")
    for reason in dict.fromkeys(missing):
        where = f" in {counted(missing.count(reason), 'group')}" * (len(sweep.winners) > 1)
        notes.append(f"No winner{where}: {reason}.")
    # Runs that finish and have no winner at all are vertical audits, which score nothing.
    return notes or ["No winner: no run has finished."] * (not sweep.counts.finished)


def failures(sweep: Sweep) -> list[tuple[str, str]]:
    """Which runs failed, and why. A cell's seeds share a line if they share the cause."""
    cells = {cell.name: cell for cell in sweep.cells}
    seeds: dict[tuple[str, str], list[str]] = {}
    for run in sweep.runs:
        if run.status == "failed":
            seeds.setdefault((run.cell, run.error or ""), []).append(setting(run.seed))
    return [
        (f"{label(cells[cell])} (seed {', '.join(failed)})", error)
        for (cell, error), failed in seeds.items()
    ]


def _varying(sweep: Sweep, cells: Sequence[Cell]) -> list[str]:
    return [key for key in sweep.keys if len({repr(c.settings[key]) for c in cells}) > 1]


def _with_spread(spread: Spread | None, metric: str) -> str:
    """The mean over seeds, and the sample standard deviation where there are several."""
    if spread is None:
        return MISSING
    if spread.std is None:
        return score(spread.mean, metric)
    return f"{score(spread.mean, metric)} ± {score(spread.std, metric).removesuffix('%')}"
