"""A lower bound on ε from one run (Steinke, Nasr, Jagielski, arXiv 2305.08846, Corollary 5.4).

Each canary's secret is a fair coin. Under (ε, δ)-DP, few guesses at the coins can be right beyond
what randomised response at ε would allow, so many right guesses rule that ε out.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit
from scipy.stats import binom

from dpzv.privacy.randomness import SecretRandom
from dpzv.runs.audit_results import Bound

# Only the surest guesses count. This share suits faint leaks and gross ones alike.
_GUESSED_SHARE = 0.2
_FEWEST_GUESSES = 40
_LARGEST_EPSILON = 32.0
_HALVINGS = 30


def flip_coins(count: int, insecure_seed: int | None = None) -> NDArray[np.bool_]:
    """[count] fair coins, independent of the run's own noise even under the same seed."""
    return SecretRandom(insecure_seed, "@canaries").uniform(count) < 0.5


def default_guesses(canaries: int) -> int:
    return max(round(canaries * _GUESSED_SHARE), min(canaries // 2, _FEWEST_GUESSES), 1)


def confidence_each(confidence: float, bounds: int) -> float:
    """The confidence that each of several bounds needs, for their largest to have `confidence`."""
    return 1 - (1 - confidence) / max(bounds, 1)


def lower_bound(
    scores: ArrayLike,
    coins: ArrayLike,
    guesses: int,
    confidence: float,
    delta: float,
    tails: int | None = None,
) -> Bound:
    """Guess heads for the highest `scores` [canaries] and tails for the lowest.

    `tails` of the guesses are tails, by default half. The scores must come from the run's releases
    alone, and both counts must be fixed before they are seen. A score that is NaN tells nothing.
    """
    values, truth = np.asarray(scores, np.float64), np.asarray(coins, bool)
    if values.ndim != 1 or values.shape != truth.shape or not 0 < guesses <= len(values):
        raise ValueError(f"{guesses} guesses do not fit {values.shape} scores, {truth.shape} coins")
    known = values[np.isfinite(values)]
    values = np.where(np.isnan(values), np.median(known) if len(known) else 0.0, values)
    # Ties fall at random, lest the order of the canaries give their coins away.
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    tails = guesses // 2 if tails is None else min(max(tails, 0), guesses)
    lowest, highest = order[:tails], order[len(order) - (guesses - tails) :]
    correct = int((~truth[lowest]).sum() + truth[highest].sum())
    return Bound(
        canaries=len(values),
        guesses=guesses,
        correct=correct,
        confidence=confidence,
        delta=delta,
        epsilon=largest_refuted(len(values), guesses, correct, confidence, delta),
        ceiling=largest_refuted(len(values), guesses, guesses, confidence, delta),
    )


def largest_refuted(
    canaries: int, guesses: int, correct: int, confidence: float, delta: float
) -> float:
    """The largest ε under which so many right guesses are too unlikely, or 0 if there is none."""
    refuted, allowed = 0.0, _LARGEST_EPSILON
    for _ in range(_HALVINGS):
        middle = (refuted + allowed) / 2
        if p_value(canaries, guesses, correct, middle, delta) < 1 - confidence:
            refuted = middle
        else:
            allowed = middle
    return refuted


def p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """An upper bound on the chance of at least `correct` right guesses under (ε, δ)-DP."""
    accuracy = expit(epsilon)
    shortfalls = np.arange(1, correct + 1)
    near_misses = binom.pmf(correct - shortfalls, guesses, accuracy).cumsum() / shortfalls
    slack = 2 * canaries * delta * near_misses.max(initial=0.0)
    return min(float(binom.sf(correct - 1, guesses, accuracy) + slack), 1.0)
