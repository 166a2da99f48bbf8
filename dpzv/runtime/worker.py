"""One party of a simulation. It talks to the launcher in JSON lines.

Standard input brings the job, then the server's port. When it closes, the launcher is dead.
"""

import json
import logging
import os
import queue
import signal
import sys
import threading
import time
import tomllib
import traceback
from pathlib import Path
from typing import Any

from dpzv.config import SERVER, build_config
from dpzv.errors import DpzvError, RunError
from dpzv.runtime.deployment import Endpoint, join, serve
from dpzv.runtime.process import Interrupted, interruptible
from dpzv.transport.channel import Address

_HOST = "127.0.0.1"
_ORPHAN_SECONDS = 5.0


class _Launcher(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._descriptor = descriptor
        threading.Thread(target=self._listen, daemon=True).start()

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

    def _listen(self) -> None:
        for line in open(0, "rb", closefd=False):  # noqa: SIM115
            self.inbox.put(json.loads(line))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)


def _run(party: str, launcher: _Launcher) -> None:
    job = launcher.inbox.get(timeout=60)
    config, out = build_config(tomllib.loads(job["config"])), Path(job["out"])

    def endpoint() -> Endpoint:
        try:
            return Endpoint(
                Address(_HOST, launcher.inbox.get(timeout=config.network.timeout)), None
            )
        except queue.Empty:
            raise RunError("the server did not start within network.timeout") from None

    if party != SERVER:
        join(config, party, out, endpoint, job["resume"], local=True)
        return
    serve(
        config,
        out,
        Endpoint(Address(_HOST, 0), None),
        job["resume"],
        local=True,
        report=lambda progress: launcher.tell("progress", progress=progress),
        announce=lambda address: launcher.tell("port", port=address.port),
    )


def main() -> int:
    party, launcher = sys.argv[1], _Launcher(int(sys.argv[2]))
    logging.getLogger("dpzv").addHandler(launcher)
    logging.getLogger("dpzv").setLevel(logging.INFO)
    try:
        with interruptible():
            _run(party, launcher)
    except Interrupted as signal_name:
        launcher.tell("error", code=1, text=f"it was stopped by {signal_name}")
    except DpzvError as error:
        launcher.tell("error", code=error.exit_code, text=str(error), echo=error.is_echo)
    except Exception as error:
        traceback.print_exc()
        launcher.tell("error", code=1, text=f"unexpected {error!r}")
    else:
        return 0
    return 1


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # every file is closed, and unloading torch takes most of a second
