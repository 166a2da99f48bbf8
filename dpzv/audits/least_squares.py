"""The attackers' two tools: ridge regression from a few known rows, and matrix factorisation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_PENALTIES = (1e-7, 1e-5, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)  # rows are scaled to norm 1
_POWER_STEPS = 16
_FEWEST_SWEEPS, _MOST_SWEEPS = 8, 40
_PROGRESS = 0.9  # sweeps go on while each shrinks the misfit to this share
_FIRST_NOISE, _LEAST_NOISE = 0.1, 1e-5  # a measurement's variance, where its size is 1


def ridge_predictions(known: Tensor, targets: Tensor, others: Tensor) -> Iterator[Tensor]:
    """[others, outputs] from `targets` [known, outputs], by a linear and by a curved model.

    Both are kernel ridge regressions, whose penalty is chosen by leaving one known row out.
    """
    count, mean = len(known), targets.double().mean(0)
    rows = torch.cat([known, others]).double().nan_to_num_(0, 0, 0)
    rows -= rows[:count].mean(0)
    rows /= rows[:count].square().sum(1).mean().sqrt().clamp(min=1e-300)
    weights, intercept = _ridge(rows[:count] @ rows[:count].T, targets - mean)
    yield rows[count:] @ (rows[:count].T @ weights) + (intercept + mean)
    halves = rows.square().sum(1) / 2
    kernel = (rows @ rows[:count].T).sub_(halves[:, None]).sub_(halves[:count]).exp_()
    weights, intercept = _ridge(kernel[:count], targets - mean)
    yield kernel[count:] @ weights + (intercept + mean)


def r2_score(predicted: Tensor, truth: Tensor) -> float | None:
    """R²: the share of the variance of `truth` [rows, n] that is predicted, if there is any."""
    variance = float((truth - truth.mean(0)).square().sum())
    return 1 - float((predicted - truth).square().sum()) / variance if variance > 1e-9 else None


def _ridge(kernel: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [known, outputs] and intercept, from a kernel [known, known]."""
    values, vectors = torch.linalg.eigh(kernel + 1)  # the 1 frees the intercept
    inverses = 1 / (values.clamp(min=0) + values.new_tensor(_PENALTIES)[:, None])
    weights = vectors @ (inverses[..., None] * (vectors.T @ targets))  # for each penalty
    left_out = weights / (inverses @ vectors.square().T)[..., None]
    best = weights[left_out.square().sum((1, 2)).argmin()]
    return best, best.sum(0)


class View(NamedTuple):
    rows: Tensor  # [n] distinct
    values: Tensor  # [n, measurements]


def factorise(views: Sequence[View], rows: int, rank: int) -> Tensor:
    """[rows, rank], with about the inner products that the rows' features have.

    An upload is nearly linear in its rows' features: Y = X·W, with a secret W of its own. But
    batches overlap from epoch to epoch, so alternating least squares finds X up to one linear map,
    which a few known rows then fix.
    """
    stacks = _stacked([View(view.rows, _standardised(view.values)) for view in views])
    present = torch.zeros(rows, len(views))
    for number, members in enumerate(each for stack in stacks for each in stack.rows):
        present[members, number] = 1
    factors, noise = _spectral_start(stacks, rows, rank), _FIRST_NOISE
    rank = factors.shape[1]
    identity, entries = torch.eye(rank), sum(view.values.numel() for view in views)
    for sweep in range(1, _MOST_SWEEPS + 1):
        factors = _whitened(factors)
        parts, pulls, misfit = [], torch.zeros(rows, rank), 0.0
        for members, values in stacks:
            own = functional.embedding(members, factors)
            inputs = own - own.mean(1, keepdim=True)
            gram = torch.baddbmm(identity, inputs.mT, inputs, beta=noise * rank)
            weights = _solve(gram, inputs.mT @ values)
            residual = values - inputs @ weights
            misfit += float(residual.square().sum())
            parts.append(weights @ weights.mT)
            pull = (residual + own @ weights) @ weights.mT
            pulls.index_add_(0, members.flatten(), pull.flatten(0, 1))
        grams = torch.cat(parts)
        earlier, noise = noise, max(misfit / entries, _LEAST_NOISE)
        metric = grams.sum(0)
        floor = noise + 1e-6 * float(metric.trace()) / len(views)  # keeps float32 solvable
        systems = (present @ grams.flatten(1)).view(rows, rank, rank).add_(identity, alpha=floor)
        factors = _solve(systems, pulls[..., None])[..., 0]
        if sweep >= _FEWEST_SWEEPS and noise > _PROGRESS * earlier:
            break
    sizes, axes = torch.linalg.eigh(metric)
    scaled: Tensor = factors @ axes * sizes.clamp(min=0).sqrt()
    return scaled


def _solve(systems: Tensor, sides: Tensor) -> Tensor:
    """Symmetric positive systems. One that rounding has spoilt gives zeros."""
    return torch.cholesky_solve(sides, torch.linalg.cholesky_ex(systems).L).nan_to_num_(0, 0, 0)


def _standardised(values: Tensor) -> Tensor:
    values = values.nan_to_num(0, 0, 0)
    values = values - values.mean(0)
    return values / values.square().mean().sqrt().clamp(min=1e-12)


def _stacked(views: Sequence[View]) -> list[View]:
    """Those of one shape along a new first dimension, so that one product serves them all."""
    groups = defaultdict(list)
    for view in views:
        groups[view.values.shape].append(view)
    return [View(*map(torch.stack, zip(*group, strict=True))) for group in groups.values()]


def _spectral_start(stacks: Sequence[View], rows: int, rank: int) -> Tensor:
    """The vectors that lie in the most views' spans, by power iteration.

    Spans rather than values: else one batch's share of a strong factor outweighs a weak factor.
    """
    spans = [View(stack.rows, _span(stack.values)) for stack in stacks]
    basis = torch.randn(rows, min(rank, rows - 1), generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_STEPS):
        product = torch.zeros_like(basis)
        for members, span in spans:
            within = span @ (span.mT @ functional.embedding(members, basis))
            product.index_add_(0, members.flatten(), within.flatten(0, 1))
        basis = torch.linalg.qr(product).Q
    return basis


def _span(values: Tensor) -> Tensor:
    """Nearly orthonormal columns. Those that only rounding has filled stay near zero."""
    sizes, axes = torch.linalg.eigh(values.mT @ values)
    floor = 1e-3 * sizes.mean(1, keepdim=True) + 1e-12
    span: Tensor = values @ axes / (sizes.clamp(min=0) + floor).sqrt()[:, None]
    return span


def _whitened(factors: Tensor) -> Tensor:
    basis = torch.linalg.qr(functional.pad(factors, (1, 0), value=1.0)).Q
    whitened: Tensor = basis[:, 1:] * len(factors) ** 0.5
    return whitened
