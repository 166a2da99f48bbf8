"""The audits' part of a sweep's page: each cell's bound, and memorisation at a fixed ε."""

from dpzv.report import markup, plotting
from dpzv.report import sweep_audits as audits
from dpzv.report.markup import Html, note, section, tag
from dpzv.report.plotting import COLOURS, GREY, PANEL
from dpzv.report.sweep_tables import constant_keys, label
from dpzv.report.wording import METRICS, Tree

_MEASURES = (
    "VMR is how often a secret's prefix yields it verbatim, and AIR how often a question yields "
    "its attribute. ACR is its length over that of the shortest prompt found that yields it. Lift "
    "is by how many nats training made a planted secret likelier than a held-out one. Higher "
    "means more memorised. Mean and worst are over a run's secrets. ε is for one record, so a "
    "secret that is planted several times is protected less."
)
_REGRESSION = (
    "Least squares over runs, on natural logarithms, ± the standard error. Doubling a factor adds "
    "0.69 times its coefficient. A factor that does not vary has no column."
)


def audit_sections(sweep: Tree) -> list[Html]:
    if not sweep.get("audited"):
        return []
    table = audits.audits_table(sweep)
    return [
        section(
            "Audits",
            markup.table(*table),
            note(f"Means over seeds. {_MEASURES}" * (len(table.header) > 3)),
            tag("p", sweep["caveat"], css="keep"),
        ),
        *(_variance(sweep, group) for group in sweep["variance"]),
    ]


def _variance(sweep: Tree, group: Tree) -> Html:
    first, *rest = audits.conclusions(sweep, group)
    cells = audits.members(sweep, group["cells"])
    names = [audits.member_label(sweep, group, cell["name"]) for cell in cells]
    controls = audits.members(sweep, [control["cell"] for control in group["controls"]])
    unsaid = constant_keys(sweep)
    regression, correlation = audits.regression_table(group), audits.correlation_table(group)
    varying = [m for m, found in group["measures"].items() if found["regression"]]
    return section(
        f"Empirical privacy variance: {audits.group_title(sweep, group)}",
        tag("p", first, css="finding"),
        markup.points(rest),
        markup.panels(_plot(sweep, group, name) for name in varying if name.endswith("_mean")),
        _part("Private configs", markup.table(*audits.measures_table(cells, names))),
        _part(
            "Positive control, NOT private",
            markup.table(*audits.measures_table(controls, [label(c, unsaid) for c in controls])),
        ),
        _part(
            "Spread over the private runs",
            markup.table(*audits.spread_table(group)),
            "Where configs differ by no more than seeds do, their order may be chance.",
        ),
        _part("Regression", markup.table(*regression), _REGRESSION),
        _part(
            "Does the audited bound predict it?",
            markup.table(*correlation),
            "p is the share of shuffles of the runs that give a ρ as far from zero.",
        ),
        *map(note, audits.limits(group)),
    )


def _part(title: str, table: Html, remark: str = "") -> Html:
    return markup.join([tag("h3", title), table, note(remark)]) if table else Html()


def _plot(sweep: Tree, group: Tree, measure: str) -> Html:
    """Each private run's measure against its score."""
    if (advice := group["recommendation"]) is None:
        return Html()
    metric, title = advice["metric"], audits.MEASURES[measure]
    runs = [run for run in sweep["runs"] if run["cell"] in group["cells"] and run["figures"]]
    with plotting.drawing(*PANEL) as figure:
        axes = figure.subplots()
        for n, name in enumerate(("other runs", "recommended")):
            chosen = [run["figures"] for run in runs if (run["cell"] == advice["cell"]) == bool(n)]
            places = (
                [each.get(key) for each in chosen] for key in (f"validation_{metric}", measure)
            )
            axes.plot(*places, "oD"[n], color=COLOURS[n], alpha=0.8, label=name)
        axes.axvline(advice["limit"], color=GREY, linestyle="--", linewidth=1, label="tolerance")
        axes.set(title=title[0].upper() + title[1:], xlabel=f"validation {METRICS[metric]}")
        plotting.format_scores(axes.xaxis, metric, 5)
        handles, labels = axes.get_legend_handles_labels()
        plotting.legend(figure, list(zip(handles, labels, strict=True)), "lower center", 3)
        return markup.picture(plotting.png(figure), f"{title} against {METRICS[metric]}")
