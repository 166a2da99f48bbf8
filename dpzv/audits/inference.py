"""What someone who knows a few rows can predict of the others. It is the same for every view."""

from collections.abc import Iterator

import torch
from torch import Tensor

_PENALTIES = (1e-7, 1e-5, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)  # rows are scaled to norm 1


def predictions(known: Tensor, targets: Tensor, others: Tensor) -> Iterator[Tensor]:
    """[others, outputs] from `targets` [known, outputs], by a linear and by a curved model.

    Both are kernel ridge regressions, whose penalty is chosen by leaving one known row out.
    """
    rows = torch.cat([known, others]).double().nan_to_num_(0, 0, 0)
    rows -= rows[: len(known)].mean(0)
    rows /= rows[: len(known)].square().sum(1).mean().sqrt().clamp(min=1e-300)
    linear, squares = rows @ rows[: len(known)].T, rows.square().sum(1)
    distances = squares[:, None] + squares[: len(known)] - 2 * linear
    for kernel in linear, torch.exp(-distances / 2):
        yield _ridge(kernel + 1, targets.double())  # the 1 frees the intercept


def explained(predicted: Tensor, truth: Tensor) -> float | None:
    """R²: the share of the variance of `truth` [rows, n] that is predicted, if there is any."""
    variance = float((truth - truth.mean(0)).square().sum())
    return 1 - float((predicted - truth).square().sum()) / variance if variance > 1e-9 else None


def _ridge(kernel: Tensor, targets: Tensor) -> Tensor:
    """`kernel` is [known + others, known]."""
    mean = targets.mean(0)
    values, vectors = torch.linalg.eigh(kernel[: len(targets)])
    rotated = vectors.T @ (targets - mean)

    def fit(penalty: float) -> tuple[float, Tensor]:
        inverse = vectors / (values.clamp(min=0) + penalty)
        weights = inverse @ rotated
        left_out = weights / (inverse * vectors).sum(1, keepdim=True)
        return float(left_out.square().sum()), weights

    _, weights = min(map(fit, _PENALTIES), key=lambda fitted: fitted[0])
    return kernel[len(targets) :] @ weights + mean
