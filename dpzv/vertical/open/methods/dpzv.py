"""DPZV (Zhang, Chen, Liu, Brinton, arXiv 2502.20565), with K jointly clipped directions."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dpzv.models.deep import DeepEncoder
from dpzv.models.encoders import LinearEncoder, squash, squash_slope
from dpzv.privacy.mechanisms import GaussianMechanism
from dpzv.vertical.open.methods.base import Defaults, Learner, Method, Tuning, Upload
from dpzv.vertical.open.methods.layered import LayeredLearner
from dpzv.zeroth.directions import Directions, units
from dpzv.zeroth.estimators import DenseEstimator, Estimator, SharedEstimator, UnitEstimator


@dataclass(frozen=True)
class _ForwardOnly:
    estimator: Estimator

    def upload(self, step: int, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.estimator.probe(step, inputs)

    def gradient(self, step: int, inputs: Tensor, reply: Tensor) -> list[Tensor]:
        return self.estimator.gradient(step, reply)


class Dpzv(Method):
    tuning = Tuning(
        weak=Defaults(epochs=10, directions=64, shifts=32, start_gain=0.5, head_rate=2.0),
        strong=Defaults(epochs=10, directions=64, shifts=32, start_gain=0.5, head_rate=2.0),
    )

    def learner(self, encoder: nn.Module, secret: bytes, smoothing: float) -> Learner:
        directions, count = Directions(secret), self.link.directions
        if isinstance(encoder, DeepEncoder):
            return LayeredLearner(encoder, directions, count, smoothing)
        if self.link.shape == "dense":
            return _ForwardOnly(DenseEstimator(encoder, directions, count, smoothing))
        assert isinstance(encoder, LinearEncoder)
        if self.link.shape == "shared":
            return _ForwardOnly(SharedEstimator(encoder.linear, squash, directions, count))
        return _ForwardOnly(UnitEstimator(encoder.linear, squash, directions, count, smoothing))

    def differences_shape(self, rows: int) -> tuple[int, ...]:
        width, directions = self.link.width, self.link.directions
        if self.link.shape == "shared":
            return rows, math.ceil(directions / width)
        return (rows, directions) if self.link.shape == "unit" else (rows, directions, width)

    def client_entries(self, rows: int, weights: int) -> int:
        width, directions = self.link.width, self.link.directions
        if self.link.shape == "dense":
            return 2 * rows * directions * width
        if self.link.shape == "shared":
            shifts = self.differences_shape(rows)[1]
            return 2 * shifts * weights // width + 3 * rows * (width + shifts)
        signs = directions * weights // width
        return signs + max(signs + rows * (4 * width + 8 * directions), width * directions)

    def server_entries(self, rows: int) -> int:
        return 5 * rows * self.differences_shape(rows)[1]

    def answer(
        self, step: int, gradients: Tensor, upload: Upload, mechanism: GaussianMechanism
    ) -> Tensor:
        embeddings, differences = upload
        assert differences is not None
        # By the chain rule, these equal (loss₊ − loss₋) / 2λ up to O(λ²).
        if self.link.shape == "shared":
            factors = gradients * squash_slope(embeddings).mul_(math.sqrt(self.link.width))
            layers = SharedEstimator.slopes(step, self.link.directions, differences, factors)
            if differences.shape[1] > 1:
                return mechanism.outer_sum([layers]) / len(factors)
            slopes = torch.mul(*layers[0])  # a lone shift's outer product is a plain one
        elif self.link.shape == "unit":
            unit = units(step, self.link.directions, self.link.width, gradients.device)
            slopes = gradients.gather(1, unit.expand(len(gradients), -1)) * differences
        else:
            slopes = (differences @ gradients[:, :, None])[:, :, 0]
        return mechanism.sum(slopes) / len(slopes)
