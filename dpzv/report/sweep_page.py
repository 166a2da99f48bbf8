"""The page of a sweep."""

import math
from pathlib import Path

from dpzv.report import markup, sweep_plots
from dpzv.report import sweep_tables as tables
from dpzv.report.markup import Html, note, section, tag
from dpzv.report.sweep_audits import refutations
from dpzv.report.sweep_kinds import family
from dpzv.report.sweep_lines import Problem, lines, problems, unsaid
from dpzv.report.sweep_variance import audit_sections
from dpzv.report.wording import METRICS, Tree, counted
from dpzv.text import size

_MOST_BARS = 16


def sweep_page(sweep: Tree, folder: Path) -> Html:
    counts, spent, found = sweep["counts"], sweep["spent"], problems(sweep)
    total = ("none", "none is known to hold for some runs")
    if spent["epsilon"] is None and not spent["runs_not_private"]:
        total = ("two sums", "under different neighbouring relations")
    elif spent["epsilon"] is not None:
        total = (f"ε = {spent['epsilon']:.4g}", f"δ = {spent['delta']:.3g}, summed")
    rest = f"{counts['failed']:,} failed, {counts['pending']:,} still to run"
    failed = [markup.join([tag("b", which), f": {why}"]) for which, why in tables.failures(sweep)]
    return markup.document(
        "sweep",
        sweep["name"],
        f"A grid over {', '.join([*sweep['keys'], 'seeds'])}.",
        [
            *map(markup.alarm, refutations(sweep)),
            *_alarms(sweep),
            markup.cards(
                [
                    ("Cells", f"{len(sweep['cells']):,}", counted(len(sweep["runs"]), "run")),
                    ("Runs finished", f"{counts['finished']:,}", rest),
                    ("Privacy of all runs together", *total),
                ]
            ),
            *audit_sections(sweep),
            *(_scores(sweep, problem) for problem in found),
            section(
                "Winners",
                *map(note, tables.winners_notes(sweep)),
                markup.table(*tables.winners_table(sweep)),
            ),
            section("What tuning spends", markup.points(spent["statement"])),
            section("Failed cells", markup.points(failed)),
            section(family(sweep).costs_title, *(_costs(sweep, p, len(found) > 1) for p in found)),
            section("What ε covers", markup.points(family(sweep).covers)),
        ],
        family(sweep).keep,
    )


def _alarms(sweep: Tree) -> list[Html]:
    finished = [cell for cell in sweep["cells"] if cell["counts"]["finished"]]
    kinds = {
        "NOT private": sum("epsilon" not in cell["figures"] for cell in finished),
        "The claimed ε is NOT the true ε": sum("epsilon_claimed" in c["figures"] for c in finished),
    }
    return [
        markup.alarm(
            f"{what}: {count:,} of {counted(len(finished), 'finished cell')}, marked below."
        )
        for what, count in kinds.items()
        if count
    ]


def _scores(sweep: Tree, problem: Problem) -> Html:
    metric, curved = METRICS[problem.metric], len(problem.epsilons) > 1
    if sweep.get("audited") and sum(map(math.isfinite, problem.epsilons)) == 1:
        curved = False  # one ε and its control: the cells would all lie on one spot
    title = metric[0].upper() + metric[1:] + " against ε" * curved
    draw = sweep_plots.against_epsilon if curved else sweep_plots.by_cell
    part = "head" if family(sweep).has_heads else "model"
    plots = [
        markup.picture(draw(sweep, [problem], [head]), f"{title}, {head} {part}")
        for head in (family(sweep).plotted if sweep_plots.is_scored(problem) else ())
    ]
    header, rows, left = tables.scores_table(sweep, problem.cells)
    for row, cell in zip(rows, problem.cells, strict=True):
        if "epsilon" not in cell["figures"] or "epsilon_claimed" in cell["figures"]:
            row[left] = tag("mark", row[left])
    return section(
        f"{title}: {problem.name}" if problem.name else title,
        markup.panels(plots),
        note(
            "Marks are means over seeds, and whiskers span the lowest to the highest. In the "
            "table, ± is the sample standard deviation. " + lines(sweep, problem)[1] * curved
        ),
        markup.table(header, rows, left),
    )


def _costs(sweep: Tree, problem: Problem, titled: bool) -> Html:
    hidden, terms = unsaid(sweep), family(sweep)
    cells, text, bars_note = problem.cells, terms.costs_note, ""
    if len(problem.epsilons) > 1:
        epsilons = [float(cell["epsilon_asked"]) for cell in cells]
        usual = max(problem.epsilons, key=lambda e: (epsilons.count(e), e == 1))
        cells = [cell for cell, epsilon in zip(cells, epsilons, strict=True) if epsilon == usual]
        bars_note = f" The bars are for ε = {usual:g}."
    charted = terms.charts
    if any(cell["shared_process"] for cell in problem.cells):
        text += f" {terms.shared_note}"
        charted = {title: figure for title, figure in charted.items() if "peak" not in figure}
    names = [tables.label(cell, {*hidden, "privacy.epsilon"}) for cell in cells]
    charts = []
    for title, figure in charted.items() if 1 < len(cells) <= _MOST_BARS else ():
        means = [tables.mean(cell, figure) for cell in cells]
        charts.append(markup.bars(title, list(zip(names, means, map(size, means), strict=True))))
    return markup.join(
        [
            tag("h3", problem.name or METRICS[problem.metric]) if titled else "",
            note(text + bars_note * any(charts)),
            markup.panels(charts),
            markup.table(*tables.costs_table(sweep, problem.cells, hidden)),
        ]
    )
