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
    return _finite(rows * _scales(_squares(rows).sqrt_(), clip)[:, None])


def clipped_sum(rows: Tensor, clip: float | None) -> Tensor:
    """[n], the sum of `clip_rows`."""
    rows = rows.double()
    return _scales(_squares(rows).sqrt_(), clip) @ _finite(rows)


def clipped_outer_sum(layers: Sequence[Factors], clip: float | None) -> Tensor:
    """`clipped_sum` of the rows' flattened outer products, without building them.

    A row is clipped jointly over all layers, using ‖a ⊗ b‖ = ‖a‖‖b‖.
    """
    layers = [(_own_copy(left), _own_copy(right)) for left, right in layers]
    squares = [_squares(left).mul_(_squares(right)) for left, right in layers]
    scales = _scales(sum(squares[1:], start=squares[0]).sqrt_(), clip)[:, None]
    sums = []
    for left, right in layers:
        # The narrower factor takes the scales, and goes first, where the product is faster.
        narrow, wide = sorted((left, right), key=lambda factor: factor.shape[1])
        total = narrow.mul_(scales).nan_to_num_(0, 0, 0).T @ wide.nan_to_num_(0, 0, 0)
        sums.append((total if narrow is left else total.T).flatten())
    return torch.cat(sums) if len(sums) > 1 else sums[0]


def _own_copy(factor: Tensor) -> Tensor:
    return factor.to(torch.float64, copy=True)


def _squares(rows: Tensor) -> Tensor:
    """[rows] squared norms. `vector_norm` is ten times slower unless each row is contiguous."""
    squares: Tensor = torch.linalg.vecdot(rows, rows)
    return squares


def _scales(norms: Tensor, clip: float | None) -> Tensor:
    """At most 1, and zero for a norm that is NaN or inf."""
    if clip is None:
        return norms.isfinite().double()
    return norms.clamp(min=clip).reciprocal_().mul_(clip).nan_to_num_(0.0)


def _finite(values: Tensor) -> Tensor:
    # A zero scale alone would leave 0 × NaN.
    return torch.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
