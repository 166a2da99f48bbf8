"""PyTorch's AdamW kernel without its optimiser class, whose first use imports for two seconds."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw


class AdamW:
    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._decay = decay
        self.means, self.squares = ([torch.zeros_like(w) for w in self._weights] for _ in range(2))
        self.count = 0

    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        counts = [weight.new_full((), self.count) for weight in self._weights]
        self.count += 1
        adamw(
            self._weights,
            # The fused kernel, which needs no temporary copies, takes one layout for granted.
            [gradient.contiguous() for gradient in gradients],
            self.means,
            self.squares,
            [],
            counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._decay,
            eps=1e-8,
            maximize=False,
        )
