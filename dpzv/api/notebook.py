"""Progress bars in Jupyter. Anywhere else, the Python API shows none."""

import html
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from dpzv.report.terminal import describe_progress
from dpzv.runs.progress import Progress

_SECONDS = 0.2


class Bar:
    """Without a display `handle`, it only logs what is announced."""

    def __init__(self, handle: Any = None) -> None:
        self._handle, self._title, self._phase, self._shown = handle, "", "", 0.0

    def announce(self, line: str) -> None:
        logging.getLogger("dpzv").info("%s", line)
        self._title, self._phase = f"{line}. ", ""
        self._show("", self._title)

    def report(self, progress: Progress) -> None:
        if progress.phase != self._phase or time.monotonic() - self._shown >= _SECONDS:
            self._phase, self._shown = progress.phase, time.monotonic()
            filled = f' value="{progress.done}" max="{max(progress.total, 1)}"'
            self._show(filled, self._title + describe_progress(progress))

    def _show(self, filled: str, text: str) -> None:
        if self._handle is not None:
            markup = f"<progress{filled}></progress> {html.escape(text)}"
            self._handle.update({"text/html": markup, "text/plain": text}, raw=True)


@contextmanager
def progress_bar() -> Iterator[Bar]:
    """In the cell that is running. It is gone again at the end."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        yield Bar()
        return
    nothing = {"text/plain": ""}
    handle = import_module("IPython.display").display(nothing, raw=True, display_id=True)
    try:
        yield Bar(handle)
    finally:
        handle.update(nothing, raw=True)
