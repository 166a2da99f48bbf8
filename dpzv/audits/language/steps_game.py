"""Canaries alone in the run's plan, guessed from every step's release.

The accounting holds whatever the other rows add, and wherever the weights move. So the auditor
takes the case that suits it best: the other rows add nothing, and the weights stay at their start.
The sampling, clipping and noise are the run's own. No private row is read, so no ε is spent.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from dpzv.audits.language.canaries import Canaries
from dpzv.audits.language.guessing import FEW, Array, choose_guesser
from dpzv.audits.language.model_game import present
from dpzv.audits.language.views import View, view
from dpzv.finetuning.job import Job
from dpzv.finetuning.plan import SinglePlan
from dpzv.finetuning.recipe import Recipe
from dpzv.finetuning.training import Learner
from dpzv.privacy.randomness import SecretRandom

_LARGEST_GROUP = 500
_NOISE_DRAWS = 200


def step_scores(
    job: Job,
    recipe: Recipe,
    learner: Learner,
    canaries: Canaries,
    coins: NDArray[np.bool_],
    report: Callable[[int, int], None],
) -> Array:
    """[canaries] log-likelihood ratios of heads. `learner` is left as it was found.

    Canaries hide each other in a release of few numbers, so they may play in groups, each with
    the whole plan to itself. A canary is in one group, so it bears no more than the plan's ε.
    """
    plan = recipe.plan
    groups = math.ceil(len(coins) / _group_size(recipe))
    random = SecretRandom(job.config.privacy.insecure_noise_seed, "@steps")
    scores = np.empty(len(coins))
    for group in range(groups):
        which = slice(group, len(coins), groups)
        members, slots = canaries.some(which), np.arange(len(coins))[which]
        rows, dealt = members.rows(job), members.dealt(coins[which])
        seen = view(job, recipe, learner, rows)
        noise = _noise(seen)
        gain = _gain(seen, rows, noise)
        guesser = choose_guesser(len(slots), _chance(plan), noise)
        for step in range(plan.steps):
            drawn = np.isin(slots, plan.batch(step, random))
            # Only shuffled batches are public.
            possible = drawn if plan.sampling == "shuffle" else np.ones_like(drawn)
            if possible.any():
                released = seen.release(step, present(dealt[drawn])).numpy()
                heads, tails = members.sides(rows, gain * seen.shares(step).numpy())
                guesser.hear(possible, (heads - tails)[possible], released - tails[possible].sum(0))
            report(group * plan.steps + step + 1, groups * plan.steps)
        scores[which] = guesser.scores()
    return scores


def _noise(seen: View) -> float:
    """Measured on empty batches, since the claimed noise is what is in doubt."""
    first = seen.release(0, [])
    if not len(first):
        return 0.0
    rest = (seen.release(0, []) for _ in range(_NOISE_DRAWS // len(first)))
    return torch.cat([first, *rest]).square().mean().sqrt().item()


def _gain(seen: View, rows: list[int], noise: float) -> float:
    """How many times their due the rows surely add to a release. It is 1 unless clipping fails."""
    due = seen.shares(0).sum(0)
    if not (norm := due.norm().item()):
        return 1.0
    return max(((seen.release(0, rows) @ due).item() / norm - 3 * noise) / norm, 1.0)


def _chance(plan: SinglePlan) -> float:
    """That a row which may be in a batch is in it."""
    return plan.rate if plan.sampling == "poisson" else 1.0


def _group_size(recipe: Recipe) -> int:
    """As many canaries as leave two released numbers for each unknown, or else a few."""
    plan, numbers, chance = recipe.plan, recipe.directions, _chance(recipe.plan)
    if not numbers:  # a whole gradient
        return _LARGEST_GROUP
    size = numbers / chance if chance < 1 else numbers * plan.steps / 2
    return FEW if size < 3 * FEW else min(round(size), _LARGEST_GROUP)
