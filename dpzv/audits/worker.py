"""A process that makes attack runs for an audit's `AttackPool`."""

import logging
import sys
import tomllib
from pathlib import Path

from dpzv.runs.children import Parent, work_for_parent
from dpzv.runs.process import importing
from dpzv.runs.progress import ignore

with importing():
    from dpzv.audits.label_inference import infer_labels
    from dpzv.audits.pool import GRACE_SECONDS
    from dpzv.audits.reconstruction import rebuild_features
    from dpzv.audits.runner import AuditRunner
    from dpzv.config import build_config

_ATTACKS = {attack.__name__: attack for attack in (infer_labels, rebuild_features)}


def _run(audit: Parent) -> None:
    logging.getLogger("dpzv").setLevel(logging.ERROR)
    runner = AuditRunner(Path(sys.argv[1]), lambda _: None, ignore, place=int(sys.argv[2]))
    audit.tell("free")
    while True:
        job = audit.inbox.get()  # the audit ends this process, and so does its death
        config = build_config(tomllib.loads(job["config"]))
        found = _ATTACKS[job["attack"]](runner, config, job["clients"], job["known"])
        audit.tell("free", found=found)


if __name__ == "__main__":
    work_for_parent(_run, GRACE_SECONDS)
