"""What a step releases and what each canary would add to it, in the same few coordinates."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dpzv.finetuning.job import Job
from dpzv.finetuning.recipe import Recipe
from dpzv.finetuning.training import Learner
from dpzv.finetuning.zeroth_order import ZerothOrder
from dpzv.privacy.clipping import clip_rows
from dpzv.zeroth.estimators import trainable

# The canaries' gradients are held in at most this many floats: beyond it, on some weights only.
_MOST_FLOATS = 10**8
_SURVEYED_ROWS = 16
_PIECE = 2**14


class View(Protocol):
    def shares(self, step: int) -> Tensor:
        """[rows, n]: what each of the view's rows would add to the step's sum."""

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        """[n]: the learner's noisy sum over `rows`."""


def view(job: Job, recipe: Recipe, learner: Learner, rows: list[int]) -> View:
    if isinstance(learner, ZerothOrder):
        return _Slopes(recipe, learner, rows)
    return _Gradients(job, recipe, learner, rows)


class _Slopes:
    def __init__(self, recipe: Recipe, learner: ZerothOrder, rows: list[int]) -> None:
        self._recipe, self._learner, self._rows = recipe, learner, rows
        self._unit = (learner.clip or 1.0) if recipe.adaptive else 1.0

    def shares(self, step: int) -> Tensor:
        slopes = self._learner.slopes(step, "train", self._rows).double()
        return clip_rows(slopes / self._unit, self._recipe.plan.noise.clip)

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        slopes = self._learner.release(step, rows)[: self._recipe.directions]
        return slopes.double() * self._recipe.plan.divisor


class _Gradients:
    """The coordinates are an orthonormal basis of the rows' gradients, so noise stays white."""

    def __init__(self, job: Job, recipe: Recipe, learner: Learner, rows: list[int]) -> None:
        self._job, self._plan, self._learner = job, recipe.plan, learner
        self._weights = list(trainable(job.subject.module).values())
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

    def shares(self, step: int) -> Tensor:
        return self._shares

    def release(self, step: int, rows: Sequence[int]) -> Tensor:
        self._learner.release(step, rows)
        mean = self._flat([weight.grad for weight in self._weights])[self._watched]
        self._job.subject.module.zero_grad()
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
        (losses,) = self._job.subject.passes("train", [row])
        parts = torch.autograd.grad(losses().sum(), self._weights, allow_unused=True)
        gradient, clip = self._flat(parts).nan_to_num_(0.0, 0.0, 0.0), self._plan.noise.clip
        return gradient.mul_(clip / max(gradient.norm().item(), clip)) if clip else gradient

    def _flat(self, parts: Sequence[Tensor | None]) -> Tensor:
        pairs = zip(parts, self._weights, strict=True)
        return torch.cat([(torch.zeros_like(w) if p is None else p).flatten() for p, w in pairs])
