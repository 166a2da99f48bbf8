"""How much memorisation differs between runs of the same (ε, δ), and with what it goes.

After "Empirical Privacy Variance" (Hu et al., ICML 2025).
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from scipy import stats

from dpzv.runs.sweep_results import (
    LOWER_IS_BETTER,
    Cell,
    Coefficient,
    Control,
    Correlation,
    Measure,
    Recommendation,
    Regression,
    Spread,
    Sweep,
    SweepRun,
    Variance,
)
from dpzv.sweeps.spec import Winners

_RATIOS = tuple(f"{ratio}_{of}" for ratio in ("vmr", "air", "acr") for of in ("mean", "worst"))
_LIFTS = ("lift_mean", "lift_worst")
_FACTOR_KEYS = {
    f"train.{key}" for key in ("batch_size", "steps", "epochs", "learning_rate", "rate")
}
_PERMUTATIONS = 9999
# Whole numbers of steps keep factors that move together from doing so exactly.
_WORST_CONDITION = 100.0


def privacy_variance(sweep: Sweep, winners: Winners) -> list[Variance]:
    """One analysis for each data set, model, audit, method and guarantee."""
    measured = [cell for cell in sweep.cells if cell.figures.keys() & {*_RATIOS, *_LIFTS}]
    audit_keys = [key for key in sweep.keys if key.startswith("audit.")]

    def problem(cell: Cell) -> str:
        return repr([cell.dataset, cell.model, cell.metric, *map(cell.settings.get, audit_keys)])

    groups: dict[str, list[Cell]] = {}
    controls = [cell for cell in measured if math.isinf(cell.target_epsilon)]
    for cell in measured:
        if math.isfinite(cell.target_epsilon):
            guarantee = cell.method, cell.epsilon_asked, cell.protects, cell.mean("delta")
            groups.setdefault(problem(cell) + repr(guarantee), []).append(cell)
    return [
        _analyse(sweep, winners, group, [c for c in controls if problem(c) == problem(group[0])])
        for group in groups.values()
    ]


def _analyse(sweep: Sweep, winners: Winners, cells: list[Cell], controls: list[Cell]) -> Variance:
    names, epsilon = [cell.name for cell in cells], cells[0].epsilon_asked
    assert isinstance(epsilon, int | float)
    runs = [run for run in sweep.runs if run.cell in names and run.status == "finished"]
    present = [m for m in (*_RATIOS, *_LIFTS) if len(_values(runs, m)) == len(runs)]
    measures = {name: _measure(name, runs) for name in present}
    ratios = [measures[name] for name in _RATIOS if name in measures]
    varying = [key for key in sweep.keys if len({repr(c.settings[key]) for c in cells}) > 1]
    return Variance(
        epsilon=epsilon,
        cells=names,
        runs=len(runs),
        other_keys=[key for key in varying if key not in _FACTOR_KEYS],
        all_zero=bool(ratios) and all(ratio.all_zero for ratio in ratios),
        measures=measures,
        recommendation=_recommend(winners, cells, present),
        controls=[Control(cell=cell.name, memorises=_memorises(cell)) for cell in controls],
    )


def _values(runs: Sequence[SweepRun], figure: str) -> list[float]:
    """Of the runs that have this figure."""
    return [value for run in runs if (value := run.figures.get(figure)) is not None]


def _measure(name: str, runs: Sequence[SweepRun]) -> Measure:
    """A measure that is the same in every run has no regression and no correlation."""
    values = _values(runs, name)
    by_cell: dict[str, list[float]] = {}
    for run, value in zip(runs, values, strict=True):
        by_cell.setdefault(run.cell, []).append(value)
    freedom, varies = len(values) - len(by_cell), len(set(values)) > 1
    within = math.fsum(len(seeds) * statistics.pvariance(seeds) for seeds in by_cell.values())
    bounds = [run.figures.get("epsilon_lower_bound") for run in runs]
    untrained, held_out = _values(runs, f"{name}_untrained"), _values(runs, f"{name}_held_out")
    return Measure(
        spread=Spread.over(values),
        std_between_cells=Spread.over(list(map(statistics.fmean, by_cell.values()))).std,
        std_between_seeds=math.sqrt(within / freedom) if freedom else None,
        all_zero=not any(values),
        regression=_regress_on_plan(values, runs) if varies else None,
        correlation=correlate(values, bounds) if varies else None,
        untrained=statistics.fmean(untrained) if untrained else None,
        held_out=statistics.fmean(held_out) if held_out else None,
    )


def _regress_on_plan(values: Sequence[float], runs: Sequence[SweepRun]) -> Regression:
    for rate in "learning_rate", "decaying_rate":
        if len(_values(runs, rate)) == len(runs):
            return regress(values, {f: _values(runs, f) for f in ("batch_size", "steps", rate)})
    return Regression(
        reason="some runs set train.learning_rate and some do not, so rates differ in kind"
    )


def _recommend(
    winners: Winners, cells: Sequence[Cell], measures: Sequence[str]
) -> Recommendation | None:
    """Of the cells that keep nearly the best one's gain on validation rows, the least memorising.

    That is the lowest mean rank over the ratios. Ties go to the lower lift, then the better score.
    """
    metric = winners.metric or cells[0].metric
    tuned, untrained = f"validation_{metric}", f"validation_untrained_{metric}"
    sign = 1 if metric in LOWER_IS_BETTER else -1

    def loss(cell: Cell) -> float:
        return sign * cell.figures[tuned].mean

    scored = [cell for cell in cells if {tuned, untrained} <= cell.figures.keys()]
    if metric is None or not scored:
        return None
    best = min(scored, key=loss)
    gain = sign * best.figures[untrained].mean - loss(best)
    limit = loss(best) + winners.tolerance * abs(gain)
    near = [cell for cell in scored if loss(cell) <= limit + 1e-12]
    by_ratios = _lowest_ranked(near, [name for name in _RATIOS if name in measures])
    by_lift = _lowest_ranked(by_ratios, [name for name in _LIFTS[:1] if name in measures])
    basis: Literal["ratios", "lift", "utility"] = "utility"
    if len(by_lift) < len(near):
        basis = "ratios" if len(by_ratios) < len(near) else "lift"
    return Recommendation(
        cell=min(by_lift, key=loss).name,
        basis=basis,
        metric=metric,
        best=best.name,
        gain=gain,
        tolerance=winners.tolerance,
        limit=sign * limit,
        candidates=[cell.name for cell in near],
    )


def _lowest_ranked(cells: Sequence[Cell], figures: Sequence[str]) -> list[Cell]:
    ranks = [stats.rankdata([cell.figures[name].mean for cell in cells]) for name in figures]
    totals = [sum(each[n] for each in ranks) for n in range(len(cells))]
    return [cell for cell, total in zip(cells, totals, strict=True) if total == min(totals)]


def _memorises(cell: Cell) -> list[str]:
    """The mean ratios that lie above both the untrained model's and those of held-out secrets."""

    def mean(figure: str) -> float:
        return cell.mean(figure) or 0

    return [
        name
        for name in _RATIOS
        if name.endswith("_mean")
        and mean(name) > max(mean(f"{name}_untrained"), mean(f"{name}_held_out"))
    ]


def regress(outcomes: Sequence[float], factors: Mapping[str, Sequence[float]]) -> Regression:
    """Ordinary least squares on a constant and the natural log of each factor that varies."""
    varying = [name for name, values in factors.items() if len(set(values)) > 1]
    freedom = len(outcomes) - len(varying) - 1
    if not varying:
        return Regression(reason="the batch size, the steps and the learning rate do not vary")
    if freedom < 1:
        return Regression(
            reason=f"it takes at least {len(varying) + 2} runs, and there are {len(outcomes)}"
        )
    logs = np.log([factors[name] for name in varying]).T
    logs -= logs.mean(0)
    if np.linalg.cond(logs / logs.std(0)) > _WORST_CONDITION:
        return Regression(reason="the factors vary together, so their effects cannot be told apart")
    centred = np.array(outcomes) - np.mean(outcomes)
    inverse = np.linalg.inv(logs.T @ logs)
    slopes = inverse @ logs.T @ centred
    unexplained = np.sum((centred - logs @ slopes) ** 2)
    errors = np.sqrt(np.diag(inverse) * unexplained / freedom)
    return Regression(
        reason=None,
        coefficients={
            name: Coefficient(estimate=float(slope), standard_error=float(error))
            for name, slope, error in zip(varying, slopes, errors, strict=True)
        },
        r2=float(1 - unexplained / np.sum(centred**2)),
        degrees_of_freedom=freedom,
    )


def correlate(outcomes: Sequence[float], bounds: Sequence[float | None]) -> Correlation:
    """Spearman's coefficient, and how often shuffled runs give one as far from zero."""
    if None in bounds:
        return Correlation(reason="the bound was not measured")
    if len(set(bounds)) == 1:
        return Correlation(reason=f"the audited bound is {bounds[0]:.3g} in every run")
    if len(outcomes) < 4:
        return Correlation(reason="it takes at least 4 runs")
    left, right = (stats.zscore(stats.rankdata(values)) for values in (outcomes, bounds))
    shuffled = np.random.default_rng(0).permuted(np.tile(right, (_PERMUTATIONS, 1)), axis=1)
    as_far = np.sum(np.abs(shuffled @ left) >= abs(right @ left) - 1e-9)
    return Correlation(
        reason=None,
        spearman=float(right @ left / len(left)),
        p_value=float((as_far + 1) / (_PERMUTATIONS + 1)),
    )
