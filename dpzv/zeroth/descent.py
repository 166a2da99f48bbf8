"""Gradient descent whose rate needs no retuning when the noise changes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MEMORY = 0.95


class Descent:
    """SGD with linear decay, divided by one running size of its own noisy gradients.

    Under pure noise, each weight wanders by about `reach` in all `steps` together. The size is
    taken from released values only, so it costs no privacy.
    """

    def __init__(
        self, weights: Sequence[Tensor], reach: float, steps: int, momentum: float = 0.0
    ) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._sizes = [weight.numel() for weight in weights]
        self._rate = reach * math.sqrt(3 / max(steps, 1))
        self._steps = steps
        self._momentum = momentum
        like = self._weights[0]
        self.state = {
            "square": like.new_zeros(()),
            "mass": like.new_zeros(()),  # corrects the running mean's start at zero
            "velocity": like.new_zeros(sum(self._sizes) if momentum else 0),
        }

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        """`gradients` are the weights' own, or any other cut of the same flat vector."""
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        square, mass = self.state["square"], self.state["mass"]
        square.mul_(_MEMORY).add_(flat.dot(flat), alpha=1 / len(flat))
        mass.mul_(_MEMORY).add_(1.0)
        if self._momentum:
            flat = self.state["velocity"].lerp_(flat, 1 - self._momentum)
        update = flat * (square / mass).clamp_(min=1e-30).rsqrt_()
        rate = self._rate * (1 - step / self._steps)
        for weight, part in zip(self._weights, update.split(self._sizes), strict=True):
            weight.sub_(part.view(weight.shape), alpha=rate)
