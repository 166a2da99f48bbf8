"""The only code through which anything that depends on private rows is released."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.privacy.clipping import (
    Factors,
    RowGradients,
    add_clipped,
    clip_rows,
    clipped_outer_sum,
    clipped_sum,
)
from dpzv.privacy.plan import Noise
from dpzv.privacy.randomness import SecretRandom
from dpzv.privacy.staging import StagedNoise


class GaussianMechanism:
    """Each method is one Gaussian release: replacing a row moves it by at most 2·clip."""

    def __init__(self, noise: Noise, random: SecretRandom) -> None:
        self._noise = noise
        self._random = random

    def sum(self, rows: Tensor) -> Tensor:
        """[rows, n] to the noisy [n] sum of the clipped rows."""
        return self._add_noise(clipped_sum(rows, self._noise.clip))

    def outer_sum(self, chunks: Iterable[Sequence[Factors]]) -> Tensor:
        """The same for per-row gradients held as factors, in chunks of distinct rows."""
        sums = (clipped_outer_sum(layers, self._noise.clip) for layers in chunks)
        return self._add_noise(sum(sums, start=next(sums)))

    def gradient_sum(
        self, chunks: Iterable[Callable[[], RowGradients]], weights: Sequence[Tensor]
    ) -> Iterator[Tensor]:
        """The same for a model's gradients: one float64 tensor for each of `weights`, in turn.

        Each chunk computes the gradients of distinct rows. With none, the release is all noise.
        """
        totals: Iterable[Tensor] = (w.new_zeros(w.shape, dtype=torch.float64) for w in weights)
        for index, chunk in enumerate(chunks):
            # Sums are lazy, so a lone chunk never has all its totals in memory at once. Any
            # other is finished, and freed, before the next one is computed.
            totals = add_clipped(list(totals) if index else totals, chunk(), self._noise.clip)
        staged = StagedNoise(self._random, [w.numel() for w in weights], weights[0].device)
        for total in totals:
            if self._noise.std:
                for block, noise in staged.beside(total.view(-1)):
                    self._round_to_grid(block.add_(noise, alpha=self._noise.std))
            yield total

    def each_row(self, rows: Tensor) -> Tensor:
        """[rows, n] to [rows, n], each row clipped and noised."""
        return self._add_noise(clip_rows(rows, self._noise.clip))

    def bounded_sums(self, exact: Tensor) -> Tensor:
        """Float64 sums, whose rows the caller has bounded by the clip norm, to noisy ones."""
        return self._add_noise(exact)

    def masked_sums(
        self, masked: NDArray[np.uint64], scale: int, modulus: int
    ) -> NDArray[np.uint64]:
        """Adds noise to (`scale` × sums + masks) mod `modulus`, where the receiver knows the masks.

        The receiver has clipped the rows. `scale` and `modulus` are powers of two, below 2^62.

        With x the noise, the result is ⌊(sum + mask + x) / grid + ½⌋ × grid mod `modulus`: a
        function of sum + x and the mask alone, whatever the mask is. Two things make that exact.
        The grid divides the modulus, so it does not show whether sum + mask had wrapped. And x
        is cut to an integer before it is added, so no float's rounding depends on a sum.
        """
        std = self._noise.std * scale
        if not std:
            return masked
        if not std < modulus / 8:
            raise ValueError("The noise is too large for the modulus.")
        grid = max(int(_grid(std)), 1)
        noise = np.floor(self._random.normal(masked.size).numpy() * std + grid / 2)
        noisy = masked.astype(np.int64) + noise.astype(np.int64).reshape(masked.shape)
        rounded: NDArray[np.uint64] = (noisy // grid * grid % modulus).astype(np.uint64)
        return rounded

    def _add_noise(self, exact: Tensor) -> Tensor:
        std = self._noise.std
        if not std:
            return exact
        noise = self._random.normal(exact.numel()).to(exact.device).view_as(exact)
        return self._round_to_grid(exact.add(noise, alpha=std))

    def _round_to_grid(self, noisy: Tensor) -> Tensor:
        # The low bits of a float sum can tell what the noise was added to; a public grid
        # removes them. Adding 0.0 turns -0.0 into 0.0, whose sign would be one more such bit.
        grid = _grid(self._noise.std)
        return noisy.div_(grid).round_().mul_(grid).add_(0.0)


def _grid(std: float) -> float:
    return 2.0 ** round(math.log2(std / 1024))


def keep_probability(epsilon: float, classes: int) -> float:
    """How often k-ary randomised response tells the truth: e^ε / (e^ε + k − 1)."""
    return 1 / (1 + (classes - 1) * math.exp(-epsilon))


def randomised_labels(labels: Tensor, classes: int, epsilon: float, random: SecretRandom) -> Tensor:
    """[rows] class indices, each under ε-DP randomised response."""
    lie = random.uniform(len(labels)) >= keep_probability(epsilon, classes)
    shift = 1 + (random.uniform(len(labels)) * (classes - 1)).astype("int64")
    return (labels + torch.from_numpy(lie * shift).to(labels.device)) % classes
