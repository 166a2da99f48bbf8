"""Rounding to bfloat16 that keeps small updates."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def round_stochastically(values: Tensor, noise: NDArray[np.uint8]) -> Tensor:
    """[n] float32 to one of its two bfloat16 neighbours, so that the mean is the value.

    Rounding to the nearest would drop every update under 1/512 of its weight. `noise` is 2n
    uniform bytes. `values` is overwritten.
    """
    # A bfloat16 is the upper half of a float32: add uniform low bits, then cut them off.
    low = torch.from_numpy(noise.view("<u2").astype(np.int32)).to(values.device)
    return values.view(torch.int32).add_(low).bitwise_and_(-(2**16)).view(torch.float32).bfloat16()
