"""The process of one run. It reports in JSON lines, and stops when its standard input closes."""

import json
import logging
import os
import signal
import sys
import tempfile
import threading
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.experiments.sweep.kinds import Report, cause
from dpzv.finetune.config import build_finetune, is_finetune
from dpzv.runtime.process import Interrupted, interruptible

log = logging.getLogger("dpzv.sweep")


def execute(command: str, config: str, folder: Path, report: Report) -> None:
    tree = tomllib.loads(config)
    if command == "finetune":
        from dpzv.finetune.running import finetune

        finetune(build_finetune(tree), folder, folder.exists(), report)
        return
    if is_finetune(tree):
        from dpzv.experiments.audit.language import audit_language as audit
    else:
        from dpzv.experiments.audit.vertical import audit_vertical as audit
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / f"{folder.name}.toml"
        storage.write_bytes(path, config.encode())
        audit(path, {}, folder, log.info, report)


class _Sweep(logging.Handler):
    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._pipe = open(descriptor, "wb", buffering=0)  # noqa: SIM115

    def tell(self, *event: Any) -> None:
        with suppress(OSError):  # the sweep has ended, and `_watch` ends this process
            storage.append(self._pipe, json.dumps(event).encode() + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.tell("log", record.name, record.levelno, record.getMessage())


def _watch() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> int:
    sweep = _Sweep(int(sys.argv[1]))
    logging.getLogger("dpzv").addHandler(sweep)
    logging.getLogger("dpzv").setLevel(logging.INFO)
    try:
        with interruptible():
            command, config, folder = json.loads(sys.stdin.buffer.readline())
            threading.Thread(target=_watch, daemon=True).start()
            execute(command, config, Path(folder), lambda step: sweep.tell("progress", *step))
    except Interrupted as signal_name:
        sweep.tell("error", f"it was stopped by {signal_name}")
    except Exception as error:
        sweep.tell("error", cause(error))
    else:
        return 0
    return 1


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # every file is closed, and unloading torch takes most of a second
