"""Random directions that are regenerated from a seed, never stored."""

import hashlib
from functools import cache, lru_cache

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from torch import Tensor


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
        if name not in self._ciphers:
            key = hashlib.sha256(self._seed + name.encode()).digest()
            # Counter mode by hand, since a new cipher for each step costs more than a small step.
            self._ciphers[name] = Cipher(algorithms.AES(key), modes.ECB()).encryptor()
        blocks = -(-size // 128)
        counters = np.full((count * blocks, 2), step, ">u8")
        counters[:, 1] = np.arange(first * blocks, (first + count) * blocks)
        octets = np.frombuffer(self._ciphers[name].update(counters.tobytes()), np.uint8)
        used = octets.reshape(count, -1)[:, : -(-size // 8)].astype(np.int32)
        # Only the bits travel to the device; a table turns each byte into eight signs there.
        signs = torch.embedding(_byte_table(device), torch.from_numpy(used).to(device))
        return signs.view(count, -1)[:, :size]


def units(step: int, directions: int, width: int, device: torch.device) -> Tensor:
    """[directions]: the one output unit that each per-unit direction perturbs. They take turns."""
    return _turns(step * directions % width, directions, width, device)


@lru_cache(maxsize=256)
def _turns(first: int, directions: int, width: int, device: torch.device) -> Tensor:
    return torch.arange(first, first + directions, device=device) % width


@cache
def _byte_table(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.from_numpy(bits.astype(np.float32) * 2 - 1).to(device)
