"""Both ends of a child process. It reads JSON lines, and writes events as JSON lines.

When its standard input closes, the parent is dead, and the child stops too.
"""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from dpzv import storage
from dpzv.errors import DpzvError
from dpzv.runs.process import Interrupted, interruptible

Event = dict[str, Any]


class Child:
    """Runs `module`, which calls `work_for_parent`.

    `hear` gets each event on another thread, and last of all an "exit" event with the status.
    """

    def __init__(
        self,
        module: str,
        arguments: Collection[str],
        environment: Mapping[str, str],
        hear: Callable[[Event], None],
    ) -> None:
        reading, writing = os.pipe()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments, str(writing)],
            stdin=subprocess.PIPE,
            bufsize=0,
            pass_fds=[writing],
            env={**os.environ, **environment, "PYTHONPATH": path},
            start_new_session=True,  # Ctrl-C reaches the parent alone, which ends it in order
        )
        os.close(writing)
        threading.Thread(target=self._relay, args=(reading, hear), daemon=True).start()

    def send(self, value: Any) -> None:
        assert self.process.stdin is not None
        with suppress(OSError):  # its death arrives as an event
            storage.append(self.process.stdin, json.dumps(value).encode() + b"\n")

    def _relay(self, descriptor: int, hear: Callable[[Event], None]) -> None:
        with open(descriptor, "rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a killed process may leave half a line
                    hear(json.loads(line))
        hear({"event": "exit", "status": self.process.wait()})


def end(children: Collection[Child], grace_seconds: float) -> None:
    """SIGTERM lets each write its checkpoint; one that does not end in time is killed."""
    processes = [child.process for child in children]
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + grace_seconds
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait(grace_seconds)
        assert process.stdin is not None
        process.stdin.close()


def log_again(event: Event) -> None:
    logging.getLogger(event["name"]).log(event["level"], "%s", event["text"])


def cause_of_failure(event: Event) -> str:
    """From an "error" event, or an "exit" one."""
    if text := event.get("text"):
        return str(text)
    if (status := event["status"]) > 0:
        return f"it exited with status {status}"
    return f"it was killed by signal {-status} ({signal.Signals(-status).name})"


class Parent(logging.Handler):
    """The parent, as the child sees it."""

    def __init__(self, descriptor: int, grace_seconds: float) -> None:
        super().__init__()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._descriptor = descriptor
        threading.Thread(target=self._listen, args=(grace_seconds,), daemon=True).start()

    def tell(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event, **fields}).encode() + b"\n"
        self.acquire()
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError:
            pass  # `_listen` ends this process
        finally:
            self.release()

    def emit(self, record: logging.LogRecord) -> None:
        self.tell("log", name=record.name, level=record.levelno, text=record.getMessage())

    def _listen(self, grace_seconds: float) -> None:
        for line in open(0, "rb", closefd=False):  # noqa: SIM115
            self.inbox.put(json.loads(line))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace_seconds)
        os._exit(1)


def work_for_parent(work: Callable[[Parent], None], grace_seconds: float) -> NoReturn:
    """The whole life of a child. An orphan has `grace_seconds` to write its checkpoint."""
    parent, status = Parent(int(sys.argv[-1]), grace_seconds), 1
    logging.getLogger("dpzv").addHandler(parent)
    logging.getLogger("dpzv").setLevel(logging.INFO)
    try:
        with interruptible():
            work(parent)
    except Interrupted as signal_name:
        parent.tell("error", code=1, text=f"it was stopped by {signal_name}")
    except DpzvError as error:
        parent.tell("error", code=error.exit_code, text=str(error), echo=error.is_echo)
    except Exception as error:
        traceback.print_exc()
        parent.tell("error", code=1, text=f"unexpected {error!r}")
    else:
        status = 0
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # every file is closed, and unloading torch takes most of a second
