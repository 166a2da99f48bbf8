"""The built-in encoders."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

_BOUND = 3.0
_HIDDEN = 32


def squash(values: Tensor) -> Tensor:
    """3·tanh(x/3): nearly the identity within ±1, and never beyond ±3."""
    # On a CPU, torch's sigmoid is up to ten times as fast as its tanh.
    return values.mul(2 / _BOUND).sigmoid_().mul(2 * _BOUND).sub_(_BOUND)


def squash_slope(squashed: Tensor) -> Tensor:
    """The derivative of `squash`, from its output."""
    return squashed.square().mul_(-1 / _BOUND**2).add_(1).clamp_(min=0)


class LinearEncoder(nn.Module):
    """[rows, inputs] to [rows, width]: one linear layer, squashed."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, width)
        nn.init.orthogonal_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return squash(self.linear(inputs))

    @torch.no_grad()
    def init_from_pca(self, mean: NDArray[np.float64], axes: NDArray[np.float64]) -> None:
        """Project on `axes` [inputs, n] about `mean`. Units beyond n keep their random start."""
        count = axes.shape[1]
        self.linear.weight[:count] = torch.from_numpy(axes.T.copy())
        self.linear.bias[:count] = torch.from_numpy(-mean @ axes)


class MlpEncoder(nn.Module):
    """[rows, inputs] to [rows, width] through one smooth hidden layer."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(inputs, _HIDDEN)
        self.output = nn.Linear(_HIDDEN, width)

    def forward(self, inputs: Tensor) -> Tensor:
        return squash(self.output(nn.functional.gelu(self.hidden(inputs))))


ENCODERS: dict[str, Callable[[int, int], nn.Module]] = {"linear": LinearEncoder, "mlp": MlpEncoder}
