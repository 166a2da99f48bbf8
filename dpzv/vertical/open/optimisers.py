"""How a client turns what its learner gives into new weights."""

import math
from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn

from dpzv.models.adamw import AdamW
from dpzv.models.deep import DeepEncoder
from dpzv.vertical.open.methods.base import Learner
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.zeroth.estimators import trainable
from dpzv.zeroth.layered import LayeredSGD
from dpzv.zeroth.sgd import NormalisedSGD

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
        return (DecayingAdamW if adamw else NormalisedSGD)(
            list(trainable(module).values()), its_reach, steps
        )

    if not isinstance(encoder, DeepEncoder):
        return usual(encoder, learning_rate)
    if isinstance(learner, LayeredLearner):
        below: Optimiser = LayeredSGD(learner.estimator, encoder.learning_rate, steps)
    else:
        below = usual(encoder.backbone, encoder.learning_rate)
    return _Pair(below, usual(encoder.top, learning_rate), len(trainable(encoder.top)))


class DecayingAdamW:
    """At `NormalisedSGD`'s size of step, and with its linear decay."""

    def __init__(self, weights: Sequence[Tensor], learning_rate: float, steps: int) -> None:
        self._adamw = AdamW(weights, _DECAY)
        self._initial, self._steps = learning_rate * math.sqrt(3 / steps), steps
        self.count = 0
        self.state = {f"mean.{index}": mean for index, mean in enumerate(self._adamw.means)}
        self.state |= {f"square.{index}": each for index, each in enumerate(self._adamw.squares)}

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        self._adamw.count = self.count
        self._adamw.step(gradients, self._initial * (1 - step / self._steps))
        self.count += 1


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
