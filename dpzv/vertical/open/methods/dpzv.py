"""DPZV (Zhang, Chen, Liu, Brinton, arXiv 2502.20565), with K jointly clipped directions."""

from dataclasses import dataclass

from torch import Tensor, nn

from dpzv.models.deep import DeepEncoder
from dpzv.models.encoders import LinearEncoder, squash
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.methods.base import Defaults, Learner, Method, Tuning
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.zeroth.directions import Directions, units
from dpzv.zeroth.estimators import DenseEstimator, Estimator, UnitEstimator


@dataclass(frozen=True)
class _ForwardOnly:
    estimator: Estimator

    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.estimator.probe(step, inputs)

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        return self.estimator.gradient(step, reply)


class Dpzv(Method):
    tuning = Tuning(
        weak=Defaults(epochs=10, directions=64, start_gain=0.5, head_rate=2.0),
        strong=Defaults(epochs=10, directions=64, start_gain=0.5, head_rate=2.0),
    )

    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner:
        directions, count = Directions(secret), self.link.directions
        if isinstance(encoder, DeepEncoder):
            return LayeredLearner(encoder, directions, count, smoothing)
        if self.link.per_unit:
            assert isinstance(encoder, LinearEncoder)
            return _ForwardOnly(UnitEstimator(encoder.linear, squash, directions, count, smoothing))
        return _ForwardOnly(DenseEstimator(encoder, directions, count, smoothing))

    def differences_shape(self, rows: int) -> tuple[int, ...]:
        shape = rows, self.link.directions
        return shape if self.link.per_unit else (*shape, self.link.width)

    def client_entries(self, rows: int, weights: int) -> int:
        width, directions = self.link.width, self.link.directions
        if not self.link.per_unit:
            return 2 * rows * directions * width
        signs = directions * weights // width
        return signs + max(signs + rows * (4 * width + 8 * directions), width * directions)

    def server_entries(self, rows: int) -> int:
        return 5 * rows * self.link.directions

    def answer(
        self, step: int, gradients: Tensor, differences: Tensor | None, mechanism: GaussianMechanism
    ) -> Tensor:
        assert differences is not None
        # By the chain rule, these equal (loss₊ − loss₋) / 2λ up to O(λ²).
        if self.link.per_unit:
            unit = units(step, self.link.directions, self.link.width, gradients.device)
            slopes = gradients.gather(1, unit.expand(len(gradients), -1)) * differences
        else:
            slopes = (differences @ gradients[:, :, None])[:, :, 0]
        return mechanism.sum(slopes) / len(slopes)
