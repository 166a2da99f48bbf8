"""The process in which a sweep fine-tunes one run."""

import tomllib
from pathlib import Path

from dpzv.finetuning.config import build_finetune
from dpzv.finetuning.running import finetune
from dpzv.runs.children import Parent, work_for_parent
from dpzv.sweeps.commands import GRACE_SECONDS


def _run(sweep: Parent) -> None:
    job = sweep.inbox.get(timeout=60)
    config, out = build_finetune(tomllib.loads(job["config"])), Path(job["out"])
    finetune(config, out, out.exists(), lambda progress: sweep.tell("progress", progress=progress))


if __name__ == "__main__":
    work_for_parent(_run, GRACE_SECONDS)
