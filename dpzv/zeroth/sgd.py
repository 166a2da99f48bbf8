"""Gradient descent whose rate needs no retuning when the noise changes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_DECAY = 0.95


class GradientScale:
    """A learning rate that decays linearly, and the running norm that a step is divided by."""

    def __init__(self, learning_rate: float, steps: int) -> None:
        self._initial = learning_rate * math.sqrt(3 / max(steps, 1))
        self._steps = steps

    def update_norm(self, square: Tensor, flat: Tensor) -> Tensor:
        """Update `square`, a running mean of the squared norm, and return its root."""
        return square.lerp_(flat.dot(flat), 1 - _DECAY).clamp_(min=1e-30).sqrt()

    def learning_rate(self, step: int, count: int) -> float:
        # The running mean starts at zero, and this is the share of it that is real.
        filled = 1 - _DECAY**count
        return self._initial * (1 - step / self._steps) * math.sqrt(filled)


class NormalisedSGD:
    """SGD with linear decay, divided by one running norm of its own noisy gradients.

    Under pure noise, each weight wanders by about `learning_rate` in all `steps` together. The
    norm is taken from released values only, so it costs no privacy.
    """

    def __init__(
        self, weights: Sequence[Tensor], learning_rate: float, steps: int, momentum: float = 0.0
    ) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._sizes = [weight.numel() for weight in weights]
        self._scale = GradientScale(learning_rate, steps)
        self._momentum = momentum
        self.count = 0  # of steps taken; with `state`, all that a checkpoint needs
        like = self._weights[0]
        self.state = {
            "square": like.new_zeros(()),
            "velocity": like.new_zeros(sum(self._sizes) if momentum else 0),
        }

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        """`gradients` are the weights' own, or any other cut of the same flat vector."""
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        norm = self._scale.update_norm(self.state["square"], flat)
        if self._momentum:
            flat = self.state["velocity"].lerp_(flat, 1 - self._momentum)
        self.count += 1
        rate = self._scale.learning_rate(step, self.count) * math.sqrt(flat.numel())
        for weight, part in zip(self._weights, flat.split_with_sizes(self._sizes), strict=True):
            weight.addcdiv_(part.view_as(weight), norm, value=-rate)
