"""A clip norm that follows a quantile of the rows' norms, within the same release.

The update is that of Andrew, Thakkar, McMahan and Ramaswamy (arXiv 1905.03871).
"""

import math

import torch
from torch import Tensor

from dpzv.privacy.clipping import clip_rows

_QUANTILE = 0.7
# A row's vote has at most this norm beside its clipped values' 1. It adds 3% to their noise.
_VOTE = 0.25
_JOINT = math.hypot(1, _VOTE)


class AdaptiveClip:
    """`norm` changes by released values only, so it costs nothing beyond their ε.

    `noise` is the std of the noise on a release's mean: the multiplier over the batch size.
    """

    def __init__(self, start: float, noise: float) -> None:
        self.norm = torch.tensor(start, dtype=torch.float64)
        # The noisier the votes, the slower the norm, so that it wanders by about a quarter.
        self._speed = 0.05 / max((noise * _JOINT * _QUANTILE / _VOTE) ** 2, 0.1)

    def rows(self, values: Tensor) -> Tensor:
        """[rows, n] to [rows, n + 1] of norm at most 1: the clipped values, and a vote."""
        scaled = values.double() / self.norm.item()
        norms = torch.linalg.vector_norm(scaled, dim=1, keepdim=True)
        votes = ((norms <= 1).double() - _QUANTILE) * (_VOTE / _QUANTILE) * norms.isfinite()
        return torch.cat([clip_rows(scaled, 1.0), votes], dim=1) / _JOINT

    def read(self, mean: Tensor) -> Tensor:
        """From the released [n + 1] mean of `rows`, the [n] mean in units of `norm`. Moves it."""
        surplus = mean[-1].item() * _JOINT * _QUANTILE / _VOTE  # of rows that were not clipped
        self.norm.mul_(math.exp(-self._speed * surplus)).clamp_(1e-12, 1e12)
        return mean[:-1] * _JOINT
