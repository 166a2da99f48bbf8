"""The only code through which anything that depends on private rows is released."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dpzv.privacy.clipping import Factors, clip_rows, clipped_outer_sum, clipped_sum
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom


class GaussianMechanism:
    """Each method is one Gaussian release: replacing a row moves it by at most 2·clip."""

    def __init__(self, noise: Noise, random: SecretRandom) -> None:
        self._noise = noise
        self._random = random

    def sum(self, rows: Tensor) -> Tensor:
        """[rows, n] to the noisy [n] sum of the clipped rows."""
        return self._blur(clipped_sum(rows, self._noise.clip))

    def outer_sum(self, chunks: Iterable[Sequence[Factors]]) -> Tensor:
        """The same for per-row gradients held as factors, in chunks of distinct rows."""
        sums = (clipped_outer_sum(layers, self._noise.clip) for layers in chunks)
        return self._blur(sum(sums, start=next(sums)))

    def each_row(self, rows: Tensor) -> Tensor:
        """[rows, n] to [rows, n], each row clipped and noised."""
        return self._blur(clip_rows(rows, self._noise.clip))

    def _blur(self, exact: Tensor) -> Tensor:
        std = self._noise.std
        if not std:
            return exact
        noise = self._random.normal(exact.numel()).to(exact.device).view_as(exact)
        # The low bits of a float sum can tell what the noise was added to; a public grid
        # removes them. Adding 0.0 turns -0.0 into 0.0, whose sign would be one more such bit.
        grid = 2.0 ** round(math.log2(std / 1024))
        return exact.add(noise, alpha=std).div_(grid).round_().mul_(grid).add_(0.0)


def keep_probability(epsilon: float, classes: int) -> float:
    """How often k-ary randomised response tells the truth: e^ε / (e^ε + k − 1)."""
    return 1 / (1 + (classes - 1) * math.exp(-epsilon))


def randomised_labels(labels: Tensor, classes: int, epsilon: float, random: SecretRandom) -> Tensor:
    """[rows] class indices, each under ε-DP randomised response."""
    lie = random.uniform(len(labels)) >= keep_probability(epsilon, classes)
    shift = 1 + (random.uniform(len(labels)) * (classes - 1)).astype("int64")
    return (labels + torch.from_numpy(lie * shift).to(labels.device)) % classes
