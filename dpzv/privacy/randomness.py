"""Secret randomness: ChaCha20 under a key from the operating system, which is never stored."""

import hashlib
import math
import os
import threading

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray
from torch import Tensor

_BUFFER = 1024


class SecretRandom:
    """One stream of draws. No two calls get the same part of it, whichever threads make them.

    `insecure_seed` makes every draw predictable. It exists for tests.
    """

    def __init__(self, insecure_seed: int | None = None, party: str = "server") -> None:
        key = (
            os.urandom(32)
            if insecure_seed is None
            else hashlib.sha256(f"insecure {party} {insecure_seed}".encode()).digest()
        )
        self._stream = Cipher(algorithms.ChaCha20(key, bytes(16)), mode=None).encryptor()
        self._lock = threading.RLock()
        self._normals = torch.empty(0, dtype=torch.float64)  # drawn, and not yet handed out

    def words(self, count: int) -> NDArray[np.uint64]:
        return np.frombuffer(self._next(8 * count), "<u8")

    def uniform(self, count: int) -> NDArray[np.float64]:
        """Midpoints of 2^52 equal cells of (0, 1)."""
        draws: NDArray[np.float64] = ((self.words(count) >> 12) + 0.5) * 2.0**-52
        return draws

    def normal(self, count: int) -> Tensor:
        """[count] standard normal float64 draws, on the CPU."""
        with self._lock:
            if count > len(self._normals):
                uniform = self.uniform(max(count, _BUFFER))
                self._normals = torch.special.ndtri(torch.from_numpy(uniform))
            draws, self._normals = self._normals[:count], self._normals[count:]
        return draws

    def bulk_normal(self, count: int) -> Tensor:
        """As `normal`, for noise the size of a model: faster, and with finer tails.

        Box and Muller's transform, on 63 bits for the radius and 64 for the angle. The sine and
        cosine come from the tangent of half the angle, which numpy vectorises.
        """
        words = np.frombuffer(self._next(16 * ((count + 1) // 2)), "<i8")
        for_radius, for_angle = words.reshape(2, -1)
        radius = np.sqrt(-2 * np.log(((for_radius & (2**63 - 1)) + 0.5) * 2.0**-63))
        tangent = np.tan(for_angle * (math.pi * 2.0**-64))
        scaled = 2 * radius / (1 + tangent * tangent)
        return torch.from_numpy(np.concatenate([scaled - radius, scaled * tangent])[:count])

    def poisson_sample(self, rows: int, rate: float) -> NDArray[np.int64]:
        """Each row independently, with a probability rounded down from `rate`."""
        words = np.frombuffer(self._next(4 * rows), "<u4")
        return np.flatnonzero(words < math.floor(rate * 2**32))

    def padded_sample(self, rows: int, rate: float) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """A Poisson sample at a public size, and the mask of its real members.

        The size lies 8 standard deviations above the mean. The rare larger sample is kept
        whole, because cutting it would void the accounting.
        """
        members = self.poisson_sample(rows, rate)
        mean = rows * rate
        size = max(min(rows, math.ceil(mean + 8 * math.sqrt(mean) + 16)), len(members))
        return np.pad(members, (0, size - len(members))), np.arange(size) < len(members)

    def _next(self, count: int) -> bytes:
        with self._lock:
            return self._stream.update(bytes(count))
