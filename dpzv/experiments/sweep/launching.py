"""One fine-tuning run in a process of its own, whose peak memory is that run's alone."""

import json
import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from dpzv import storage
from dpzv.config.loading import to_toml
from dpzv.errors import RunError
from dpzv.experiments.sweep.kinds import Report
from dpzv.finetune.config import FinetuneConfig
from dpzv.runtime.progress import Progress

_GRACE_SECONDS = 60.0  # a large model's checkpoint takes long to write


def launch(config: FinetuneConfig, folder: Path, report: Report) -> None:
    """Return once the run in `folder` has finished."""
    reading, writing = os.pipe()
    with open(reading, "rb") as events:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dpzv.experiments.sweep.worker", str(writing)],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[writing],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C reaches the sweep alone, which ends the run
            )
        finally:
            os.close(writing)
        assert process.stdin is not None
        failure = None
        try:
            with suppress(OSError):  # it is dead, which its status will show
                job = [to_toml(config), str(folder.absolute())]
                storage.append(process.stdin, json.dumps(job).encode() + b"\n")
            for line in events:
                match json.loads(line) if line.endswith(b"\n") else None:
                    case ["log", name, level, text]:
                        logging.getLogger(name).log(level, "%s", text)
                    case ["progress", *progress]:
                        report(Progress(*progress))
                    case ["error", text]:
                        failure = text
        finally:
            events.close()  # or the run might wait to write, and never save its checkpoint
            process.stdin.close()  # which asks it to stop
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait(_GRACE_SECONDS)
    if process.returncode < 0:
        name = signal.Signals(-process.returncode).name
        raise RunError(
            f"its process was killed by {name}" + ", as for lack of memory" * (name == "SIGKILL")
        )
    if process.returncode:
        raise RunError(failure or f"its process exited with status {process.returncode}")
