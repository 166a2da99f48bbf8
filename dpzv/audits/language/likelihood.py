"""From a run's releases to each canary's log-likelihood ratio of heads.

A release is Gaussian noise plus the shares of some canaries. An attack sees releases and public
values, and never a coin or a Poisson sample.
"""

import math
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp

Array = NDArray[np.float64]

FEW = 10  # canaries, whose 2^10 subsets can all be tried
# Where there is no noise, these shares of a canary's norm stand for the auditor's own error.
_LEAST_NOISE, _LEAST_EXACT_NOISE = 0.003, 0.05


class Attack(Protocol):
    def observe(self, possible: NDArray[np.bool_], shares: Array, released: Array) -> None:
        """One step. `shares` has the canaries that may be in its batch: [possible, n]."""

    def scores(self) -> Array: ...


def choose_attack(canaries: int, sample_rate: float, noise: float) -> Attack:
    """`sample_rate` is the chance that a possible canary is in the batch, if its coin is heads."""
    if sample_rate == 1:
        return _Pooled(canaries, noise)
    return (_Exact if canaries <= FEW else _Stepwise)(canaries, sample_rate, noise)


class _Pooled:
    """Every step has the same unknowns, the coins, so the steps are solved together."""

    def __init__(self, canaries: int, noise: float) -> None:
        self._noise = noise
        self._gram, self._cross = np.zeros((canaries, canaries)), np.zeros(canaries)

    def observe(self, possible: NDArray[np.bool_], shares: Array, released: Array) -> None:
        self._gram[np.ix_(possible, possible)] += shares @ shares.T
        self._cross[possible] += shares @ released

    def scores(self) -> Array:
        return evidence(self._gram, self._cross, self._noise, 0.5)


class _Stepwise:
    """Each step is solved for its own sample."""

    def __init__(self, canaries: int, sample_rate: float, noise: float) -> None:
        self._sample_rate, self._noise, self._scores = sample_rate, noise, np.zeros(canaries)

    def observe(self, possible: NDArray[np.bool_], shares: Array, released: Array) -> None:
        drawn = evidence(shares @ shares.T, shares @ released, self._noise, self._sample_rate / 2)
        self._scores += np.logaddexp(
            math.log1p(-self._sample_rate), math.log(self._sample_rate) + drawn
        )

    def scores(self) -> Array:
        return self._scores


class _Exact:
    """The likelihood of every way the coins may have fallen, summed over every sample."""

    def __init__(self, canaries: int, sample_rate: float, noise: float) -> None:
        self._sample_rate, self._noise = sample_rate, noise
        self._subsets = np.indices((2,) * canaries).reshape(canaries, -1).T
        self._logs = np.zeros((2,) * canaries)

    def observe(self, possible: NDArray[np.bool_], shares: Array, released: Array) -> None:
        square = _square(self._noise, _LEAST_EXACT_NOISE, np.square(shares).sum(1))
        misses = np.square(released - self._subsets @ shares).sum(1)
        logs = (-misses / (2 * square)).reshape(self._logs.shape)
        for axis in range(logs.ndim):  # from "in the sample" to "heads", one canary at a time
            sides = np.moveaxis(logs, axis, 0)
            sides[1] = np.logaddexp(
                math.log1p(-self._sample_rate) + sides[0], math.log(self._sample_rate) + sides[1]
            )
        self._logs += logs

    def scores(self) -> Array:
        logs, coins = self._logs.flatten(), self._subsets.T == 1
        return np.array([logsumexp(logs[heads]) - logsumexp(logs[~heads]) for heads in coins])


def evidence(gram: Array, cross: Array, noise: float, chance: float) -> Array:
    """[m] log-likelihood ratios of b_j = 1 in y = Σ b_j a_j + N(0, noise²), where each b_j is 1 at
    `chance` and else 0. The sum of the other canaries is taken for Gaussian.

    `gram` [m, m] holds a_i·a_j, and `cross` [m] holds a_j·y.
    """
    square, prior = _square(noise, _LEAST_NOISE, gram.diagonal()), chance * (1 - chance)
    inverse = np.linalg.inv(gram + square / prior * np.eye(len(cross)))
    means = chance + inverse @ (cross - chance * gram.sum(1))
    variances = square * inverse.diagonal()
    # Dividing a canary's Gaussian posterior by its prior leaves its likelihood.
    return np.asarray((means - 0.5) / variances - (chance - 0.5) / prior)


def _square(noise: float, least: float, square_norms: Array) -> float:
    return max(noise**2, least**2 * float(square_norms.mean()), 1e-100)
