"""ZOO-VFL (Zhang et al., CIKM 2021): zeroth order on the clients and on the server too."""

from torch import nn

from dpzv.vertical.open.methods.base import Defaults, Tuning
from dpzv.vertical.open.methods.dpzv import Dpzv
from dpzv.zeroth.directions import Directions
from dpzv.zeroth.estimators import DenseEstimator

_SMOOTHING = 1e-3


class ZooVfl(Dpzv):
    """Every release, the head's too, is one noisy scalar."""

    tuning = Tuning(
        weak=Defaults(epochs=20, start_gain=0.5, head_rate=2.0, head_steps=3200),
        strong=Defaults(epochs=20, start_gain=0.5, head_rate=2.0, head_steps=3200),
    )

    @classmethod
    def head_estimator(cls, head: nn.Module, seed: int) -> DenseEstimator:
        return DenseEstimator(head, Directions(f"head {seed}".encode()), 1, _SMOOTHING)

    @classmethod
    def head_step_bytes(cls, inputs: int, hidden: int, weights: int) -> tuple[int, int]:
        return 8 * (inputs + hidden), 0
