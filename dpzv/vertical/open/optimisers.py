"""How a client turns what its learner gives into new weights."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from dpzv.models.deep import DeepEncoder
from dpzv.vertical.open.methods.base import Learner
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.zeroth.estimators import trainable
from dpzv.zeroth.layered import LayeredSGD
from dpzv.zeroth.sgd import NormalisedSGD

_BETAS = (0.9, 0.999)
_DECAY = 0.01


class Optimiser(Protocol):
    count: int  # of steps taken; with `state`, all that a checkpoint needs
    state: dict[str, Tensor]

    def step(self, step: int, gradients: Sequence[Tensor]) -> None: ...


def make_optimiser(
    encoder: nn.Module, learner: Learner, adamw: bool, learning_rate: float, steps: int
) -> Optimiser:
    """`learning_rate` is the last layer's, where a backbone has its own."""

    def usual(module: nn.Module, its_reach: float) -> Optimiser:
        return (AdamW if adamw else NormalisedSGD)(
            list(trainable(module).values()), its_reach, steps
        )

    if not isinstance(encoder, DeepEncoder):
        return usual(encoder, learning_rate)
    if isinstance(learner, LayeredLearner):
        below: Optimiser = LayeredSGD(learner.estimator, encoder.learning_rate, steps)
    else:
        below = usual(encoder.backbone, encoder.learning_rate)
    return _Pair(below, usual(encoder.top, learning_rate), len(trainable(encoder.top)))


class AdamW:
    """PyTorch's, at `NormalisedSGD`'s size of step and with its linear decay."""

    def __init__(self, weights: Sequence[Tensor], learning_rate: float, steps: int) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._initial, self._steps = learning_rate * math.sqrt(3 / steps), steps
        self._means, self._squares = ([torch.zeros_like(w) for w in weights] for _ in range(2))
        self.count = 0
        self.state = {f"mean.{index}": mean for index, mean in enumerate(self._means)}
        self.state |= {f"square.{index}": square for index, square in enumerate(self._squares)}

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        from torch.optim.adamw import adamw

        counts = [weight.new_full((), self.count) for weight in self._weights]
        self.count += 1
        adamw(
            self._weights,
            # The fused kernel, which needs no temporary copies, takes one layout for granted.
            [gradient.contiguous() for gradient in gradients],
            self._means,
            self._squares,
            [],
            counts,
            fused=True,
            amsgrad=False,
            beta1=_BETAS[0],
            beta2=_BETAS[1],
            lr=self._initial * (1 - step / self._steps),
            weight_decay=_DECAY,
            eps=1e-8,
            maximize=False,
        )


class _Pair:
    """A backbone's optimiser, and that of the layer on top, whose `last` gradients come last."""

    def __init__(self, below: Optimiser, top: Optimiser, last: int) -> None:
        self._below, self._top, self._last = below, top, last
        self.count = 0
        self.state = {f"backbone.{name}": tensor for name, tensor in below.state.items()}
        self.state |= {f"top.{name}": tensor for name, tensor in top.state.items()}

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        self._below.count = self._top.count = self.count
        self._below.step(step, gradients[: -self._last])
        self._top.step(step, gradients[-self._last :])
        self.count += 1
