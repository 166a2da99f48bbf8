"""The process of one fine-tuning run. It reports in JSON lines, and stops when its input closes."""

import json
import logging
import os
import signal
import sys
import threading
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.experiments.sweep.kinds import cause
from dpzv.finetune.config import build_finetune
from dpzv.finetune.running import finetune
from dpzv.runtime.process import Interrupted, interruptible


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
            text, name = json.loads(sys.stdin.buffer.readline())
            threading.Thread(target=_watch, daemon=True).start()
            config, folder = build_finetune(tomllib.loads(text)), Path(name)
            finetune(config, folder, folder.exists(), lambda step: sweep.tell("progress", *step))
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
