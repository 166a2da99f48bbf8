"""The white-box attack: canaries alone in the run's plan, guessed from every step's release.

The accounting holds whatever the other rows add, and wherever the weights move. So the auditor
takes the case that suits it best: the other rows add nothing, the weights stay at their start, and
an adaptive clip norm has fallen so far that canaries reach it.
The sampling, clipping and noise are the run's own. No private row is read, so no ε is spent.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.audits.language.canaries import Canaries
from dpzv.audits.language.likelihood import FEW, Array, choose_attack
from dpzv.finetuning.config import FinetuneConfig
from dpzv.finetuning.gradients.clipping import Part
from dpzv.finetuning.optimisers import FirstOrderOptimiser, Optimiser, ZerothOrderOptimiser
from dpzv.finetuning.plan import Hyperparameters, SinglePlan
from dpzv.finetuning.trainer import Trainer, present
from dpzv.privacy.clipping import clip_rows
from dpzv.privacy.randomness import SecretRandom

# The canaries' gradients are held in at most this many floats: beyond it, on some weights only.
_MOST_FLOATS = 10**8
_SURVEYED_ROWS = 16
_PIECE = 2**14


class Projection(Protocol):
    """What a step releases and what each canary would add to it, in the same few coordinates."""

    def shares(self, step: int, needed: Sequence[int]) -> Tensor:
        """[rows, n]: what each projected row would add to the step's sum, if it is `needed`."""

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        """[n]: the optimiser's noisy sum over `rows`."""


def project(
    trainer: Trainer, hyperparameters: Hyperparameters, optimiser: Optimiser, rows: list[int]
) -> Projection:
    if isinstance(optimiser, ZerothOrderOptimiser):
        return _Slopes(hyperparameters, optimiser, rows)
    assert isinstance(optimiser, FirstOrderOptimiser)
    return _Gradients(trainer, hyperparameters, optimiser, rows)


class _Slopes:
    """Of the first group of directions alone, which has the most of them and of the clip norm."""

    def __init__(
        self, hyperparameters: Hyperparameters, optimiser: ZerothOrderOptimiser, rows: list[int]
    ) -> None:
        self._plan, self._optimiser, self._rows = hyperparameters.plan, optimiser, rows
        self._group = optimiser.groups[0]

    def shares(self, step: int, needed: Sequence[int]) -> Tensor:
        clip, group = self._plan.noise.clip, self._group
        # Only rows that are clipped have the same slopes whichever others are beside them.
        places = np.flatnonzero(np.isin(self._rows, needed if clip else self._rows)).tolist()
        slopes = self._optimiser.slopes(step, "train", [self._rows[at] for at in places])[0]
        shares = torch.zeros(len(self._rows), group.count, dtype=torch.float64)
        shares[places] = clip_rows(slopes.double() / group.unit, clip) * group.size
        return shares

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        slopes = self._optimiser.release(step, rows)[: self._group.count]
        return slopes.double() * self._plan.divisor


class _Gradients:
    """The coordinates are an orthonormal basis of the rows' gradients, so noise stays white."""

    def __init__(
        self,
        trainer: Trainer,
        hyperparameters: Hyperparameters,
        optimiser: FirstOrderOptimiser,
        rows: list[int],
    ) -> None:
        self._trainer, self._plan, self._optimiser = trainer, hyperparameters.plan, optimiser
        self._weights = list(trainer.trainable.weights.values())
        self._watched = self._survey(rows)
        first = self._gradient(rows[0])[self._watched]
        self._gradients = first.new_empty(len(rows), len(first))
        for index, row in enumerate(rows):
            self._gradients[index] = self._gradient(row)[self._watched]
        pieces = (piece.double() for piece in self._gradients.split(_PIECE, dim=1))
        gram = sum((piece @ piece.T).cpu() for piece in pieces)
        squares, axes = torch.linalg.eigh(gram)
        kept = squares > 1e-7 * squares[-1]
        self._shares: Tensor = axes[:, kept] * squares[kept].sqrt()
        self._basis: Tensor = axes[:, kept] / squares[kept].sqrt()

    def shares(self, step: int, needed: Sequence[int]) -> Tensor:
        return self._shares

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        self._optimiser.release(step, rows)
        mean = self._flat([weight.grad for weight in self._weights])[self._watched]
        self._trainer.trainable.module.zero_grad()
        return (self._gradients @ mean).double().cpu() @ self._basis * self._plan.divisor

    def _survey(self, rows: list[int]) -> Tensor | slice:
        """The weights in which the first few gradients are largest."""
        most = _MOST_FLOATS // len(rows)
        if sum(weight.numel() for weight in self._weights) <= most:
            return slice(None)
        energy = self._gradient(rows[0]).square_()
        for row in rows[1:_SURVEYED_ROWS]:
            energy += self._gradient(row).square_()
        return energy.topk(most, sorted=False).indices.sort().values

    def _gradient(self, row: int) -> Tensor:
        """By plain autograd and a plain clip, so that it shares no fault with the mechanism."""
        (losses,) = self._trainer.trainable.passes("train", [row])
        found = torch.autograd.grad(losses().sum(), self._weights, materialize_grads=True)
        by_weight = {
            id(w): g.nan_to_num(0.0, 0.0, 0.0) for w, g in zip(self._weights, found, strict=True)
        }
        if clip := self._plan.noise.clip:
            for weights, bound in self._optimiser.parts or [Part(self._weights, clip)]:
                own = [by_weight[id(weight)] for weight in weights]
                norm = torch.stack([each.norm() for each in own]).norm().item()
                for each in own:
                    each.mul_(bound / max(norm, bound))
        return self._flat(list(by_weight.values()))

    def _flat(self, parts: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(parts, self._weights, strict=True)
        return torch.cat([(torch.zeros_like(w) if p is None else p).flatten() for p, w in pairs])


_LARGEST_GROUP = 500
_NOISE_DRAWS = 200
_CLIP_FALL = 2.0**10  # a power of two, so that the norm comes back to the last bit


def step_scores(
    trainer: Trainer,
    hyperparameters: Hyperparameters,
    optimiser: Optimiser,
    canaries: Canaries,
    coins: NDArray[np.bool_],
    report: Callable[[int, int], None],
) -> Array:
    """[canaries] log-likelihood ratios of heads. `optimiser` is left as it was found.

    Canaries hide each other where they add much the same, so they may play in groups, each with
    the whole plan to itself. A canary is in one group, so it bears no more than the plan's ε.
    """
    with _lowered_clip(optimiser):
        return _play(trainer, hyperparameters, optimiser, canaries, coins, report)


@contextmanager
def _lowered_clip(optimiser: Optimiser) -> Iterator[None]:
    """A canary below the clip norm adds less than the accounting allows, and so hides a fault.

    Along few directions it is the canaries' sizes that tell them apart, so there the norm stays.
    """
    groups = optimiser.groups if isinstance(optimiser, ZerothOrderOptimiser) else []
    norms = [group.clip.norm for group in groups if group.clip and group.count >= FEW]
    for norm in norms:
        norm.div_(_CLIP_FALL)
    try:
        yield
    finally:
        for norm in norms:
            norm.mul_(_CLIP_FALL)


def _play(
    trainer: Trainer,
    hyperparameters: Hyperparameters,
    optimiser: Optimiser,
    canaries: Canaries,
    coins: NDArray[np.bool_],
    report: Callable[[int, int], None],
) -> Array:
    plan = hyperparameters.plan
    groups = math.ceil(len(coins) / _group_size(trainer.config))
    random = SecretRandom(trainer.config.privacy.insecure_noise_seed, "@steps")
    scores = np.empty(len(coins))
    for group in range(groups):
        which = slice(group, len(coins), groups)
        members, slots = canaries.some(which), np.arange(len(coins))[which]
        rows, chosen = members.rows(trainer), members.chosen(coins[which])
        projection = project(trainer, hyperparameters, optimiser, rows)
        noise = _noise(projection)
        gain = _gain(projection, rows, noise)
        attack = choose_attack(len(slots), _sample_rate(plan), noise)
        for step in range(plan.steps):
            drawn = np.isin(slots, plan.batch(step, random))
            # Only shuffled batches are public.
            possible = drawn if plan.sampling == "shuffle" else np.ones_like(drawn)
            if possible.any():
                released = projection.release(step, present(chosen[drawn])).numpy()
                shares = projection.shares(step, members.some(possible).rows(trainer)).numpy()
                heads, tails = members.sides(rows, gain * shares)
                attack.observe(
                    possible, (heads - tails)[possible], released - tails[possible].sum(0)
                )
            report(group * plan.steps + step + 1, groups * plan.steps)
        scores[which] = attack.scores()
    return scores


def _noise(projection: Projection) -> float:
    """Measured on empty batches, since the claimed noise is what is in doubt."""
    first = projection.release(0, [])
    if not len(first):
        return 0.0
    rest = (projection.release(0, []) for _ in range(_NOISE_DRAWS // len(first)))
    return torch.cat([first, *rest]).square().mean().sqrt().item()


def _gain(projection: Projection, rows: list[int], noise: float) -> float:
    """How many times their due the rows surely add to a release. It is 1 unless clipping fails."""
    due = projection.shares(0, rows).sum(0)
    if not (norm := due.norm().item()):
        return 1.0
    return max(((projection.release(0, rows) @ due).item() / norm - 3 * noise) / norm, 1.0)


def _sample_rate(plan: SinglePlan) -> float:
    """That a row which may be in a batch is in it."""
    return plan.sample_rate if plan.sampling == "poisson" else 1.0


def _group_size(config: FinetuneConfig) -> int:
    """Slopes and a last layer's gradients are much alike. A whole model's are nearly orthogonal."""
    return _LARGEST_GROUP if config.first_order and not config.caches_states else FEW
