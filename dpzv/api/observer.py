"""A caller's callback, kept from stopping or steering the run that it watches.

Its rows depend on labels, so a run that ended on their account would tell the clients something.
"""

import copy
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from dpzv.errors import InputError

log = logging.getLogger("dpzv")


class Observer:
    def __init__(self, callback: Callable[[dict[str, Any]], object]) -> None:
        if not callable(callback):
            raise InputError(
                "callback must be a function of one row, as in callback=print "
                f"(got {type(callback).__name__})"
            )
        self._callback = callback
        self._warned = False

    def __call__(self, row: Mapping[str, Any]) -> None:
        with _real_interrupts(), torch.random.fork_rng(devices=[]):
            try:
                self._callback(copy.deepcopy(dict(row)))
            except BaseException:
                if not self._warned:
                    log.warning("the callback raised an error, and the run goes on", exc_info=True)
                self._warned = True


@contextmanager
def _real_interrupts() -> Iterator[None]:
    """A Ctrl-C inside it is raised again on leaving, even if something there has caught it."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = False

    def interrupt(*_: object) -> None:
        nonlocal pressed
        pressed = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if pressed:
        raise KeyboardInterrupt
