"""Ghost norms: the norm of each row's gradient from its factors, without building it.

For any two uses of a weight, ⟨Σ_s a_s ⊗ b_s, Σ_t c_t ⊗ d_t⟩ = Σ_s Σ_t ⟨a_s, c_t⟩·⟨b_s, d_t⟩.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from dpzv.finetuning.gradients.terms import BLOCK, Lookup, Outer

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
