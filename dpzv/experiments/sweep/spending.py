"""What all of a sweep's runs cost together, by basic composition."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER
from dpzv.errors import InputError
from dpzv.runtime.folder import RESULT_FILE, RUN_FILE


def spending(folders: Sequence[Path]) -> dict[str, Any]:
    costs = [cost for folder in folders if (cost := _cost(folder))]
    epsilon, delta = math.fsum(c[0] for c in costs), math.fsum(c[1] for c in costs)
    unbounded = len(folders) - len(costs)
    lines = ["Tuning spends privacy that a single run's ε does not count."]
    if costs:
        runs = "1 private run" if len(costs) == 1 else f"{len(costs):,} private runs"
        lines.append(f"Summed over {runs} begun here, ε = {epsilon:.4g} and δ = {delta:.3g}.")
    if unbounded:
        lines.append(
            f"No ε holds for the sweep as a whole, since none is known to hold for {unbounded:,} "
            f"of its {len(folders):,} runs."
        )
    lines.append(
        "Winners are picked on validation metrics that have no noise, so no ε covers that choice."
    )
    return {
        "runs": len(folders),
        "runs_not_private": unbounded,
        "epsilon": None if unbounded else epsilon,
        "delta": None if unbounded else delta,
        "epsilon_of_private_runs": epsilon,
        "delta_of_private_runs": delta,
        "statement": lines,
    }


def _cost(folder: Path) -> tuple[float, float] | None:
    """An unfinished run is charged its whole plan. One that cannot be read has no bound."""
    try:
        if (folder / RESULT_FILE).exists():
            terms = storage.read_json(folder / RESULT_FILE)["privacy"]
        else:
            terms = storage.read_json(folder / SERVER / RUN_FILE)["setup"]["terms"]["plan"]
        return None if terms["epsilon"] is None else (terms["epsilon"], terms["delta"])
    except (InputError, KeyError):
        return None
