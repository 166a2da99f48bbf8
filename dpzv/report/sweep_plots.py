"""A sweep's scores with their spread: against ε, or cell by cell where ε does not vary."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from dpzv.report import plotting
from dpzv.report.plotting import COLOURS, GREY, MARKERS, PANEL, Plot, caption
from dpzv.report.sweep_audits import MEASURES
from dpzv.report.sweep_tables import Problem, label, problems, unsaid
from dpzv.report.wording import HEAD_TITLES, METRICS, capitalised
from dpzv.runs.sweep_results import Cell, Sweep, Variance

PLOTTED = {"vertical": ("private", "refit"), "finetune": ("tuned",)}
_MOST_LINES = 10
_MOST_DOTS = 40
_MOST_TICKS = 8
_DASHES = (0, (4, 2))
_HOLLOW = "hollow: ε does NOT hold"
_UNTRAINED: dict[str, Any] = {"color": GREY, "linestyle": "-.", "linewidth": 1.1}
_Key = list[tuple[Artist, str]]


def overview(sweep: Sweep) -> dict[str, bytes]:
    """PNG files by name, each with a row for each data set and a column for each head."""
    scored = [problem for problem in problems(sweep) if is_scored(problem)]
    files, heads = {}, PLOTTED[sweep.kind]
    if curved := [problem for problem in scored if len(problem.epsilons) > 1]:
        files["epsilon.png"] = against_epsilon(sweep, curved, heads, wide=True)
    if scored:
        files["cells.png"] = by_cell(sweep, scored, heads, wide=True)
    return files


def is_scored(problem: Problem) -> bool:
    return any(problem.spread(cell, "private") for cell in problem.cells)


def against_epsilon(
    sweep: Sweep, shown: Sequence[Problem], heads: Sequence[str], wide: bool = False
) -> bytes:
    drawn = [lines(sweep, problem) for problem in shown]
    styles, key = _styles(sweep, shown)
    if any(map(_untrained, shown)):
        key.append((Line2D([], [], **_UNTRAINED), "untrained"))
    columns = 2 if max(len(text) for _, text in key) <= 26 else 1
    if wide:
        size = (max(PANEL[0] * len(heads), 6) + 2.2, max(4.2 * len(shown) + 0.3, 0.27 * len(key)))
    else:
        size = (PANEL[0], PANEL[1] + 0.3 + 0.21 * math.ceil(len(key) / columns))
    with plotting.drawing(*size) as figure:
        grid = figure.subplots(len(shown), len(heads), squeeze=False)
        for row, problem, (its_lines, _) in zip(grid, shown, drawn, strict=True):
            for axes, head in zip(row, heads, strict=True):
                places = _epsilon_axis(axes, problem.epsilons)
                for name, cells in its_lines.items():
                    _draw_line(axes, problem, head, cells, places, styles[name])
                for level in _untrained(problem):
                    axes.axhline(level, **_UNTRAINED)
                axes.set_title(_title(problem, head, wide))
                plotting.format_scores(axes.yaxis, problem.metric)
            row[0].set_ylabel(f"{problem.part} {METRICS[problem.metric]}")
        if wide:
            remarks = dict.fromkeys(remark for _, remark in drawn if remark)
            spread = "Marks are means over seeds, and whiskers span the lowest to the highest."
            figure.supxlabel(" ".join([spread, *remarks]), fontsize=9, color=GREY)
        plotting.legend(figure, key, *(("right center", 1) if wide else ("lower center", columns)))
        return plotting.png(figure)


def by_cell(
    sweep: Sweep, shown: Sequence[Problem], heads: Sequence[str], wide: bool = False
) -> bytes:
    hidden = unsaid(sweep)
    heights = [1.0 + 0.25 * min(len(problem.cells), _MOST_DOTS) for problem in shown]
    longest = max(len(_brief(label(cell, hidden))) for p in shown for cell in p.cells)
    with plotting.drawing(3.6 * len(heads) + max(0.07 * longest, 1), sum(heights)) as figure:
        grid = figure.subplots(len(shown), len(heads), squeeze=False, height_ratios=heights)
        for row, problem in zip(grid, shown, strict=True):
            cells = problem.cells[:_MOST_DOTS]
            for axes, head in zip(row, heads, strict=True):
                n = PLOTTED[sweep.kind].index(head)
                for place, cell in enumerate(cells):
                    if spread := problem.spread(cell, head):
                        axes.hlines(place, spread.min, spread.max, COLOURS[n])
                        face = "white" if cell.overclaims else COLOURS[n]
                        axes.plot(spread.mean, place, MARKERS[n], color=COLOURS[n], mfc=face)
                    if before := problem.spread(cell, "untrained"):
                        axes.plot(before.mean, place, "|", color=GREY, markersize=9, mew=1.6)
                names = [_brief(label(cell, hidden)) * (axes is row[0]) for cell in cells]
                axes.set_yticks(range(len(cells)), names, fontsize=9)
                part = f" (first {_MOST_DOTS} cells)" * (len(problem.cells) > _MOST_DOTS)
                axes.set_xlabel(f"{problem.part} {METRICS[problem.metric]}{part}")
                axes.set_ylim(len(cells) - 0.4, -0.6)
                axes.set_title(_title(problem, head, wide), fontsize=10)
                plotting.format_scores(axes.xaxis, problem.metric, 4)
        remarks = ["grey bar: untrained"] * any(map(_untrained, shown))
        remarks += [_HOLLOW] * any(c.overclaims for problem in shown for c in problem.cells)
        if remarks:
            figure.supxlabel("; ".join(remarks), fontsize=9, color=GREY)
        return plotting.png(figure)


def variance_plot(sweep: Sweep, group: Variance, measure: str) -> Plot | None:
    """Each private run's measure against its score."""
    if (advice := group.recommendation) is None:
        return None
    metric, title = advice.metric, MEASURES[measure]
    runs = [run for run in sweep.runs if run.cell in group.cells and run.figures]
    with plotting.drawing(*PANEL) as figure:
        axes = figure.subplots()
        for n, name in enumerate(("other runs", "recommended")):
            chosen = [run.figures for run in runs if (run.cell == advice.cell) == bool(n)]
            keys = f"validation_{metric}", measure
            places = (np.array([each.get(key) for each in chosen], float) for key in keys)
            axes.plot(*places, "oD"[n], color=COLOURS[n], alpha=0.8, label=name)
        axes.axvline(advice.limit, color=GREY, linestyle="--", linewidth=1, label="tolerance")
        axes.set(title=capitalised(title), xlabel=f"validation {METRICS[metric]}")
        plotting.format_scores(axes.xaxis, metric, 5)
        handles, labels = axes.get_legend_handles_labels()
        plotting.legend(figure, list(zip(handles, labels, strict=True)), "lower center", 3)
        return Plot(plotting.png(figure), f"{title} against {METRICS[metric]}")


def lines(sweep: Sweep, problem: Problem) -> tuple[dict[str, list[Cell]], str]:
    """Each line's cells in order of ε, and a remark if some cells had to be left out."""
    hidden = {"privacy.epsilon", *unsaid(sweep)}
    found = _lines(problem.cells, hidden)
    if len(found) <= _MOST_LINES:
        return found, ""
    names = {winner.cell for winner in sweep.winners}
    winners = [cell for cell in problem.cells if cell.name in names]
    tuned = set(sweep.keys) - set(sweep.selection.per)
    best = _lines(winners, hidden | tuned)
    if 0 < len(best) <= _MOST_LINES:
        return best, "Only the winners on validation rows are drawn."
    first = dict(list(found.items())[:_MOST_LINES])
    return first, f"Only the first {_MOST_LINES} of {len(found):,} lines are drawn."


def _lines(cells: Sequence[Cell], hidden: Collection[str]) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        rest = [value for key, value in cell.settings.items() if key not in hidden]
        groups.setdefault(repr([cell.method, rest]), []).append(cell)
    named: dict[str, list[Cell]] = {}
    for group in groups.values():
        name = label(group[0], hidden)
        name += f" ({len(named) + 1})" * (name in named)
        named[name] = sorted(group, key=lambda cell: cell.target_epsilon)
    return named


def _brief(name: str) -> str:
    """A label that would lose its middle gives up its keys' sections first."""
    if caption(name) != name:
        name = re.sub(r"\b(data|model|privacy|prompt|train)\.(?=\w+ = )", "", name)
        name = name.replace(" = ", "=")
    return caption(name)


def _untrained(problem: Problem) -> set[float]:
    """The untrained model's scores. Each prompt has its own."""
    return {s.mean for cell in problem.cells if (s := problem.spread(cell, "untrained"))}


def _title(problem: Problem, head: str, with_data: bool) -> str:
    title = HEAD_TITLES.get(head, "Tuned model")
    if not (with_data and problem.name):
        return title
    return caption(f"{problem.name}: {title.lower()}" if head in HEAD_TITLES else problem.name)


def _styles(sweep: Sweep, shown: Sequence[Problem]) -> tuple[dict[str, dict[str, Any]], _Key]:
    """Each line's look, which is the same in all of a sweep's plots, and the legend."""
    cells: dict[str, list[Cell]] = {}
    for problem in problems(sweep):
        for name, its_cells in lines(sweep, problem)[0].items():
            cells.setdefault(name, []).extend(its_cells)
    weaker = {name for name in cells if any(c.protects == "labels" for c in cells[name])}
    mixed = any(c.protects == "labels and features" for cs in cells.values() for c in cs)
    styles: dict[str, dict[str, Any]] = {
        name: {
            "color": COLOURS[n % len(COLOURS)],
            "marker": MARKERS[(n + n // len(COLOURS)) % len(MARKERS)],
            "linestyle": _DASHES if mixed and name in weaker else "-",
            "linewidth": 2.6 if n == 0 else 1.5,
            "zorder": 4 if n == 0 else 3,
            "markersize": 5.5,
            "markerfacecolor": "white" if all(c.overclaims for c in cells[name]) else None,
        }
        for n, name in enumerate(cells)
    }
    names = list(dict.fromkeys(name for problem in shown for name in lines(sweep, problem)[0]))
    key: _Key = [(Line2D([], [], **styles[name]), _brief(name)) for name in names]
    if mixed and weaker.intersection(names):
        key.append((Line2D([], [], color=GREY, linestyle=_DASHES), "dashed: ε for labels only"))
    if any(cell.overclaims for name in names for cell in cells[name]):
        hollow = Line2D([], [], color=GREY, linestyle="", marker="o", markerfacecolor="white")
        key.append((hollow, _HOLLOW))
    return styles, key


def _epsilon_axis(axes: Axes, epsilons: Sequence[float]) -> dict[float, float]:
    """Where each ε lies: on a log scale, with "no privacy" set apart at the right."""
    places = {epsilon: math.log(epsilon) for epsilon in epsilons if math.isfinite(epsilon)}
    low, high = min(places.values()), max(places.values())
    span, ticks = high - low or 1.0, dict[float, str]()
    for epsilon, place in places.items():
        if not ticks or place - max(ticks) >= span / (_MOST_TICKS + 2):
            ticks[place] = f"{epsilon:g}"
    if math.inf in epsilons:
        axes.axvline(high + 0.12 * span, color=GREY, linewidth=0.8, linestyle=":")
        high = places[math.inf] = high + 0.24 * span
        ticks[high] = "∞"
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(low - 0.07 * span, high + 0.09 * span), xlabel="ε (smaller is more private)")
    return places


def _draw_line(
    axes: Axes,
    problem: Problem,
    head: str,
    cells: Sequence[Cell],
    places: dict[float, float],
    style: dict[str, Any],
) -> None:
    joined = []
    for cell in cells:
        if (spread := problem.spread(cell, head)) is None:
            continue
        epsilon, mean = cell.target_epsilon, spread.mean
        if math.isfinite(epsilon):
            joined.append((places[epsilon], mean))
        if spread.count > 1:
            reach = [[max(mean - spread.min, 0)], [max(spread.max - mean, 0)]]
            axes.errorbar(places[epsilon], mean, reach, color=style["color"], capsize=4, lw=1.1)
        (mark,) = axes.plot(places[epsilon], mean, **style)
        mark.set(markerfacecolor="white" if cell.overclaims else style["color"], zorder=5)
    (line,) = axes.plot([x for x, _ in joined], [y for _, y in joined], **style)
    line.set_marker("")
