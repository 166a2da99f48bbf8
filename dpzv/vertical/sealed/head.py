"""The server's private head, on its own columns and the clients' codes.

It is fitted as a client's model is, from one noisy release of sums a round or from the randomised
labels. `_exact_sums` is the only place where a true label is read.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from dpzv.data.dataset import Preprocessing
from dpzv.models.refit import Refit
from dpzv.models.task import Task
from dpzv.vertical.sealed.basis import Basis, fit_basis
from dpzv.vertical.sealed.fitting import fit_randomised, fit_sums
from dpzv.vertical.sealed.likelihood import Likelihood
from dpzv.vertical.sealed.packing import TARGET_SCALE
from dpzv.vertical.sealed.queries import Queries, choose_directions, make_queries
from dpzv.vertical.sealed.targets import integer_targets, target_columns

# Exact float64 sums, which one label moves by at most `sensitivity(task)`, to the noisy sums. It
# gives None for a release that was lost.
Release = Callable[[Tensor], Tensor | None]

_MOST_CONTRASTS = 32
_CORRECTION_PRIOR = 0.1
# The logits' expected spread from a round's codes, in prior standard deviations of a weight.
_FIRST_WEIGHT, _LATER_WEIGHT = 1.4, 0.3


def head_inputs(own: Tensor, codes: Sequence[Tensor], bits: int) -> Tensor:
    """[rows, inputs] for both heads: the server's encoded columns, then the codes, within ±2.

    `codes` are [rows, scores] each: every client's first round, then every client's second.
    """
    levels = [code.float() * (4 / (2**bits - 1)) - 2 for code in codes]
    return torch.cat([own.float(), *levels], dim=1)


class _Stage(nn.Module):
    weights: Tensor  # [features, classes]

    def __init__(self, basis: Basis, weights: Tensor) -> None:
        super().__init__()
        self.basis = basis
        self.register_buffer("weights", weights.contiguous())


class PrivateHead(nn.Module):
    """The sum of one model for each round. Each reads only the inputs that its round had.

    After self-training, the `student` predicts in place of that sum.
    """

    def __init__(
        self, task: Task, stages: Sequence[_Stage] = (), student: Refit | None = None
    ) -> None:
        super().__init__()
        self.task = task
        self.student = student
        self.stages = tuple(stages)
        for index, stage in enumerate(stages):
            self.add_module(str(index), stage)

    @classmethod
    def restore(cls, task: Task, state: Mapping[str, Tensor]) -> "PrivateHead":
        stages = []
        for index in range(sum(name.endswith(".weights") for name in state)):
            basis = {name.removeprefix(f"{index}.basis."): tensor for name, tensor in state.items()}
            stages.append(_Stage(Basis(basis), state[f"{index}.weights"]))
        student = {name[8:]: t for name, t in state.items() if name.startswith("student.")}
        return cls(task, stages, Refit.of_networks(student) if student else None)

    def forward(self, inputs: Tensor) -> Tensor:
        """[rows, inputs] to [rows, outputs] for `Task.scores`."""
        if self.student is not None:
            outputs: Tensor = self.student(inputs)
            return outputs
        logits = self.logits(inputs)
        if not self.task.classes:
            return 2 * Likelihood(self.task).means(logits)[:, 1:] - 1
        # The minimum of a weighted loss is the unweighted one with its odds tilted by the weights.
        weights = self.task.class_weights
        return logits + logits.new_tensor(weights).log() if weights else logits

    def logits(self, inputs: Tensor) -> Tensor:
        """[rows, classes], where a regression has two."""
        logits = torch.zeros(len(inputs), Likelihood(self.task).classes)
        for stage in self.stages:
            logits += stage.basis.project(inputs, stage.weights)
        return logits

    def targets(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The `integer_targets` of the next round: this head's residuals on the training rows."""
        return _residuals(self.task, labels, self.logits(inputs))

    def after_release(
        self,
        inputs: Tensor,
        preprocessing: Preprocessing,
        codes: int,
        labels: Tensor,
        noise_std: float,
        release: Release,
    ) -> "PrivateHead":
        """The head after one more round. It calls `release` once, which must add `noise_std`.

        `inputs` are the training rows, and their last `codes` columns are all the codes so far.
        `preprocessing` is that of the server's own columns, and `labels` are `Task.targets`.
        """
        task, basis = self.task, fit_basis(inputs, preprocessing, codes)
        variances = Likelihood(task).prior(basis.width) * (_CORRECTION_PRIOR if self.stages else 1)
        directions = choose_directions(basis, inputs, task, self._rank, noise_std, variances)
        queries = make_queries(basis, inputs, directions)
        guess = self._guess(basis, codes)
        offsets = self.logits(inputs) + basis.project(inputs, guess).float()
        sums = release(_exact_sums(queries, task, labels, offsets))
        model = fit_sums(basis, queries, sums, noise_std, task, self._rank, offsets)
        stage = _Stage(basis, guess + model.weights @ model.contrasts.T)
        return PrivateHead(task, [*self.stages, stage])

    def after_labels(
        self, inputs: Tensor, preprocessing: Preprocessing, codes: int, labels: Tensor, keep: float
    ) -> "PrivateHead":
        """The head from the randomised `labels` alone. See `fit_randomised`."""
        basis = fit_basis(inputs, preprocessing, codes)
        guess = self._guess(basis, codes)
        offsets = basis.project(inputs, guess).float()
        model = fit_randomised(basis, inputs, labels, keep, self.task, self._rank, offsets)
        return PrivateHead(self.task, [_Stage(basis, guess + model.weights @ model.contrasts.T)])

    @property
    def _rank(self) -> int:
        return min(max(self.task.outputs - 1, 1), _MOST_CONTRASTS)

    def _guess(self, basis: Basis, codes: int) -> Tensor:
        """[features, classes]: the prior mean. A lone score is known to rise with the label."""
        likelihood = Likelihood(self.task)
        guess = torch.zeros(basis.width, likelihood.classes, dtype=torch.float64)
        known = len(self.stages[-1].basis.component_inputs) if self.stages else None
        new = codes if known is None else len(basis.component_inputs) - known
        if self.task.outputs <= 2 and new:
            end = basis.width - basis.pairs.shape[1]
            spread = _LATER_WEIGHT if self.stages else _FIRST_WEIGHT
            guess[end - new : end, -1] = spread * (likelihood.prior(new + 1)[1:] / new).sqrt()
        return guess


def _residuals(task: Task, labels: Tensor, logits: Tensor) -> Tensor:
    return integer_targets(task, labels, Likelihood(task).means(logits)[:, -target_columns(task) :])


def _exact_sums(queries: Queries, task: Task, labels: Tensor, logits: Tensor) -> Tensor:
    """No row of Q has a norm above 1 whatever the codes are, so one label moves these by D."""
    return queries.sums(_residuals(task, labels, logits)) / TARGET_SCALE
