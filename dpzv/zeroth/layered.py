"""Two-point estimates and updates for large models, at the memory of inference."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from dpzv.zeroth.directions import Directions
from dpzv.zeroth.perturbation import Perturbation
from dpzv.zeroth.rounding import round_stochastically
from dpzv.zeroth.sgd import GradientScale

# Entries of a tensor that one piece of an update covers. A multiple of 128, as `span` needs.
_PIECE = 2**18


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
    def probe(self, step: int, forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The float32 centre [rows, width] and differences [rows, K, width] of a micro-batch."""
        sums, differences = [], []
        for k in range(self._count):
            plus, minus = (self._side(step, k, side, forward) for side in (1, -1))
            sums.append(plus + minus)
            differences.append((plus - minus) / (2 * self._smoothing))
        return torch.stack(sums).mean(0) / 2, torch.stack(differences, dim=1)

    @torch.no_grad()
    def move(self, step: int, amounts: Tensor) -> None:
        """θ ← θ − Σ amounts[k] u_k, in place and a piece at a time."""
        for name, weight in self.weights.items():
            flat, size = weight.view(-1), weight.numel()
            for start in range(0, size, _PIECE):
                piece = flat[start : start + _PIECE]
                moved = piece.float() if piece.dtype == torch.bfloat16 else piece
                entries = range(start, start + len(piece))
                for k, amount in enumerate(amounts.tolist()):
                    signs = self._directions.span(name, step, k, size, entries, piece.device)
                    moved.sub_(signs, alpha=amount)
                if moved is not piece:
                    # Seeded, so that a log of replies still rebuilds the weights.
                    noise = self._directions.octets(f"rounding {name}", step, start, 2 * len(piece))
                    piece.copy_(round_stochastically(moved, noise))

    def _side(self, step: int, k: int, side: int, forward: Callable[[], Tensor]) -> Tensor:
        with Perturbation(self.weights, self._directions, step, k, side * self._smoothing):
            outputs = forward()
        return outputs.to(torch.promote_types(outputs.dtype, torch.float32))


class LayeredSGD:
    """`NormalisedSGD`, with no gradient ever built: the K slopes are scaled, and then applied."""

    def __init__(self, estimator: LayeredEstimator, reach: float, steps: int) -> None:
        self._estimator = estimator
        self._scale = GradientScale(reach, steps)
        self.count = 0
        self.state = {"square": torch.zeros(())}

    def step(self, step: int, gradients: Sequence[Tensor]) -> None:
        """`gradients` holds one tensor, the slopes [K]."""
        slopes = gradients[0].float().cpu()
        self.count += 1
        size = self._scale.size(self.state["square"], slopes)
        # Directions are nearly orthogonal, so Σ slopes[k] u_k has entries of size ‖slopes‖.
        self._estimator.move(step, slopes * (self._scale.rate(step, self.count) / size))
