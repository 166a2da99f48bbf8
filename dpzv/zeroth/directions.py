"""Random directions that are regenerated from a seed, never stored."""

import hashlib
from functools import cache

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor


class Directions:
    """Vectors of independent ±1, so that E[u uᵀ] = I.

    The bits are AES in counter mode. Direction k of a step depends only on the seed, the step, k
    and the tensor's name: it is the same on every device and under every torch version.
    """

    def __init__(self, seed: bytes) -> None:
        self._seed = seed

    def signs(
        self, name: str, step: int, first: int, count: int, size: int, device: torch.device
    ) -> Tensor:
        """[count, size] float32: directions `first` to `first + count - 1` of one tensor."""
        blocks = -(-size // 128)
        key = hashlib.sha256(self._seed + name.encode()).digest()
        counter = ((step << 64) + first * blocks).to_bytes(16, "big")
        stream = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
        octets = np.frombuffer(stream.update(bytes(16 * blocks * count)), np.uint8)
        used = octets.reshape(count, -1)[:, : -(-size // 8)].astype(np.int32)
        # Only the bits travel to the device; a table turns each byte into eight signs there.
        signs = torch.embedding(_byte_table(device), torch.from_numpy(used).to(device))
        return signs.view(count, -1)[:, :size]


def units(step: int, directions: int, width: int, device: torch.device) -> Tensor:
    """[directions]: the one output unit that each per-unit direction perturbs. They take turns."""
    first = step * directions % width
    return torch.arange(first, first + directions, device=device) % width


@cache
def _byte_table(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    return torch.from_numpy(bits.astype(np.float32) * 2 - 1).to(device)
