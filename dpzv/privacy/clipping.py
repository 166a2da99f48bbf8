"""Bounds on what one row can contribute. All of it is float64, and rows never mix."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

# One layer's per-row gradient is the outer product of [rows, m] and [rows, n].
Factors = tuple[Tensor, Tensor]


class RowGradients(Protocol):
    """Some rows' gradients for each of a model's tensors, in whatever form is cheapest."""

    def norms(self) -> Tensor:
        """[rows] float64: no less than each row's norm over all tensors, or not finite."""

    def add_to(self, totals: Iterable[Tensor], scales: Tensor) -> Iterator[Tensor]:
        """Yield each float64 total plus Σ scales[row]·gradient[row], less the rows scaled by 0."""


def add_clipped(
    totals: Iterable[Tensor], gradients: RowGradients, clip: float | None
) -> Iterator[Tensor]:
    """Each tensor's total plus its share of the rows' gradients, clipped jointly."""
    return gradients.add_to(totals, _scales(gradients.norms(), clip))


def clip_rows(rows: Tensor, clip: float | None) -> Tensor:
    """Scale each of [rows, n] to norm at most `clip`. A non-finite row becomes zero."""
    rows = rows.double()
    return _finite(rows * _scales(torch.linalg.vector_norm(rows, dim=1), clip)[:, None])


def clipped_sum(rows: Tensor, clip: float | None) -> Tensor:
    """[n], the sum of `clip_rows`."""
    rows = rows.double()
    return _scales(torch.linalg.vector_norm(rows, dim=1), clip) @ _finite(rows)


def clipped_outer_sum(layers: Sequence[Factors], clip: float | None) -> Tensor:
    """`clipped_sum` of the rows' flattened outer products, without building them.

    A row is clipped jointly over all layers, using ‖a ⊗ b‖ = ‖a‖‖b‖.
    """
    layers = [(left.double(), right.double()) for left, right in layers]
    norms = [
        torch.linalg.vector_norm(left, dim=1) * torch.linalg.vector_norm(right, dim=1)
        for left, right in layers
    ]
    scales = _scales(torch.linalg.vector_norm(torch.stack(norms), dim=0), clip)[:, None]
    return torch.cat(
        [(_finite(left * scales).T @ _finite(right)).flatten() for left, right in layers]
    )


def _scales(norms: Tensor, clip: float | None) -> Tensor:
    """At most 1, and zero for a norm that is NaN or inf."""
    if clip is None:
        return norms.isfinite().double()
    return norms.clamp(min=clip).reciprocal_().mul_(clip).nan_to_num_(0.0)


def _finite(values: Tensor) -> Tensor:
    # A zero scale alone would leave 0 × NaN.
    return torch.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
