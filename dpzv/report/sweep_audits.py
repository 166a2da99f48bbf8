"""What a sweep of audits found, as plain text for the terminal and the page alike."""

from collections.abc import Iterable, Sequence

from dpzv.report.sweep_tables import constant_keys, key_name, label, problem_name, setting
from dpzv.report.wording import METRICS, MISSING, Table, counted, score
from dpzv.runs.sweep_results import Cell, Regression, Sweep, Variance

MEASURES = {
    f"{measure}_{of}": f"{name}, {of}"
    for measure, name in {"vmr": "VMR", "air": "AIR", "acr": "ACR", "lift": "lift"}.items()
    for of in ("mean", "worst")
}
_FACTORS = {
    "batch_size": "log batch size",
    "steps": "log steps",
    "learning_rate": "log learning rate",
    "decaying_rate": "log first rate",
}
_BASES = {
    "ratios": "it memorises least",
    "lift": "the ratios do not tell them apart, and it has the lowest lift",
    "utility": "no measure tells them apart, and it scores best",
}


def _number(value: float | None) -> str:
    return MISSING if value is None else f"{value:.3g}"


def refutations(sweep: Sweep) -> list[str]:
    lines = [
        f"THE CLAIM OF ε = {found.epsilon_claimed:.4g} IS REFUTED in run {found.run}: the "
        f"audit shows ε ≥ {found.epsilon_lower_bound:.3f}, "
        f"with {100 * found.confidence:.6g}% confidence."
        for found in sweep.refuted
    ]
    if lines and len(sweep.runs) > 1:
        lines.append(
            "That confidence is for one audit, and one of many may fail by chance. Repeat one "
            "that failed narrowly, at a higher audit.confidence."
        )
    return lines


def audits_table(sweep: Sweep) -> Table:
    """A row for each cell that has a finished audit."""
    cells = [cell for cell in sweep.cells if cell.counts.finished]
    shown = [m for m in MEASURES if m.endswith("mean") and any(m in c.figures for c in cells)]
    rows, unsaid = [], constant_keys(sweep)
    for cell in cells:
        verdicts = [r.verdict for r in sweep.runs if r.cell == cell.name and r.verdict]
        bounds = cell.figures.get("epsilon_lower_bound")
        verdict = "EXCEEDED" if "exceeded" in verdicts else verdicts[0]
        figures = bounds.max if bounds else None, *(cell.mean(measure) for measure in shown)
        rows.append([label(cell, unsaid), verdict, *map(_number, figures)])
    return Table(
        ["cell", "claim", "highest bound on ε", *map(MEASURES.__getitem__, shown)], rows, 2
    )


def members(sweep: Sweep, names: Sequence[str]) -> list[Cell]:
    return [cell for cell in sweep.cells if cell.name in names]


def group_title(sweep: Sweep, group: Variance) -> str:
    cell = members(sweep, group.cells)[0]
    words = [f"{cell.method} at ε = {group.epsilon:g}", problem_name(sweep, cell)]
    keys = [key for key in sweep.keys if key.startswith(("audit.", "privacy.delta"))]
    keys += ["privacy.sampling"] * ("privacy.sampling" in sweep.keys)
    return ", ".join(words + [f"{key} = {setting(cell.settings[key])}" for key in keys])


def member_label(sweep: Sweep, group: Variance, name: str) -> str:
    """Only what tells a cell from the others of its group."""
    cells = members(sweep, group.cells)
    same = {k for k in sweep.keys if len({repr(cell.settings[k]) for cell in cells}) == 1}
    return label(members(sweep, [name])[0], {*same, "method"}, "the config as it stands")


def conclusions(sweep: Sweep, group: Variance) -> list[str]:
    return [_variation(group), _control(group), *_recommendation(sweep, group)]


def _short(measures: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(MEASURES[name].partition(",")[0] for name in measures))


def _variation(group: Variance) -> str:
    means = {name: found for name, found in group.measures.items() if name.endswith("_mean")}
    zero = [name for name, found in means.items() if found.all_zero]
    lines = [f"The private runs all score zero on {_short(zero)}."] if zero else []
    reaches = []
    for name, found in means.items():
        low, high = found.spread.min, found.spread.max
        reach = f"is {low:.3g}" if low == high else f"ranges from {low:.3g} to {high:.3g}"
        reaches += [f"the mean {_short([name])} {reach}"] * (name not in zero)
    if reaches:
        runs = f"{counted(group.runs, 'run')} of {counted(len(group.cells), 'config')}"
        lines.append(f"Over {runs} at the same ε, {'; '.join(reaches)}.")
    return " ".join(lines)


def _control(group: Variance) -> str:
    blind = "a low score may mean only that the measures find nothing at this size."
    if not group.controls:
        return f"There is no non-private run as a positive control, so {blind}"
    if not (found := [name for control in group.controls for name in control.memorises]):
        return f"The positive control FAILED: no non-private run memorised, so {blind}"
    return (
        f"The positive control holds on {_short(found)}: without privacy, the planted secrets "
        "score above held-out ones, and above what the untrained model gives."
    )


def _recommendation(sweep: Sweep, group: Variance) -> list[str]:
    if (advice := group.recommendation) is None:
        return ["No config is recommended, since there is no score on validation rows."]
    metric, count = advice.metric, len(advice.candidates)
    near = (
        f"within {100 * advice.tolerance:.4g}% of the best one's gain over the untrained model "
        f"(validation {METRICS[metric]} {score(advice.limit, metric)} or better)"
    )
    why = f"No other config is {near}."
    if count > 1:
        why = f"{count} configs are {near}. Among these, {_BASES[advice.basis]}."
    lines = [f"Recommended: {member_label(sweep, group, advice.cell)}. {why}"]
    if advice.gain <= 0:
        lines.append("No config beats the untrained model, which has seen no secret at all.")
    return lines


def spread_table(group: Variance) -> Table:
    header = ["measure", "mean", "lowest", "highest", "SD of configs", "SD of seeds"]
    rows = [
        [
            MEASURES[name],
            *map(_number, (each.spread.mean, each.spread.min, each.spread.max)),
            *map(_number, (each.std_between_cells, each.std_between_seeds)),
            *map(_number, (each.untrained, each.held_out)),
        ]
        for name, each in group.measures.items()
        if not each.all_zero
    ]
    return Table([*header, "untrained", "held out"], rows, 1)


def regression_table(group: Variance) -> Table:
    fits = _regressions(group)
    factors = next((list(fit.coefficients) for fit in fits.values()), [])
    rows = [
        [MEASURES[name]]
        + [f"{c.estimate:+.3g} ± {c.standard_error:.2g}" for c in fit.coefficients.values()]
        + [f"{fit.r2:.2f}"]
        for name, fit in fits.items()
    ]
    return Table(["measure", *(_FACTORS[factor] for factor in factors), "R²"], rows, 1)


def correlation_table(group: Variance) -> Table:
    rows = [
        [MEASURES[name], f"{found.spearman:+.2f}", f"{found.p_value:.2g}"]
        for name, found in ((name, measure.correlation) for name, measure in group.measures.items())
        if found and not found.reason
    ]
    return Table(["measure", "Spearman's ρ with the audited bound", "p"], rows, 1)


def limits(group: Variance) -> list[str]:
    """What could not be estimated, and why."""
    lines = []
    for statistic in "regression", "correlation":
        found = (getattr(measure, statistic) for measure in group.measures.values())
        reasons = dict.fromkeys(each.reason for each in found if each and each.reason)
        lines += [f"No {statistic} can be estimated: {reason}." for reason in reasons]
    if group.other_keys and _regressions(group):
        others = ", ".join(map(key_name, group.other_keys))
        lines.append(f"The regression leaves out what else varies here: {others}.")
    return lines


def measures_table(cells: Sequence[Cell], names: Sequence[str]) -> Table:
    """Each cell's score on validation rows, its bound and its measures."""
    shown = [measure for measure in MEASURES if any(measure in cell.figures for cell in cells)]
    metric = next((cell.metric for cell in cells if cell.metric), "accuracy")
    rows = [
        [name, score(cell.mean(f"validation_{metric}"), metric)]
        + [_number(cell.mean(figure)) for figure in ("epsilon_lower_bound", *shown)]
        for name, cell in zip(names, cells, strict=True)
    ]
    header = ["config", f"validation {METRICS[metric]}", "bound on ε"]
    return Table(header + [MEASURES[measure] for measure in shown], rows, 1)


def _regressions(group: Variance) -> dict[str, Regression]:
    """Those that could be estimated."""
    fits = ((name, measure.regression) for name, measure in group.measures.items())
    return {name: fit for name, fit in fits if fit and not fit.reason}
