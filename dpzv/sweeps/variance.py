"""How much memorisation differs between runs of the same (ε, δ).

After "Empirical Privacy Variance" (Hu et al., ICML 2025).
"""

import math
import statistics
from collections.abc import Sequence

from scipy import stats

from dpzv.sweeps.grid import Grid
from dpzv.sweeps.kinds import Row
from dpzv.sweeps.regression import correlate, regress
from dpzv.sweeps.summary import LOWER_IS_BETTER, spread

RATIOS = tuple(f"{ratio}_{of}" for ratio in ("vmr", "air", "acr") for of in ("mean", "worst"))
_LIFTS = ("lift_mean", "lift_worst")
_BASELINES = ("untrained", "held_out")
_FACTOR_KEYS = {
    f"train.{key}" for key in ("batch_size", "steps", "epochs", "learning_rate", "rate")
}


def privacy_variance(grid: Grid, cells: Sequence[Row], rows: Sequence[Row]) -> list[Row]:
    """One analysis for each data set, model, audit, method and guarantee."""
    measured = [cell for cell in cells if cell["figures"].keys() & {*RATIOS, *_LIFTS}]
    audit_keys = [key for key in grid.keys if key.startswith("audit.")]

    def subject(cell: Row) -> str:
        facts = [cell[fact] for fact in ("dataset", "model", "metric")]
        return repr(facts + [cell["settings"][key] for key in audit_keys])

    groups: dict[str, list[Row]] = {}
    plain = [cell for cell in measured if math.isinf(float(cell["epsilon_asked"]))]
    for cell in measured:
        if cell not in plain:
            terms = [cell[fact] for fact in ("method", "epsilon_asked", "protects")]
            terms.append(cell["figures"]["delta"]["mean"])
            groups.setdefault(subject(cell) + repr(terms), []).append(cell)
    return [
        _analyse(grid, group, rows, [c for c in plain if subject(c) == subject(group[0])])
        for group in groups.values()
    ]


def _analyse(grid: Grid, cells: list[Row], rows: Sequence[Row], controls: list[Row]) -> Row:
    names = [cell["name"] for cell in cells]
    runs = [row for row in rows if row["cell"] in names and row["status"] == "finished"]
    present = [m for m in (*RATIOS, *_LIFTS) if all(_has(run, m) for run in runs)]
    measures = {name: _measure(name, runs) for name in present}
    ratios = [measures[name] for name in RATIOS if name in measures]
    varying = [key for key in grid.keys if len({repr(c["settings"][key]) for c in cells}) > 1]
    return {
        "epsilon": cells[0]["epsilon_asked"],
        "cells": names,
        "runs": len(runs),
        "other_keys": [key for key in varying if key not in _FACTOR_KEYS],
        "all_zero": bool(ratios) and all(ratio["all_zero"] for ratio in ratios),
        "measures": measures,
        "recommendation": _recommend(grid, cells, present),
        "controls": [{"cell": cell["name"], "memorises": _memorises(cell)} for cell in controls],
    }


def _has(run: Row, figure: str) -> bool:
    return run["figures"].get(figure) is not None


def _measure(name: str, runs: Sequence[Row]) -> Row:
    """A measure that is the same in every run has no regression and no correlation."""
    values = [run["figures"][name] for run in runs]
    by_cell: dict[str, list[float]] = {}
    for run, value in zip(runs, values, strict=True):
        by_cell.setdefault(run["cell"], []).append(value)
    means = list(map(statistics.fmean, by_cell.values()))
    freedom = len(values) - len(by_cell)
    within = math.fsum(len(seeds) * statistics.pvariance(seeds) for seeds in by_cell.values())
    described: Row = {
        "spread": spread(values),
        "std_between_cells": spread(means)["std"],
        "std_between_seeds": math.sqrt(within / freedom) if freedom else None,
        "all_zero": not any(values),
        "regression": None,
        "correlation": None,
    }
    for baseline in _BASELINES:
        found = [run["figures"][key] for run in runs if _has(run, key := f"{name}_{baseline}")]
        described[baseline] = statistics.fmean(found) if found else None
    if len(set(values)) > 1:
        bounds = [run["figures"].get("epsilon_lower_bound") for run in runs]
        described |= {"regression": _fit(values, runs), "correlation": correlate(values, bounds)}
    return described


def _fit(values: Sequence[float], runs: Sequence[Row]) -> Row:
    for rate in "learning_rate", "decaying_rate":
        if all(_has(run, rate) for run in runs):
            factors = "batch_size", "steps", rate
            return regress(values, {f: [run["figures"][f] for run in runs] for f in factors})
    return {"reason": "some runs set train.learning_rate and some do not, so rates differ in kind"}


def _recommend(grid: Grid, cells: Sequence[Row], measures: Sequence[str]) -> Row | None:
    """Of the cells that keep nearly the best one's gain on validation rows, the least memorising.

    That is the lowest mean rank over the ratios. Ties go to the lower lift, then the better score.
    """
    metric = grid.winners.metric or cells[0]["metric"]
    sign = 1 if metric in LOWER_IS_BETTER else -1

    def mean(cell: Row, figure: str) -> float:
        return float(cell["figures"][figure]["mean"])

    def loss(cell: Row) -> float:
        return sign * mean(cell, f"validation_{metric}")

    needed = {f"validation_{metric}", f"validation_untrained_{metric}"}
    if not (scored := [cell for cell in cells if needed <= cell["figures"].keys()]):
        return None
    best = min(scored, key=loss)
    gain = sign * mean(best, f"validation_untrained_{metric}") - loss(best)
    limit = loss(best) + grid.winners.tolerance * abs(gain)
    left = near = [cell for cell in scored if loss(cell) <= limit + 1e-12]
    basis = "utility"
    for name, figures in ("ratios", RATIOS), ("lift", _LIFTS[:1]):
        ranks = [stats.rankdata([mean(c, f) for c in left]) for f in figures if f in measures]
        totals = [sum(each[n] for each in ranks) for n in range(len(left))]
        least = [cell for cell, total in zip(left, totals, strict=True) if total == min(totals)]
        if basis == "utility" and len(least) < len(left):
            basis = name
        left = least
    return {
        "cell": min(left, key=loss)["name"],
        "basis": basis,
        "metric": metric,
        "best": best["name"],
        "gain": gain,
        "tolerance": grid.winners.tolerance,
        "limit": sign * limit,
        "candidates": [cell["name"] for cell in near],
    }


def _memorises(cell: Row) -> list[str]:
    """The mean ratios that lie above both the untrained model's and those of held-out secrets."""
    means = {name: found["mean"] for name, found in cell["figures"].items()}
    return [
        name
        for name in RATIOS
        if name.endswith("_mean")
        and means.get(name, 0) > max(means.get(f"{name}_{other}", 0) for other in _BASELINES)
    ]
