"""The queries Q: which weighted sums of the targets a party asks for.

Noise of one size falls on every sum, and each row has a norm of 1 to spend on them. That norm is
shared among the principal directions of Φ by water-filling, as power is among noisy channels.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.models.task import Task
from dpzv.vertical.sealed.basis import CHUNK_ROWS, Basis, sample
from dpzv.vertical.sealed.likelihood import Likelihood
from dpzv.vertical.sealed.packing import QUERY_SCALE
from dpzv.vertical.sealed.targets import target_columns

_MOST_SUMS = 512
_MOST_UNKNOWNS = 1280  # sums × scores, whose cube is the cost of a Newton step
_MOST_CELLS = 300_000_000  # rows × sums × target columns: Q's memory, and the cost of encryption
_FULL_ROWS = 0.7  # the share of rows that are scaled down to norm 1
_OPTIMISM = 1.3  # spreads the power a little wider, in case the prior is wrong
_NEGLIGIBLE = 0.002  # the share of what could be learned that is not worth its sums


def most_sums(rows: int, task: Task, scores: int) -> int:
    """The public bound on K, the number of queries in a round."""
    affordable = max(_MOST_CELLS // (max(rows, 1) * target_columns(task)), 16)
    return min(_MOST_SUMS, max(_MOST_UNKNOWNS // scores, 16), affordable)


@dataclass(frozen=True)
class Directions:
    """All that decides Q, given the rows. It is small, so a party can store it with its request."""

    axes: Tensor  # [features, K]: Q is Φ·axes, with its rows clipped
    loadings: Tensor  # [K, features]: weights on Φ to weights on Φ·axes
    variances: Tensor  # [features]: the prior of the weights on Φ

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.contiguous() for name, tensor in vars(self).items()}

    @classmethod
    def restore(cls, state: Mapping[str, Tensor]) -> "Directions":
        return cls(state["axes"], state["loadings"], state["variances"])


@dataclass(frozen=True)
class Queries:
    directions: Directions
    integers: Tensor  # [rows, K] int16: Q × QUERY_SCALE. No row's norm is above QUERY_SCALE.
    row_scales: Tensor  # [rows, 1]: by how much clipping shrank each row

    def chunks(self, step: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Every `step`-th row of Q in float32, a chunk at a time, after its place in Q."""
        for first in range(0, len(self.integers), CHUNK_ROWS * step):
            rows = slice(first, first + CHUNK_ROWS * step, step)
            yield rows, self.integers[rows].float().div_(QUERY_SCALE)

    def sums(self, targets: Tensor) -> Tensor:
        """Qᵀ·targets in float64, [K, columns]. It is exact for integer targets."""
        return torch.stack(
            [chunk.double().T @ targets[rows].double() for rows, chunk in self.chunks()]
        ).sum(0)


def choose_directions(
    basis: Basis,
    matrix: Tensor,
    task: Task,
    scores: int,
    noise_std: float,
    variances: Tensor | None = None,
) -> Directions:
    """For the training rows in `matrix`. `noise_std` is that of each sum, and may be 0."""
    likelihood = Likelihood(task)
    if variances is None:
        variances = likelihood.prior(basis.width)
    rows, spreads = sample(matrix), variances.sqrt()
    gram = torch.zeros(basis.width, basis.width, dtype=torch.float64)
    for chunk in basis.chunks(rows):
        gram += chunk.T @ chunk
    gram *= spreads * spreads[:, None] * (len(matrix) / len(rows))
    sizes, vectors = (part.flip(-1) for part in torch.linalg.eigh(gram))
    count = min(most_sums(len(matrix), task, scores), int((sizes > 1e-7 * sizes[0]).sum()))
    slope, label_variance = likelihood.slope, likelihood.slope * likelihood.dispersion
    # The constant is by far the largest direction, and under much noise would take all the power.
    wanted = sizes[:count].clamp(max=sizes[min(1, count - 1)])
    powers = water_filling(wanted, _OPTIMISM * slope, label_variance, noise_std, len(matrix))
    gains, vectors = (powers / sizes[: len(powers)]).sqrt(), vectors[:, : len(powers)]
    # An eigenvector's sign is arbitrary, and a logged release must fit a restart's queries.
    vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
    axes = spreads[:, None] * vectors * gains
    norms = torch.cat([(chunk @ axes.float()).norm(dim=1) for chunk in basis.chunks(rows)])
    clip = max(float(norms.quantile(1 - _FULL_ROWS)), 1e-6)
    return Directions(axes / clip, (vectors / spreads[:, None] / gains * clip).T, variances)


def make_queries(basis: Basis, matrix: Tensor, directions: Directions) -> Queries:
    """Q for the training rows in `matrix`."""
    integers = torch.empty(len(matrix), directions.axes.shape[1], dtype=torch.int16)
    row_scales = torch.empty(len(matrix), 1)
    axes = directions.axes.float().contiguous()  # as when restored, since layout sways rounding
    for features, out, scales in zip(
        basis.chunks(matrix), integers.split(CHUNK_ROWS), row_scales.split(CHUNK_ROWS), strict=True
    ):
        rows = features @ axes
        out.copy_(torch.from_numpy(quantise_queries(rows.numpy())))
        scales.copy_(1 / rows.norm(dim=1, keepdim=True).nan_to_num(1.0, 1.0).clamp(min=1))
    return Queries(directions, integers, row_scales)


def quantise_queries(queries: NDArray[np.floating[Any]]) -> NDArray[np.int16]:
    """[rows, directions] to integers: rows clipped to norm 1, scaled, and cut towards zero.

    A row that is not finite becomes zero, as does one whose norm overflows.
    """
    rows = queries.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    usable = np.isfinite(norms)
    rows[~usable] = 0
    rows *= (QUERY_SCALE / np.maximum(np.where(usable, norms, 1), 1))[:, None]
    return rows.astype(np.int16)


def water_filling(
    sizes: Tensor, slope: float, label_variance: float, noise_std: float, total: float
) -> Tensor:
    """The squared norms of Q's columns, for as many leading directions as are worth asking for.

    `sizes` are the prior variances of the logits along each direction, in falling order. A sum
    with power P recovers the share P·s / (P·(s + label_variance) + σ²) of its direction's variance,
    where s = size × slope². The powers add up to `total`, and maximise what is recovered.
    """
    signal, std = sizes * slope**2, max(noise_std, 1e-3)
    low, high = std / float(signal[0]), 1e15
    for _ in range(60):
        level = math.sqrt(low * high)
        powers = (std * (level * signal - std) / (signal + label_variance)).clamp(min=0)
        low, high = (level, high) if powers.sum() < total else (low, level)
    recovered = powers * signal**2 / (powers * (signal + label_variance) + std**2)
    # The first direction is the constant, which tells nothing about any row.
    tail = recovered.flip(0).cumsum(0).flip(0)[1:]
    return powers[: 1 + int((tail > _NEGLIGIBLE * tail[:1].sum()).sum())]
