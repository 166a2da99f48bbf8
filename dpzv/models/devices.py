"""Where a party computes, and where its rows wait."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dpzv.errors import InputError, RunError

# Of a GPU's free memory, what rows may take. Activations and other parties need the rest.
_ROWS_SHARE = 0.25
_STREAMED_BYTES = 2**28


def select_device(name: str, party: str, turn: int = 0) -> torch.device:
    """`name` is "auto", "cpu", "cuda" or "cuda:N". Under "auto", turns go round the GPUs."""
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and not count:
        return torch.device("cpu")
    index = turn % count if name == "auto" else int(name.partition(":")[2] or 0)
    if index >= count:
        raise InputError(
            f"party {party!r}: device {name!r} is not available, as PyTorch sees {count} CUDA "
            'devices here. Set device to "auto" or "cpu".'
        )
    torch.cuda.init()  # its generators can be seeded only from here on
    return torch.device("cuda", index)


def storage_device(size: int, device: torch.device) -> torch.device:
    """Where `size` bytes of rows are kept: on `device` if they fit, or else in main memory."""
    if device.type == "cpu" or size <= _ROWS_SHARE * torch.cuda.mem_get_info(device)[0]:
        return device
    return torch.device("cpu")


def stored_for(device: torch.device, rows: Tensor) -> Tensor:
    """`rows` on their `storage_device`. Move each batch of them to `device`."""
    return rows.to(storage_device(rows.nbytes, device))


def streamed(rows: Tensor, device: torch.device) -> Iterator[Tensor]:
    """`rows` on `device`: whole if they are there, or else in parts of bounded size."""
    if rows.device == device:
        yield rows
        return
    for part in rows.split(max(_STREAMED_BYTES // max(rows[:1].nbytes, 1), 1)):
        yield part.to(device)


@contextmanager
def explaining_memory(who: str, remedy: str = "") -> Iterator[None]:
    """A GPU that runs out of memory inside becomes an error that says what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"{who} ran out of GPU memory. Lower train.micro_batch, which may change on --resume, "
            f"or choose another `device`. {remedy}".strip()
        ) from error
