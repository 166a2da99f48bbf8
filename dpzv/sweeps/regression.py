"""Least squares and rank correlation for a few runs. Each says why, where it has no answer."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from dpzv.sweeps.kinds import Row

_PERMUTATIONS = 9999
# Whole numbers of steps keep factors that move together from doing so exactly.
_WORST_CONDITION = 100.0


def regress(outcomes: Sequence[float], factors: Mapping[str, Sequence[float]]) -> Row:
    """Ordinary least squares on a constant and the natural log of each factor that varies."""
    varying = [name for name, values in factors.items() if len(set(values)) > 1]
    freedom = len(outcomes) - len(varying) - 1
    if not varying:
        return {"reason": "the batch size, the steps and the learning rate do not vary"}
    if freedom < 1:
        return {
            "reason": f"it takes at least {len(varying) + 2} runs, and there are {len(outcomes)}"
        }
    logs = np.log([factors[name] for name in varying]).T
    logs -= logs.mean(0)
    if np.linalg.cond(logs / logs.std(0)) > _WORST_CONDITION:
        return {"reason": "the factors vary together, so their effects cannot be told apart"}
    centred = np.array(outcomes) - np.mean(outcomes)
    inverse = np.linalg.inv(logs.T @ logs)
    slopes = inverse @ logs.T @ centred
    unexplained = np.sum((centred - logs @ slopes) ** 2)
    errors = np.sqrt(np.diag(inverse) * unexplained / freedom)
    return {
        "reason": None,
        "coefficients": {
            name: {"estimate": float(slope), "standard_error": float(error)}
            for name, slope, error in zip(varying, slopes, errors, strict=True)
        },
        "r2": float(1 - unexplained / np.sum(centred**2)),
        "degrees_of_freedom": freedom,
    }


def correlate(outcomes: Sequence[float], bounds: Sequence[float | None]) -> Row:
    """Spearman's coefficient, and how often shuffled runs give one as far from zero."""
    if None in bounds:
        return {"reason": "the bound was not measured"}
    if len(set(bounds)) == 1:
        return {"reason": f"the audited bound is {bounds[0]:.3g} in every run"}
    if len(outcomes) < 4:
        return {"reason": "it takes at least 4 runs"}
    left, right = (stats.zscore(stats.rankdata(values)) for values in (outcomes, bounds))
    shuffled = np.random.default_rng(0).permuted(np.tile(right, (_PERMUTATIONS, 1)), axis=1)
    as_far = np.sum(np.abs(shuffled @ left) >= abs(right @ left) - 1e-9)
    return {
        "reason": None,
        "spearman": float(right @ left / len(left)),
        "p_value": float((as_far + 1) / (_PERMUTATIONS + 1)),
    }
