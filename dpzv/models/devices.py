"""Where a party computes."""

import torch

from dpzv.errors import InputError


def select_device(name: str, party: str) -> torch.device:
    """`name` is "auto", "cpu", "cuda" or "cuda:N"."""
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda:0" if count else "cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise InputError(
            f"party {party!r}: device {name!r} is not available, as PyTorch sees {count} CUDA "
            'devices here. Set device to "auto" or "cpu".'
        )
    return torch.device("cuda", index)
