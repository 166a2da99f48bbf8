"""A party's device, and what it reports about its use of the machine."""

import os

import torch

from dpzv.config import Config
from dpzv.models.devices import select_device
from dpzv.parties.terms import Usage
from dpzv.runtime.process import peak_memory


def party_device(config: Config, party: str) -> torch.device:
    return select_device(config.party(party).device or config.device, party)


def measure_usage(device: torch.device) -> Usage:
    return Usage(
        pid=os.getpid(),
        device=str(device),
        peak_memory_bytes=peak_memory(),
        peak_cuda_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    )
