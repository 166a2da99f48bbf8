"""The page of a sweep."""

import math

from dpzv.report import sweep_audits as audits
from dpzv.report import sweep_plots as plots
from dpzv.report import sweep_tables as tables
from dpzv.report.plotting import Plot
from dpzv.report.rendering import render
from dpzv.report.sweep_tables import Problem
from dpzv.report.wording import METRICS, Bars, capitalised
from dpzv.runs.sweep_results import Sweep, Variance
from dpzv.text import size

_MOST_BARS = 16
# By title: a figure in bytes.
_CHARTS = {
    "vertical": {
        "Bytes up": "bytes_up",
        "Bytes down": "bytes_down",
        "Peak memory of the largest client": "client_peak_memory_bytes",
        "Peak memory of the server": "server_peak_memory_bytes",
    },
    "finetune": {"Peak memory": "peak_memory_bytes", "Peak CUDA memory": "peak_cuda_bytes"},
}


def sweep_page(sweep: Sweep) -> str:
    problems = tables.problems(sweep)
    finished = [cell for cell in sweep.cells if cell.counts.finished]
    return render(
        "sweep.html",
        sweep=sweep,
        refutations=audits.refutations(sweep),
        finished=len(finished),
        not_private=sum("epsilon" not in cell.figures for cell in finished),
        overclaiming=sum("epsilon_claimed" in cell.figures for cell in finished),
        audits=audits.audits_table(sweep) if sweep.audited else None,
        variances=[_variance_section(sweep, group) for group in sweep.variance],
        scores=[_scores_section(sweep, problem) for problem in problems],
        winners=tables.winners_table(sweep),
        winners_notes=tables.winners_notes(sweep),
        failures=tables.failures(sweep),
        costs=[_costs_section(sweep, problem) for problem in problems],
    )


def _scores_section(sweep: Sweep, problem: Problem) -> dict[str, object]:
    curved = len(problem.epsilons) > 1
    if sweep.audited and sum(map(math.isfinite, problem.epsilons)) == 1:
        curved = False  # one ε and its control: the cells would all lie on one spot
    title = capitalised(METRICS[problem.metric]) + " against ε" * curved
    draw = plots.against_epsilon if curved else plots.by_cell
    noun = "head" if sweep.kind == "vertical" else "model"
    return {
        "title": f"{title}: {problem.name}" if problem.name else title,
        "plots": [
            Plot(draw(sweep, [problem], [model]), f"{title}, {model} {noun}")
            for model in (plots.PLOTTED[sweep.kind] if plots.is_scored(problem) else ())
        ],
        "left_out": plots.lines(sweep, problem)[1] * curved,
        "table": tables.scores_table(sweep, problem.cells),
        "marked": [
            row
            for row, cell in enumerate(problem.cells)
            if "epsilon" not in cell.figures or "epsilon_claimed" in cell.figures
        ],
    }


def _costs_section(sweep: Sweep, problem: Problem) -> dict[str, object]:
    hidden, epsilons = tables.unsaid(sweep), [cell.target_epsilon for cell in problem.cells]
    usual = max(problem.epsilons, key=lambda epsilon: (epsilons.count(epsilon), epsilon == 1))
    cells = [cell for cell in problem.cells if cell.target_epsilon == usual]
    shared = any(cell.shared_process for cell in problem.cells)
    names = [tables.label(cell, {*hidden, "privacy.epsilon"}) for cell in cells]
    charts = []
    for title, figure in _CHARTS[sweep.kind].items() if 1 < len(cells) <= _MOST_BARS else ():
        means = [cell.mean(figure) for cell in cells]
        if any(means) and not (shared and "peak" in figure):
            charts.append(Bars(title, list(zip(names, means, map(size, means), strict=True))))
    return {
        "title": problem.name or METRICS[problem.metric],
        "shared_process": shared,
        "charts": charts,
        "charted_epsilon": usual if charts and len(problem.epsilons) > 1 else None,
        "table": tables.costs_table(sweep, problem.cells, hidden),
    }


def _variance_section(sweep: Sweep, group: Variance) -> dict[str, object]:
    cells = audits.members(sweep, group.cells)
    names = [audits.member_label(sweep, group, cell.name) for cell in cells]
    controls = audits.members(sweep, [control.cell for control in group.controls])
    hidden = tables.constant_keys(sweep)
    drawn = (
        plots.variance_plot(sweep, group, name)
        for name, measure in group.measures.items()
        if measure.regression and name.endswith("_mean")
    )
    return {
        "title": audits.group_title(sweep, group),
        "conclusions": audits.conclusions(sweep, group),
        "plots": [plot for plot in drawn if plot],
        "private": audits.measures_table(cells, names),
        "controls": audits.measures_table(controls, [tables.label(c, hidden) for c in controls]),
        "spread": audits.spread_table(group),
        "regression": audits.regression_table(group),
        "correlation": audits.correlation_table(group),
        "limits": audits.limits(group),
    }
