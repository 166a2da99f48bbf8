"""Two-point estimates and updates for large models, at the memory of inference."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpzv.zeroth.directions import Directions
from dpzv.zeroth.perturbation import Perturbation
from dpzv.zeroth.precision import without_tf32
from dpzv.zeroth.sgd import GradientScale

# Entries of a tensor that one chunk of an update covers. A multiple of 128, as `span` needs.
_CHUNK = 2**18


class LayeredEstimator:
    """The directions of `DenseEstimator`, applied to one tensor at a time as it is used.

    `weights` names each tuned tensor once. They must be the objects that the model computes with.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], directions: Directions, count: int, smoothing: float
    ) -> None:
        self.weights = dict(weights)
        self._directions = directions
        self._count = count
        self._smoothing = smoothing

    @torch.no_grad()
    @without_tf32()
    def probe(self, step: int, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The float32 centre [rows, width] and differences [rows, K, width] of a micro-batch."""
        sums, differences = [], []
        for k in range(self._count):
            plus, minus = (self._perturbed_forward(step, k, side, forward) for side in (1, -1))
            sums.append(plus + minus)
            differences.append((plus - minus) / (2 * self._smoothing))
        return torch.stack(sums).mean(0) / 2, torch.stack(differences, dim=1)

    @torch.no_grad()
    def move(self, step: int, amounts: Tensor) -> None:
        """θ ← θ − Σ amounts[k] u_k, in place and a chunk at a time."""
        for name, weight in self.weights.items():
            flat, size = weight.view(-1), weight.numel()
            for start in range(0, size, _CHUNK):
                chunk = flat[start : start + _CHUNK]
                moved = chunk.float() if chunk.dtype == torch.bfloat16 else chunk
                entries = range(start, start + len(chunk))
                for k, amount in enumerate(amounts.tolist()):
                    signs = self._directions.span(name, step, k, size, entries, chunk.device)
                    moved.sub_(signs, alpha=amount)
                if moved is not chunk:
                    # Seeded, so that a log of replies still rebuilds the weights.
                    noise = self._directions.random_bytes(
                        f"rounding {name}", step, start, 2 * len(chunk)
                    )
                    chunk.copy_(round_stochastically(moved, noise))

    def _perturbed_forward(
        self, step: int, k: int, side: int, forward: Callable[[], Tensor]
    ) -> Tensor:
        with Perturbation(self.weights, self._directions, step, k, side * self._smoothing):
            outputs = forward()
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


class LayeredSGD:
    """`NormalisedSGD`, with no gradient ever built: the K slopes are scaled, and then applied."""

    def __init__(self, estimator: LayeredEstimator, learning_rate: float, steps: int) -> None:
        self._estimator = estimator
        self._scale = GradientScale(learning_rate, steps)
        self.count = 0
        self.state = {"square": torch.zeros(())}

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        """`gradients` holds one tensor, the slopes [K]."""
        slopes = gradients[0].float().cpu()
        self.count += 1
        norm = self._scale.update_norm(self.state["square"], slopes)
        # Directions are nearly orthogonal, so Σ slopes[k] u_k has entries of size ‖slopes‖.
        self._estimator.move(step, slopes * (self._scale.learning_rate(step, self.count) / norm))


def round_stochastically(values: Tensor, noise: NDArray[np.uint8]) -> Tensor:
    """[n] float32 to one of its two bfloat16 neighbours, so that the mean is the value.

    Rounding to the nearest would drop every update under 1/512 of its weight. `noise` is 2n
    uniform bytes. `values` is overwritten.
    """
    # A bfloat16 is the upper half of a float32: add uniform low bits, then cut them off.
    low = torch.from_numpy(noise.view("<u2").astype(np.int32)).to(values.device)
    return values.view(torch.int32).add_(low).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
