"""A fitted client: its scores, each rounded to a few bits on a scale that it keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dpzv.data.dataset import Preprocessing
from dpzv.models.task import Task
from dpzv.vertical.sealed.basis import Basis, fit_basis, sample
from dpzv.vertical.sealed.fitting import Model, fit_randomised, fit_sums
from dpzv.vertical.sealed.queries import Directions, Queries, choose_directions

CORRECTION_PRIOR = 0.3  # a correction's prior variance, as a share of the first model's
_TAILS = (0.001, 0.003, 0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.25)
_FINEST_STEP = 1e-6


@dataclass(frozen=True)
class Scorer:
    """What a client has learned in the rounds so far. Each round gives a new scorer.

    Every `matrix` is [rows, inputs] from `PartyDataset.encode`. Only `codes` takes other rows
    than the training rows.
    """

    basis: Basis
    bits: int
    models: tuple[Model, ...] = ()
    scales: tuple[Tensor, ...] = ()  # a round's [2, scores]: the score of code 0, and the step

    @classmethod
    def start(cls, matrix: Tensor, preprocessing: Preprocessing, bits: int) -> "Scorer":
        return cls(fit_basis(matrix, preprocessing), bits)

    def directions(self, matrix: Tensor, task: Task, scores: int, noise_std: float) -> Directions:
        """The next round's. Later rounds look closer at the columns that mattered in the first."""
        variances = CORRECTION_PRIOR * self.models[0].variances if self.models else None
        return choose_directions(self.basis, matrix, task, scores, noise_std, variances)

    def after_sums(
        self,
        matrix: Tensor,
        task: Task,
        scores: int,
        noise_std: float,
        queries: Queries,
        sums: Tensor | None,
    ) -> "Scorer":
        """With one more round. `sums` is [K, target columns], or None if the release was lost."""
        # Later targets are the head's residuals. The client's own logits are its best guess at
        # the head's, which it needs only to judge how far a row's prediction can move.
        offsets = self.models[0].logits(self.basis, matrix) if self.models else None
        model = fit_sums(self.basis, queries, sums, noise_std, task, scores, offsets)
        return self._with(model, matrix)

    def after_labels(
        self, matrix: Tensor, task: Task, scores: int, labels: Tensor, keep: float
    ) -> "Scorer":
        """With its one round under randomised labels. See `fit_randomised`."""
        return self._with(fit_randomised(self.basis, matrix, labels, keep, task, scores), matrix)

    def codes(self, matrix: Tensor) -> Tensor:
        """[rows, rounds × scores] int64 below 2^bits, with the rounds in order."""
        weights = torch.cat([model.weights for model in self.models], dim=1)
        low, step = torch.cat(self.scales, dim=1)
        return _round(self.basis.project(matrix, weights), low, step, self.bits).long()

    def state_dict(self) -> dict[str, Tensor]:
        state = {"bits": torch.tensor(self.bits), **self.basis.state_dict()}
        for index, (model, scale) in enumerate(zip(self.models, self.scales, strict=True)):
            for name, tensor in {**vars(model), "scale": scale}.items():
                state[f"{index}.{name}"] = tensor.clone(memory_format=torch.contiguous_format)
        return state

    @classmethod
    def restore(cls, state: Mapping[str, Tensor]) -> "Scorer":
        rounds = range(sum(name.endswith(".scale") for name in state))
        models = (
            Model(*(state[f"{index}.{name}"] for name in Model.__annotations__)) for index in rounds
        )
        scales = (state[f"{index}.scale"] for index in rounds)
        return cls(Basis(state), int(state["bits"]), tuple(models), tuple(scales))

    def _with(self, model: Model, matrix: Tensor) -> "Scorer":
        scale = fit_scale(self.basis.project(sample(matrix), model.weights), self.bits)
        return replace(self, models=(*self.models, model), scales=(*self.scales, scale))


def fit_scale(scores: Tensor, bits: int) -> Tensor:
    """[rows, scores] to [2, scores]: the lowest of 2^bits evenly spaced levels, and their step.

    The levels are even, so that a head can be linear in the codes. They leave out as much of each
    tail as gives the least mean absolute error, and always a few extreme rows.
    """
    tails = torch.tensor(_TAILS, dtype=scores.dtype)
    lows, highs = (
        scores.nan_to_num().quantile(torch.stack([tails, 1 - tails]).flatten(), 0).chunk(2)
    )
    steps = ((highs - lows) / (2**bits - 1)).clamp(min=_FINEST_STEP)
    errors = [
        (low + step * _round(scores, low, step, bits) - scores).abs().mean(0)
        for low, step in zip(lows, steps, strict=True)
    ]
    best = torch.stack(errors).argmin(0, keepdim=True)
    return torch.cat([lows.gather(0, best), steps.gather(0, best)])


def _round(scores: Tensor, low: Tensor, step: Tensor, bits: int) -> Tensor:
    return ((scores - low) / step).nan_to_num(0.0).round().clamp(0, 2**bits - 1)
