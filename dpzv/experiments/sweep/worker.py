"""The process that `launching` starts."""

import tomllib
from pathlib import Path

from dpzv.experiments.sweep.launching import GRACE_SECONDS
from dpzv.finetune.config import build_finetune
from dpzv.finetune.running import finetune
from dpzv.runtime.children import Parent, work_for_parent


def _run(sweep: Parent) -> None:
    job = sweep.inbox.get(timeout=60)
    config, out = build_finetune(tomllib.loads(job["config"])), Path(job["out"])
    finetune(config, out, out.exists(), lambda progress: sweep.tell("progress", progress=progress))


if __name__ == "__main__":
    work_for_parent(_run, GRACE_SECONDS)
