"""How much more memory this process can have, and the refusal of work that cannot fit in it."""

import math
import os
import resource
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from dpzv.errors import InputError

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Need:
    """The bytes that one stage of a run holds at its peak."""

    purpose: str
    keys: str  # the config keys that lower it
    tensors: int  # on the party's device
    host: int = 0  # in main memory, whatever the device


def require_memory(
    who: str, needs: Iterable[Need], device: torch.device, elsewhere: bool = False
) -> None:
    """`elsewhere` says that other processes hold part of it, so this one's limits do not apply."""
    on_host = device.type == "cpu"
    room, source = min(_machine_rooms() if elsewhere else [*_machine_rooms(), *_process_rooms()])
    for need in sorted(needs, key=lambda need: -need.tensors - need.host):
        _require(who, need, need.host + need.tensors * on_host, room, source)
        if not on_host:
            free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
            _require(who, need, need.tensors, free, f"the memory of {device}")


def _require(who: str, need: Need, size: int, room: float, source: str) -> None:
    if size > room:
        raise InputError(
            f"{who} would need at least {size / 2**30:,.2f} GiB of memory for {need.purpose}, and "
            f"{source} leaves {max(room, 0) / 2**30:,.2f} GiB. Lower {need.keys}, or give it more "
            "memory. No privacy budget was spent."
        )


def _process_rooms() -> Iterator[tuple[float, str]]:
    status = _sizes(_PROC / "self/status")
    for kind, used, name in (
        (resource.RLIMIT_AS, "VmSize", "the limit on its address space (ulimit -v)"),
        (resource.RLIMIT_DATA, "VmData", "the limit on its data (ulimit -d)"),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - status.get(used, 0), name


def _machine_rooms() -> Iterator[tuple[float, str]]:
    """Other programs' memory counts as free, since they may end or be swapped out."""
    swap = _sizes(_PROC / "meminfo").get("SwapTotal", 0)
    spare = swap - _sizes(_PROC / "self/status").get("RssAnon", 0)
    yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + spare, "this machine"
    yield min(_cgroup_limits(), default=math.inf) + spare, "the limit of its container (cgroup)"


def _cgroup_limits() -> Iterator[int]:
    """Of this process's control group and of those above it, in either version of cgroups."""
    for line in _lines(_PROC / "self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            yield from map(int, filter(str.isdigit, _lines(_CGROUPS / controllers / folder / name)))


def _sizes(path: Path) -> dict[str, int]:
    fields = (line.split() for line in _lines(path) if line.endswith(" kB"))
    return {name.rstrip(":"): 1024 * int(size) for name, size, _ in fields}


def _lines(path: Path) -> list[str]:
    with suppress(OSError):  # only Linux has these files
        return path.read_text(errors="replace").splitlines()
    return []
