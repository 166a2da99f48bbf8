"""Principal components."""

import numpy as np
import torch
from numpy.typing import NDArray

from dpzv.memory import Need, require_memory
from dpzv.record import Record

_CHUNK_ROWS = 8192
_WHITENING = 0.7


class Projection(Record):
    mean: list[float]
    axes: list[list[float]]  # [inputs][components]

    def apply(self, matrix: NDArray[np.float32]) -> NDArray[np.float32]:
        axes = torch.tensor(self.axes)
        return (torch.from_numpy(matrix) @ axes - torch.tensor(self.mean) @ axes).numpy()


def fit_projection(matrix: NDArray[np.float32], count: int) -> Projection:
    """On `count` partly whitened components."""
    inputs = matrix.shape[1]
    keys = "the features per client (data.side, data.clients), or unset model.components"
    # The axes are stored as Python floats.
    stored = Need(
        "its principal components", "model.components", 0, 40 * inputs * min(count, inputs)
    )
    require_memory("a client", [axes_need(inputs, keys), stored], torch.device("cpu"))
    mean, axes = principal_axes(matrix, count, _WHITENING)
    return Projection(mean=mean.tolist(), axes=axes.tolist())


def axes_need(inputs: int, keys: str) -> Need:
    """The covariance, its eigenvectors and LAPACK's workspace of twice that size, in float64."""
    return Need(f"the principal components of {inputs:,} features", keys, 0, 32 * inputs**2)


def principal_axes(
    matrix: NDArray[np.float32], count: int, whitening: float = 0.0
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean [inputs] and the leading axes [inputs, ≤ count], scaled to mean variance 1.

    `whitening` runs from 0, which keeps the components' relative sizes, to 1, which evens them.
    """
    mean = matrix.mean(0, dtype=np.float64)
    chunks = (
        chunk - torch.from_numpy(mean) for chunk in torch.from_numpy(matrix).split(_CHUNK_ROWS)
    )
    covariance = torch.zeros(len(mean), len(mean), dtype=torch.float64)
    for chunk in chunks:
        covariance.addmm_(chunk.T, chunk, alpha=1 / len(matrix))
    variances, axes = (
        part.numpy()[..., ::-1][..., :count] for part in torch.linalg.eigh(covariance)
    )
    variances = np.maximum(variances, 1e-6 * max(variances[0], 1e-6))
    # An eigenvector's sign is arbitrary, and would otherwise differ between machines.
    signs = np.sign(axes[np.abs(axes).argmax(0), np.arange(axes.shape[1])])
    gains = variances ** (-whitening / 2)
    return mean, axes * signs * gains / np.sqrt(np.mean(variances * gains**2))
