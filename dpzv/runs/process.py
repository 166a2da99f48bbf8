"""A party's own process: its share of the cores, its peak memory, and signals."""

import ctypes
import gc
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Of the whole process, since the server's handlers run on gRPC's threads.
_simulations: set[object] = set()
_CORES = "_DPZV_CORES"


class Interrupted(BaseException):
    """SIGTERM or Ctrl-C. Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def simulating() -> Iterator[None]:
    """Inside it, this process's parties know that all the others are on the same machine."""
    token = object()
    _simulations.add(token)
    try:
        yield
    finally:
        _simulations.remove(token)


def is_simulating() -> bool:
    return bool(_simulations)


def thread_share(parties: int) -> int:
    """How many threads each of `parties` processes on this machine may use."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, int(os.environ.get(_CORES, cores)) // parties)


def thread_limits(threads: int) -> dict[str, str]:
    """The environment of a process whose libraries are to use so many threads."""
    names = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"
    return dict.fromkeys(names, str(threads))


def core_limits(cores: int) -> dict[str, str]:
    """The same, for a process that shares out so many cores among its own children."""
    return thread_limits(cores) | {_CORES: str(cores)}


def peak_memory() -> int:
    """The most resident bytes that this process has had."""
    # On Linux `ru_maxrss` starts from the parent's peak, so it would count the launcher too.
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def interruptible() -> Iterator[None]:
    """Raise `Interrupted` at the first signal. Later ones would only break the clean-up."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    raised = False

    def interrupt(number: int, _: object) -> None:
        nonlocal raised
        if not raised:
            raised = True
            raise Interrupted("Ctrl-C (SIGINT)" if number == signal.SIGINT else "SIGTERM")

    earlier = {n: signal.signal(n, interrupt) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def importing() -> Iterator[None]:
    """Torch's import makes little garbage, and looking for it takes a fifth of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def return_free_memory() -> None:
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc's alone
        trim(0)


def keep_freed_memory() -> None:
    """Let a loop reuse its temporary tensors' memory, and not fault it in anew at every step.

    glibc keeps freed blocks up to the largest size that it has seen freed, at most 32 MiB
    (mallopt(3), on M_MMAP_THRESHOLD). These zeros are never touched, so they take no memory.
    """
    bytes(31 << 20)
