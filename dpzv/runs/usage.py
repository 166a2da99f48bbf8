"""A party's device, and what it reports about its use of the machine."""

import os
from typing import Annotated

import torch
from pydantic import Field

from dpzv.config import SERVER, Config
from dpzv.models.devices import select_device
from dpzv.record import Record
from dpzv.runs.process import is_simulating, peak_memory

_Bytes = Annotated[int, Field(ge=0, lt=2**60)]


class Usage(Record):
    """What a party reports about its process."""

    pid: Annotated[int, Field(ge=0, lt=2**40)]
    device: Annotated[str, Field(max_length=32)]
    peak_memory_bytes: _Bytes
    peak_cuda_bytes: _Bytes | None = None
    upload_epsilon: Annotated[float, Field(gt=0, le=1000)] | None = None
    upload_delta: Annotated[float, Field(gt=0, lt=1)] | None = None

    def without_memory(self) -> "Usage":
        """Memory depends on a party's rows. Protocol 1 needs a number, so 0 stands for none."""
        return self.model_copy(update={"peak_memory_bytes": 0, "peak_cuda_bytes": None})


def party_device(config: Config, party: str) -> torch.device:
    """In a simulation, "auto" deals out the GPUs: first to the clients, with their large models."""
    name = config.party(party).device or config.device
    if name != "auto" or not is_simulating():
        return select_device(name, party)
    parties = *config.client_names, SERVER
    dealt = [each for each in parties if (config.party(each).device or config.device) == "auto"]
    return select_device(name, party, dealt.index(party))


def measure_usage(device: torch.device) -> Usage:
    return Usage(
        pid=os.getpid(),
        device=str(device),
        peak_memory_bytes=peak_memory(),
        peak_cuda_bytes=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None,
    )
