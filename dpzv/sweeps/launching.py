"""One fine-tuning run in a process of its own, whose peak memory is that run's alone."""

import queue
from pathlib import Path

from dpzv.config.loading import to_toml
from dpzv.errors import RunError
from dpzv.finetuning.config import FinetuneConfig
from dpzv.runs.children import Child, Event, cause_of_failure, end, log_again
from dpzv.runs.progress import Progress
from dpzv.sweeps.kinds import Report

GRACE_SECONDS = 60.0  # a large model's checkpoint takes long to write


def launch(config: FinetuneConfig, folder: Path, report: Report) -> None:
    """Return once the run in `folder` has finished."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    child = Child("dpzv.sweeps.worker", (), {}, events.put)
    try:
        child.send({"config": to_toml(config), "out": str(folder.absolute())})
        while True:
            match event := events.get():
                case {"event": "log"}:
                    log_again(event)
                case {"event": "progress"}:
                    report(Progress(*event["progress"]))
                case {"event": "exit", "status": 0}:
                    return
                case _:
                    raise RunError(cause_of_failure(event))
    finally:
        end([child], GRACE_SECONDS)
