"""A sweep's tables as plain text, for the terminal and the page alike."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from dpzv.report.cells import MISSING, format_cell
from dpzv.report.sweep_kinds import family
from dpzv.report.wording import HEADS, METRICS, SUFFIXES, Tree, counted, score_with_spread

_SHORT = {
    "privacy.epsilon": "ε",
    "data.dataset": "data set",
    "model.name": "model",
    "train.directions": "K",
    "privacy.accounting": "accounting",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    left: int  # how many columns, from the first, hold text


def setting(value: Any) -> str:
    if value is None:
        return "default"
    if isinstance(value, dict):
        return " / ".join(f"{key}: {setting(inner)}" for key, inner in value.items())
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def key_name(key: str) -> str:
    return _SHORT.get(key, key)


def label(cell: Tree, without: Collection[str] = (), otherwise: str = "the base config") -> str:
    """A cell in a few words: its method, its problem, and what else its own grid sets."""
    method = cell["method"] or cell["settings"].get("method")
    words = [setting(method)] if method and "method" not in without else []
    problem = [key for key in ("data.dataset", "privacy.epsilon") if cell["settings"].get(key)]
    for key in dict.fromkeys([*problem, *cell["stated"]]):
        if key != "method" and key not in without:
            value = setting(cell["settings"][key])
            words.append(value if key == "data.dataset" else f"{key_name(key)} = {value}")
    return ", ".join(words) or otherwise


def constant_keys(sweep: Tree) -> set[str]:
    """The method is not among them: a label always names it."""
    return set(sweep["keys"]) - {"method", *_varying(sweep, sweep["cells"])}


def mean(cell: Tree, figure: str) -> float | None:
    value: float | None = cell["figures"].get(figure, {}).get("mean")
    return value


def scored_rows(cells: Sequence[Tree]) -> str:
    """Test rows, unless there are none."""
    tested = any(name.startswith("test") for cell in cells for name in cell["figures"])
    return "test" if tested else "validation"


def true_epsilon(cell: Tree) -> str:
    if not cell["counts"]["finished"]:
        return MISSING
    true, claimed = cell["figures"].get("epsilon"), mean(cell, "epsilon_claimed")
    text = "NOT private" if true is None else f"{true['max']:.3g}"
    return text if claimed is None else f"{text} (claims {claimed:.3g})"


def scores_table(sweep: Tree, cells: Sequence[Tree]) -> Table:
    keys, part = _varying(sweep, cells), scored_rows(cells)
    metrics = {cell["metric"] for cell in cells if cell["metric"]}
    header = [*(map(key_name, keys) if keys else ["cell"]), "ε protects", "true ε", "seeds"]
    name = METRICS[next(iter(metrics))] if len(metrics) == 1 else "score"
    columns = family(sweep).scores if metrics else ()
    header += [f"{part} {name}, {column}" for column in columns]
    rows = []
    for cell in cells:
        metric, done, seeds = cell["metric"], cell["counts"]["finished"], len(cell["seeds"])
        named = f"{METRICS[metric]} " if metric and len(metrics) > 1 else ""
        rows.append(
            ([setting(cell["settings"][key]) for key in keys] or [label(cell)])
            + [cell["protects"] or MISSING, true_epsilon(cell)]
            + [str(done) if done == seeds else f"{done} of {seeds}"]
            + [
                named + score_with_spread(cell["figures"].get(f"{part}{suffix}_{metric}"), metric)
                for suffix in map(SUFFIXES.get, columns)
            ]
        )
    return Table(header, rows, max(len(keys), 1) + 1)


def costs_table(sweep: Tree, cells: Sequence[Tree], unsaid: Collection[str]) -> Table:
    """A figure that no cell has gets no column."""
    costs = family(sweep).costs.items()
    columns = {k: v for k, v in costs if any(v[0] in cell["figures"] for cell in cells)}
    rows = [
        [
            label(cell, unsaid),
            *(format_cell(mean(cell, name), unit) for name, unit in columns.values()),
        ]
        for cell in cells
    ]
    return Table(["cell", *columns], rows, 1)


def winners_table(sweep: Tree) -> Table:
    """A cell that had no rival is left out, unless it is the only winner."""
    per, suffix = sweep["selection"]["per"], HEADS[sweep["selection"]["head"]]
    cells = {cell["name"]: cell for cell in sweep["cells"]}
    rows, unsaid = [], {*per, *constant_keys(sweep)}
    for winner in sweep["winners"]:
        if winner["candidates"] > 1 or len(sweep["winners"]) == winner["candidates"]:
            cell, metric = cells[winner["cell"]], winner["metric"]
            spreads = (cell["figures"].get(f"{p}{suffix}_{metric}") for p in ("validation", "test"))
            rows.append(
                [setting(winner["for"][key]) for key in per]
                + [label(cell, unsaid, "as configured"), METRICS[metric], str(winner["candidates"])]
                + [score_with_spread(spread, metric) for spread in spreads]
            )
    header = [*map(key_name, per), "winner", "metric", "out of", "validation", "test"]
    return Table(header, rows, len(per) + 2)


def winners_notes(sweep: Tree) -> list[str]:
    notes, missing = [], [w["reason"] for w in sweep["winners"] if w["cell"] is None]
    if len(missing) < len(sweep["winners"]):
        head = f", with the {sweep['selection']['head']} head" * family(sweep).has_heads
        notes.append(f"Winners have the best mean on validation rows{head}.")
    if (alone := sum(w["candidates"] == 1 for w in sweep["winners"])) and len(sweep["winners"]) > 1:
        notes.append(f"Not listed: {counted(alone, 'cell')} that won for want of a rival.")
    if barred := sum(winner["barred"] for winner in sweep["winners"]):
        notes.append(f"Barred from winning: {counted(barred, 'cell')} whose ε does not hold.")
    for reason in dict.fromkeys(missing):
        where = f" in {counted(missing.count(reason), 'group')}" * (len(sweep["winners"]) > 1)
        notes.append(f"No winner{where}: {reason}.")
    # Runs that finish and have no winner at all are vertical audits, which score nothing.
    return notes or ["No winner: no run has finished."] * (not sweep["counts"]["finished"])


def failures(sweep: Tree) -> list[tuple[str, str]]:
    """Which runs failed, and why. A cell's seeds share a line if they share the cause."""
    cells = {cell["name"]: cell for cell in sweep["cells"]}
    seeds: dict[tuple[str, str], list[str]] = {}
    for run in sweep["runs"]:
        if run["status"] == "failed":
            seeds.setdefault((run["cell"], run["error"]), []).append(setting(run["seed"]))
    return [
        (f"{label(cells[cell])} (seed {', '.join(failed)})", error)
        for (cell, error), failed in seeds.items()
    ]


def _varying(sweep: Tree, cells: Sequence[Tree]) -> list[str]:
    return [key for key in sweep["keys"] if len({repr(c["settings"][key]) for c in cells}) > 1]
