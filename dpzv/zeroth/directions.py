"""Random directions that are regenerated from a seed, never stored."""

import hashlib
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

_BLOCK = 128  # signs in one AES block


class Directions:
    """Vectors of independent ±1, so that E[u uᵀ] = I.

    The bits are AES in counter mode. Direction k of a step depends only on the seed, the step, k
    and the tensor's name: it is the same on every device and under every torch version.
    """

    def __init__(self, seed: bytes) -> None:
        self._seed = seed
        self._ciphers: dict[str, CipherContext] = {}

    def signs(
        self, name: str, step: int, first: int, count: int, size: int, device: torch.device
    ) -> Tensor:
        """[count, size] float32: directions `first` to `first + count - 1` of one tensor."""
        blocks = -(-size // _BLOCK)
        bits = self._blocks(name, step, np.arange(first * blocks, (first + count) * blocks))
        return _expand(bits.reshape(count, -1)[:, : -(-size // 8)], device)[:, :size]

    def span(
        self, name: str, step: int, k: int, size: int, entries: range, device: torch.device
    ) -> Tensor:
        """[len(entries)] consecutive entries of direction k. They start at a multiple of 128."""
        first = k * -(-size // _BLOCK) + entries.start // _BLOCK
        bits = self._blocks(name, step, np.arange(first, first + -(-len(entries) // _BLOCK)))
        return _expand(bits, device)[: len(entries)]

    def rows(self, name: str, step: int, k: int, shape: Sequence[int], rows: Tensor) -> Tensor:
        """[len(rows), width]: some rows of direction k of a matrix, on the device of `rows`."""
        height, width = shape
        first, offsets = np.divmod(rows.cpu().numpy() * width, _BLOCK)
        first += k * -(-height * width // _BLOCK)
        # A row may begin anywhere in a block, unless the width is a multiple of the block's.
        blocks = -(-(width + int(offsets.max(initial=0))) // _BLOCK)
        bits = self._blocks(name, step, (first[:, None] + np.arange(blocks)).ravel())
        signs = _expand(bits, rows.device).view(len(rows), blocks * _BLOCK)
        if not width % _BLOCK:
            return signs
        places = torch.from_numpy(offsets[:, None] + np.arange(width))
        return signs.gather(1, places.to(rows.device))

    def random_bytes(self, name: str, step: int, first: int, count: int) -> NDArray[np.uint8]:
        """[count] uniform bytes, from block `first` on."""
        return self._blocks(name, step, np.arange(first, first + -(-count // 16)))[:count]

    def _blocks(self, name: str, step: int, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        if name not in self._ciphers:
            key = hashlib.sha256(self._seed + name.encode()).digest()
            # Counter mode by hand, since a new cipher for each step costs more than a small step.
            self._ciphers[name] = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        counters = np.full((len(indices), 2), step, ">u8")
        counters[:, 1] = indices
        return np.frombuffer(self._ciphers[name].update(counters.tobytes()), np.uint8)


def units(step: int, directions: int, width: int, device: torch.device) -> Tensor:
    """[directions]: the one output unit that each per-unit direction perturbs. They take turns."""
    return _round_robin(step * directions % width, directions, width, device)


@lru_cache(maxsize=256)
def _round_robin(first: int, directions: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(first, first + directions, device=device) % width


def _expand(bits: NDArray[np.uint8], device: torch.device) -> Tensor:
    """[..., n] bytes to [..., 8n] signs. Only the bits travel to the device."""
    if device.type == "cpu":  # numpy's lookup is about three times as fast as torch's
        return torch.from_numpy(_byte_table(device).numpy().take(bits, axis=0)).flatten(-2)
    indices = torch.from_numpy(bits.copy()).to(device).int()
    return torch.embedding(_byte_table(device), indices).flatten(-2)


@cache
def _byte_table(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.from_numpy(bits.astype(np.float32) * 2 - 1).to(device)
