"""The process in which a sweep makes one run."""

import tomllib
from pathlib import Path

from dpzv.runs.children import Parent, work_for_parent
from dpzv.sweeps.commands import command_of
from dpzv.sweeps.jobs import GRACE_SECONDS, Job


def _run(sweep: Parent) -> None:
    job: Job = sweep.inbox.get(timeout=60)
    tree = tomllib.loads(job["config"])
    command = command_of(tree)
    command.run(
        command.build(tree, {}),
        Path(job["out"]),
        lambda progress: sweep.tell("progress", progress=progress),
    )


if __name__ == "__main__":
    work_for_parent(_run, GRACE_SECONDS)
