"""Ghost norms: the norm of each row's gradient from its factors, without building it.

A term is what one use of a weight adds to each row's gradient. For any two uses of a weight,
⟨Σ_s a_s ⊗ b_s, Σ_t c_t ⊗ d_t⟩ = Σ_s Σ_t ⟨a_s, c_t⟩·⟨b_s, d_t⟩.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

# Columns turned to float64 at a time, so that a vocabulary's width is never held twice.
BLOCK = 4096


@dataclass(frozen=True)
class Outer:
    """Σ_t left[t] ⊗ right[t] for each row, from [rows, T, m] and [rows, T, n]."""

    left: Tensor
    right: Tensor

    def build(self, gradients: Tensor) -> None:
        """Add each row's gradient to [rows, m, n]."""
        gradients.baddbmm_(self.left.mT.to(gradients.dtype), self.right.to(gradients.dtype))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        """Add the rows' gradients, times [rows] `scales`, to the float64 [m, n]."""
        where, right = _scaled(self.right, scales)
        for block, left in zip(total.split(BLOCK), self.left.split(BLOCK, dim=2), strict=True):
            block.addmm_(left[where].double().T, right)


@dataclass(frozen=True)
class Lookup:
    """An `Outer` whose left factor is one-hot, at [rows, T] `tokens`."""

    tokens: Tensor
    right: Tensor

    def build(self, gradients: Tensor) -> None:
        index = self.tokens[:, :, None].expand_as(self.right)
        gradients.scatter_add_(1, index, self.right.to(gradients.dtype))

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        where, right = _scaled(self.right, scales)
        total.index_add_(0, self.tokens[where], right)


@dataclass(frozen=True)
class Dense:
    """Each row's gradient itself: [rows, *the weight's shape]."""

    values: Tensor

    def build(self, gradients: Tensor) -> None:
        gradients.add_(self.values)

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        kept = scales.nonzero()[:, 0]
        for block, values in zip(total.view(-1).split(BLOCK), self._blocks(), strict=True):
            block.addmv_(values[kept].double().T, scales[kept])

    def squared_norms(self) -> Tensor:
        """[rows] float64."""
        total = self.values.new_zeros(len(self.values), dtype=torch.float64)
        for values in self._blocks():
            total += torch.linalg.vector_norm(values.double(), dim=1).square_()
        return total

    def _blocks(self) -> tuple[Tensor, ...]:
        return torch.split(self.values.reshape(len(self.values), -1), BLOCK, dim=1)


Term = Outer | Lookup | Dense


def _scaled(right: Tensor, scales: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """The N (row, position) pairs that add anything, and their scaled [N, n] in float64.

    A row with scale 0 is left out, since multiplying would leave 0 × NaN.
    """
    where = (right.any(dim=2) & (scales > 0)[:, None]).nonzero(as_tuple=True)
    return where, right[where].double().mul_(scales[where[0], None])


Factored = Outer | Lookup


def own_terms(uses: Sequence[Factored]) -> Tensor:
    """[rows] float64: Σ ‖g‖² over the uses of one weight, plus a bound on all rounding error.

    Positions' gradients can cancel, and the computed norm is then mostly rounding. With the
    bound added, these and the cross terms never sum to less than the true squared norm.
    """
    products = [_products(use, use) for use in uses]
    squares = torch.stack([each.sum(dim=2).sum(dim=1) for each in products]).sum(dim=0)
    lengths = torch.cat([each.diagonal(dim1=1, dim2=2).sqrt() for each in products], dim=1)
    widths = max(use.left.shape[2] if isinstance(use, Outer) else 0 for use in uses)
    roundings = widths + uses[0].right.shape[2] + 2 * lengths.shape[1] + len(uses) ** 2
    return squares + roundings * 2.0**-52 * lengths.sum(dim=1).square()


def cross_terms(uses: Sequence[Factored]) -> Tensor:
    """[rows] float64: 2⟨g, g′⟩, summed over all pairs of uses of one weight."""
    total = uses[0].right.new_zeros(len(uses[0].right), dtype=torch.float64)
    for one, other in combinations(uses, 2):
        total += 2 * _products(one, other).sum(dim=2).sum(dim=1)
    return total


def _products(one: Factored, other: Factored) -> Tensor:
    """[rows, S, T]: the inner products of one use's S positions with the other's T."""
    return _gram(one.right, other.right).mul_(_left_gram(one, other))


def _left_gram(one: Factored, other: Factored) -> Tensor:
    if isinstance(other, Outer):
        return _gram(one.left, other.left) if isinstance(one, Outer) else _left_gram(other, one).mT
    if isinstance(one, Lookup):
        return one.tokens[:, :, None] == other.tokens[:, None, :]
    # Tied embeddings: the logits' gradient at each position, read at each input token.
    return one.left.gather(2, other.tokens[:, None, :].expand(-1, one.left.shape[1], -1))


def _gram(one: Tensor, other: Tensor) -> Tensor:
    """[rows, S, n] and [rows, T, n] to float64 [rows, S, T]."""
    gram = one.new_zeros(len(one), one.shape[1], other.shape[1], dtype=torch.float64)
    for first, second in zip(one.split(BLOCK, dim=2), other.split(BLOCK, dim=2), strict=True):
        first = first.double()
        gram.baddbmm_(first, (first if one is other else second.double()).mT)
    return gram
