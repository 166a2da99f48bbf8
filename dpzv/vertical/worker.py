"""One party of a simulation. The launcher sends it the job, and then the server's port."""

import queue
import sys
import tomllib
from pathlib import Path

from dpzv.config import SERVER, build_config
from dpzv.errors import RunError
from dpzv.runs.children import Parent, work_for_parent
from dpzv.runs.process import simulating
from dpzv.transport.channel import Address
from dpzv.vertical.deployment import Endpoint, join, serve

_HOST = "127.0.0.1"
_ORPHAN_SECONDS = 5.0


@simulating()
def _run(launcher: Parent) -> None:
    party, job = sys.argv[1], launcher.inbox.get(timeout=60)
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


if __name__ == "__main__":
    work_for_parent(_run, _ORPHAN_SECONDS)
