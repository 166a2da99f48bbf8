"""Logs, tables and progress. Everything passes through `printable`, and nothing is markup."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from dpzv.errors import RunError
from dpzv.runs.progress import Progress
from dpzv.text import printable

_PLAIN_SECONDS = 2.0
_LOG_SECONDS = 10.0


class _Lines(logging.Handler):
    def __init__(self, stamped: bool) -> None:
        super().__init__()
        self._stamped = stamped

    def emit(self, record: logging.LogRecord) -> None:
        text, level = record.getMessage(), "warning: " * (record.levelno >= logging.WARNING)
        if self._stamped:
            moment = time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(record.created))
            text = f"{moment} {record.name.removeprefix('dpzv.')} {level}" + text.replace("\n", " ")
        else:
            text = level + text
        announce(text)


def show_logs(stamped: bool = False) -> None:
    """Warnings only, or, for a deployed party, every line with its time and party."""
    logger = logging.getLogger("dpzv")
    logger.handlers, logger.propagate = [_Lines(stamped)], False
    logger.setLevel(logging.INFO if stamped else logging.WARNING)
    logging.getLogger("dpzv.backbone").setLevel(logging.INFO)  # one pass may take minutes


def say(*lines: str) -> None:
    try:
        print("\n".join(map(printable, lines)), flush=True)
    except BrokenPipeError:
        raise  # typer ends quietly, as a command before `head` should
    except OSError as error:
        _discard(sys.stdout)
        raise RunError(f"cannot write to standard output: {error.strerror}") from error


def announce(line: str) -> None:
    """To standard error. A run does not end because its progress cannot be shown."""
    try:
        print(printable(line), file=sys.stderr, flush=True)  # looked up late: a live bar wraps it
    except OSError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """What is left in the stream's buffer would fail again when Python exits."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first `left` columns are aligned left. No cell is ever cut."""
    cells = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        padded = (
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        say("  ".join(padded).rstrip())
    say("")


def describe_progress(progress: Progress) -> str:
    spent = "not private" if progress.epsilon is None else f"ε spent {progress.epsilon:.3f}"
    return f"{progress.phase}: {progress.done}/{progress.total} {progress.unit}, {spent}"


def progress_lines(write: Callable[[str], None], seconds: float) -> Callable[[Progress], None]:
    phase, shown = "", 0.0

    def report(progress: Progress) -> None:
        nonlocal phase, shown
        if progress.phase != phase or time.monotonic() - shown >= seconds:
            phase, shown = progress.phase, time.monotonic()
            write(describe_progress(progress))

    return report


def logged_progress(party: str = "server") -> Callable[[Progress], None]:
    return progress_lines(logging.getLogger(f"dpzv.{party}").info, _LOG_SECONDS)


@contextmanager
def live_progress() -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal, and plain lines anywhere else."""
    if not sys.stderr.isatty():
        yield progress_lines(announce, _PLAIN_SECONDS)
        return
    from rich import progress as bars
    from rich.console import Console

    columns = bars.BarColumn(20), bars.TimeElapsedColumn(), bars.TextColumn("{task.description}")
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda progress: bar.update(
            task,
            completed=progress.done,
            total=progress.total + 1,  # a full bar would stop its clock during the refit
            description=describe_progress(progress),
        )
