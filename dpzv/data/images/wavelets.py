"""Fixed image features: the first layer of a scattering transform (Bruna and Mallat, 2013)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

_SCALES = 2
_ANGLES = 8
_RADIUS = 5
_POOLED = (2, 7)
_CHUNK = 256


def wavelet_features(strips: Tensor) -> Tensor:
    """[rows, height, width] in 0 to 1, to [rows, features]. Nothing is fitted, and rows never mix.

    The features are square roots of the locally averaged pixels and Morlet wavelet moduli.
    """
    filters = _morlets()[:, None]
    pooled = (min(_POOLED[0], strips.shape[1]), min(_POOLED[1], strips.shape[2]))
    features = []
    for chunk in strips[:, None].split(_CHUNK):
        real, imaginary = functional.conv2d(chunk, filters, padding=_RADIUS).chunk(2, dim=1)
        maps = torch.cat([chunk, (real.square() + imaginary.square()).sqrt_()], dim=1)
        features.append(functional.adaptive_avg_pool2d(maps, pooled).sqrt_().flatten(1))
    return torch.cat(features)


def _morlets() -> Tensor:
    """[2 × scales × angles, size, size]: all the real parts, then all the imaginary ones."""
    axis = torch.arange(-_RADIUS, _RADIUS + 1, dtype=torch.float32)
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    waves = []
    for scale in range(_SCALES):
        sigma, frequency = 0.8 * 2**scale, 0.75 * math.pi / 2**scale
        for angle in (math.pi * step / _ANGLES for step in range(_ANGLES)):
            along = x * math.cos(angle) + y * math.sin(angle)
            across = y * math.cos(angle) - x * math.sin(angle)
            window = torch.exp(-(along**2 + (across / 2) ** 2) / (2 * sigma**2))
            window /= window.sum()
            wave = window * torch.exp(1j * frequency * along)
            waves.append(4 * (wave - window * wave.sum()))  # zero mean, so flat areas give zero
    stacked = torch.stack(waves)
    return torch.cat([stacked.real, stacked.imag])
