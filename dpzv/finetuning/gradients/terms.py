"""What one use of a weight adds to each row's gradient, held as factors where it has them."""

from dataclasses import dataclass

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
