"""A model that is linear in Φ, from noisy sums or from randomised labels.

For a canonical link the labels enter the likelihood's slope through Qᵀt alone, so one release
serves every Newton step. Each step takes the posterior mean, allowing for the noise. The prior
variance of each group of features is fitted along the way (MacKay, "Bayesian interpolation",
1992), which quietens columns that tell nothing. All of it is post-processing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dpzv.models.task import Task
from dpzv.vertical.sealed.basis import Basis
from dpzv.vertical.sealed.likelihood import Likelihood
from dpzv.vertical.sealed.queries import Queries, choose_directions, make_queries

_STEPS = 12
_LONGEST_STEP = 1.5  # the root mean square change of the scores
_TOLERANCE = 0.01
_CURVATURE_WORK = 1e10  # rows × unknowns², beyond which the curvature comes from a sample
_GROUP_TRUST = 1.0  # how many weights' worth of evidence a group's variance needs to stray
_PRIOR_TRUST = 1.0  # the same for the variance of all groups
_SMALLEST_VOTE = 0.03  # so that idle groups cannot drag that variance to zero


@dataclass(frozen=True)
class Model:
    """Its scores are Φ·weights, and its logits are scores·contrastsᵀ."""

    weights: Tensor  # [features, scores]
    contrasts: Tensor  # [classes, scores]
    variances: Tensor  # [features]: the prior, as fitted

    def logits(self, basis: Basis, matrix: Tensor) -> Tensor:
        """[rows, classes], in float32."""
        weights = (self.weights @ self.contrasts.T).float()
        return torch.cat([features @ weights for features in basis.chunks(matrix)])


def fit_sums(
    basis: Basis,
    queries: Queries,
    sums: Tensor | None,
    noise_std: float,
    task: Task,
    scores: int,
    offsets: Tensor | None = None,
) -> Model:
    """From `sums` [K, target columns] = Qᵀt + noise. Without them, every score is 0.

    The targets t are centred labels, or the residuals of the logits `offsets` [rows, classes].
    The model is then a correction to those.
    """
    likelihood = Likelihood(task)
    if offsets is None:
        offsets = torch.zeros(len(queries.integers), likelihood.classes)
    if sums is None:
        variances = queries.directions.variances
        weights = variances.new_zeros(len(variances), scores)
        return Model(weights, variances.new_zeros(likelihood.classes, scores), variances)
    sums = torch.cat([-sums, sums], dim=1) if likelihood.classes == 2 else sums
    start = likelihood.means(offsets)

    def residuals(rows: slice, logits: Tensor) -> Tensor:
        return start[rows] - likelihood.means(logits)

    problem = _Problem(queries, likelihood, offsets, residuals, sums.double(), noise_std)
    return problem.solve(basis.groups, scores)


def fit_randomised(
    basis: Basis,
    matrix: Tensor,
    labels: Tensor,
    keep: float,
    task: Task,
    scores: int,
    offsets: Tensor | None = None,
) -> Model:
    """From [rows] class indices, each of which is the true one with chance `keep`.

    For a regression they are 0 or 1: the end of the range that the label was rounded to. With
    `offsets` [rows, classes], the model is a correction to those logits.
    """
    likelihood = Likelihood(task, keep)
    # Nothing is asked here. Q only serves as a compact copy of Φ's leading directions.
    queries = make_queries(basis, matrix, choose_directions(basis, matrix, task, scores, 0.0))

    def residuals(rows: slice, logits: Tensor) -> Tensor:
        return likelihood.residuals(logits, labels[rows])

    if offsets is None:
        offsets = torch.zeros(len(matrix), likelihood.classes)
    sums = torch.zeros(queries.integers.shape[1], likelihood.classes, dtype=torch.float64)
    problem = _Problem(queries, likelihood, offsets, residuals, sums, 0.0, clipped=False)
    return problem.solve(basis.groups, scores)


@dataclass(frozen=True)
class _Problem:
    """Find β [K, scores] at which `sums` + Qᵀ·`residuals` is no more than noise.

    The scores are Z·β, where Z is Q before its rows were clipped. Unless `clipped`, Z takes the
    place of Q too.
    """

    queries: Queries
    likelihood: Likelihood
    offsets: Tensor
    residuals: Callable[[slice, Tensor], Tensor]
    sums: Tensor
    noise_std: float
    clipped: bool = True

    def solve(self, groups: Tensor, scores: int) -> Model:
        directions = self.queries.directions
        gram = self._gram()
        contrasts = self._contrasts(gram, scores)
        beta = torch.zeros(len(gram), scores, dtype=torch.float64)
        variances = directions.variances
        for step in range(_STEPS):
            slope = self._slope(beta @ contrasts.T) @ contrasts
            curvature = self._curvature(beta, contrasts)
            observed = slope.flatten() + curvature @ beta.flatten()
            for _ in range(3 if scores == 1 else 1):
                weights, determined = self._posterior(observed, curvature, variances)
                if step:  # the first curvature is too far from the truth to judge a prior by
                    variances = _refit_prior(directions.variances, groups, weights, determined)
            change = directions.loadings @ weights - beta
            length = math.sqrt(float((change * (gram @ change)).sum(0).mean()))
            damping = 1.0 if step < _STEPS // 2 else 0.6
            beta += change * min(damping, _LONGEST_STEP / (length + 1e-9))
            if step > 1 and length < _TOLERANCE:
                break
        if scores > 1:  # uncorrelated scores lose the least by being rounded one by one
            turn = torch.linalg.eigh(beta[1:].T @ gram[1:, 1:] @ beta[1:]).eigenvectors.flip(1)
            beta, contrasts = beta @ turn, contrasts @ turn
        return Model(directions.axes @ beta, contrasts, variances)

    def _gram(self) -> Tensor:
        """[K, K]: the mean of z·zᵀ over the rows."""
        count, size = self.queries.integers.shape
        step = math.ceil(count * size**2 / _CURVATURE_WORK)
        gram = torch.zeros(size, size, dtype=torch.float64)
        for rows, chunk in self.queries.chunks(step):
            design = chunk / self.queries.row_scales[rows]
            gram += design.T @ design
        return gram / math.ceil(count / step)

    def _contrasts(self, gram: Tensor, scores: int) -> Tensor:
        """[classes, scores]: the differences between classes that the features explain best."""
        classes = self.likelihood.classes
        if classes == 2:
            return torch.tensor([[-0.5], [0.5]], dtype=torch.float64)
        slope = self._slope(torch.zeros_like(self.sums))
        slope -= slope.mean(1, keepdim=True)
        floor = self.noise_std**2 * classes / len(self.offsets) + 1e-9
        explained = slope.T @ (slope / (gram.diag()[:, None] + floor))
        # Moving all logits together changes nothing, so that direction is put last.
        explained -= explained.trace() + 1
        axes: Tensor = torch.linalg.eigh(explained).eigenvectors
        return axes.flip(1)[:, :scores]

    def _slope(self, weights: Tensor) -> Tensor:
        """[K, classes]: the slope of the log-likelihood, where the logits are Z·weights."""
        slope = self.sums.clone()
        for rows, chunk in self.queries.chunks():
            scales = self.queries.row_scales[rows]
            residuals = self.residuals(rows, self.offsets[rows] + chunk @ weights.float() / scales)
            slope += chunk.T @ (residuals if self.clipped else residuals / scales)
        return slope

    def _curvature(self, beta: Tensor, contrasts: Tensor) -> Tensor:
        """[K × scores, K × scores]: how fast the slope falls as β grows."""
        (size, scores), count = beta.shape, len(self.offsets)
        step = math.ceil(count * beta.numel() ** 2 / _CURVATURE_WORK)
        weights = (beta @ contrasts.T).float()
        total = torch.zeros(size, scores, size, scores, dtype=torch.float64)
        for rows, chunk in self.queries.chunks(step):
            design = chunk / self.queries.row_scales[rows]
            logits = self.offsets[rows] + design @ weights
            each = self.likelihood.curvature(logits, contrasts.float())
            left = chunk if self.clipped else design
            for first in range(scores):
                for second in range(first + 1):
                    block = left.T @ (design * each[:, first, second, None])
                    total[:, first, :, second] += block
                    if second < first:
                        total[:, second, :, first] += block
        return total.view(beta.numel(), -1) * (count / math.ceil(count / step))

    def _posterior(
        self, observed: Tensor, curvature: Tensor, variances: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean weights [features, scores], if `observed` = curvature·β + noise.

        With them comes [features], how many of each feature's weights the data has determined.
        """
        loadings = self.queries.directions.loadings
        size, scores = len(loadings), len(observed) // len(loadings)
        prior = (loadings * variances) @ loadings.T
        spread = curvature @ (prior @ curvature.view(size, -1)).view_as(curvature)
        shrunk = float(self.queries.row_scales.mean()) if self.clipped else 1.0
        spread += curvature * (self.likelihood.dispersion * shrunk)
        spread.diagonal().add_(self.noise_std**2 + 1e-6 * float(curvature.diag().mean()) + 1e-12)
        gain = torch.linalg.solve(spread, curvature)
        weights = variances[:, None] * (loadings.T @ (observed @ gain).view(size, scores))
        precision = curvature.view(size, -1) @ gain.T.reshape(size, -1).T
        return weights, variances * (loadings * (precision @ loadings)).sum(0)


def _refit_prior(start: Tensor, groups: Tensor, weights: Tensor, determined: Tensor) -> Tensor:
    """[features] variances: each group's mean square weight, drawn towards the other groups'.

    Group 0 is the constant, whose variance stays as it was at the `start`.
    """
    squares = groups.bincount(weights.square().sum(1) / start)[1:]
    counts = groups.bincount(determined.clamp(min=0))[1:]
    own = (squares + _SMALLEST_VOTE * counts + 1e-9) / (counts + 1e-9)
    votes = counts / (counts + _GROUP_TRUST)
    usual = ((votes * own.log()).sum() / (votes.sum() + _PRIOR_TRUST)).exp()
    factors = (squares + _GROUP_TRUST * usual) / (counts + _GROUP_TRUST)
    return start * torch.cat([factors.new_ones(1), factors.clamp(1e-3, 1e3)])[groups]
