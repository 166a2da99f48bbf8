"""What all of a sweep's runs cost together, by basic composition."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpzv.errors import InputError
from dpzv.sweeps.kinds import Cost, Kind


def spending(kind: Kind, folders: Sequence[Path]) -> dict[str, Any]:
    """Runs are summed only with those of the same neighbouring relation."""
    groups: dict[str, list[Cost]] = {}
    for folder in folders:
        if cost := _cost(kind, folder):
            groups.setdefault(cost.neighbours, []).append(cost)
    sums = {relation: _sum(costs) for relation, costs in groups.items()}
    unbounded, mixed = len(folders) - sum(map(len, groups.values())), len(sums) > 1
    lines = ["Tuning spends privacy that a single run's ε does not count."]
    for relation, total in sums.items():
        runs = "1 private run" if total["runs"] == 1 else f"{total['runs']:,} private runs"
        lines.append(
            f"Summed over {runs} begun here, ε = {total['epsilon']:.4g} and "
            f"δ = {total['delta']:.3g}, under {relation}."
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
    total = {} if mixed else next(iter(sums.values()), _sum([]))
    return {
        "runs": len(folders),
        "runs_not_private": unbounded,
        "epsilon": None if unbounded else total.get("epsilon"),
        "delta": None if unbounded else total.get("delta"),
        "epsilon_of_private_runs": total.get("epsilon"),
        "delta_of_private_runs": total.get("delta"),
        "by_neighbours": sums,
        "statement": lines,
    }


def _sum(costs: Sequence[Cost]) -> dict[str, float]:
    return {
        "runs": len(costs),
        "epsilon": math.fsum(cost.epsilon for cost in costs),
        "delta": math.fsum(cost.delta for cost in costs),
    }


def _cost(kind: Kind, folder: Path) -> Cost | None:
    """A run that cannot be read has no bound."""
    try:
        return kind.cost(folder)
    except (InputError, LookupError, TypeError, ValueError):
        return None
