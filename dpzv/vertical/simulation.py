"""Simulation on one machine: start a process for each party, and end them all if one fails."""

import logging
import os
import queue
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dpzv.config import SERVER, Config
from dpzv.config.loading import to_toml
from dpzv.errors import InputError, RunError
from dpzv.runs.budget import require_room
from dpzv.runs.children import Child, Event, cause_of_failure, end, log_again
from dpzv.runs.directory import RESULT_FILE, Folder, holds_run, require_usable
from dpzv.runs.process import thread_limits, thread_share
from dpzv.runs.progress import Progress, ignore
from dpzv.runs.results import VerticalResult
from dpzv.vertical.deployment import open_run, require_clients

if TYPE_CHECKING:
    from dpzv.vertical.inputs import InMemoryInputs

log = logging.getLogger("dpzv.launcher")

_GRACE_SECONDS = 5.0
_Events = queue.SimpleQueue[tuple[str, Event]]


def simulate(
    config: Config, out: Path, resume: bool = False, report: Callable[[Progress], None] = ignore
) -> VerticalResult:
    """Run every party, and return `result.json`."""
    require_files(config)
    if (finished := admit(config, out, resume)) is not None:
        return finished
    if config.network.transport == "memory":
        from dpzv.vertical.in_memory import run_locally

        return run_locally(config, out, resume, report)
    with Folder(out, SERVER, resume):  # so that a crash at any moment can be resumed
        pass
    events: _Events = queue.SimpleQueue()
    processes: dict[str, Child] = {}
    job = {"config": to_toml(config), "out": str(out.absolute()), "resume": resume}
    try:
        for party in (SERVER, *config.client_names):
            threads = config.party(party).threads or thread_share(len(config.client_names) + 1)
            processes[party] = _start(party, threads, events)
            processes[party].send(job)
        _supervise(processes, events, report, config.network.on_lost == "continue")
    finally:
        end(processes.values(), _GRACE_SECONDS)
    return VerticalResult.read(out / RESULT_FILE)


def admit(
    config: Config, out: Path, resume: bool, supplied: "InMemoryInputs | None" = None
) -> VerticalResult | None:
    """Refuse a run that cannot start in `out`. Returns the result of one that has finished."""
    require_clients(config)
    for party in (SERVER, *config.client_names):
        require_usable(out, party, resume)
    if not holds_run(out, SERVER):
        require_room(config)
        return None
    with open_run(config, out, resume) as run:
        if not run.finished:
            return None
        from dpzv.vertical.inputs import InMemoryInputs
        from dpzv.vertical.server import finished_result

        return finished_result(config, run, supplied or InMemoryInputs(), config.client_names)


def require_files(config: Config) -> None:
    if config.data.dataset:
        return
    parties = {config.section_name(n): config.party(n) for n in (SERVER, *config.client_names)}
    separate = any(party.test_data for party in parties.values())
    for section, party in parties.items():
        for key in ("data", "test_data") if separate else ("data",):
            if (path := getattr(party, key)) is None:
                raise InputError(f"{section}.{key} is not set, and every party needs it here")
            if not os.path.isfile(path):
                raise InputError(f"{section}.{key}: the file {path} does not exist")


def _start(party: str, threads: int, events: _Events) -> Child:
    limits = thread_limits(threads)
    child = Child("dpzv.vertical.worker", [party], limits, lambda event: events.put((party, event)))
    log.info("started %s as process %s", party, child.process.pid)
    return child


def _supervise(
    processes: dict[str, Child],
    events: _Events,
    report: Callable[[Progress], None],
    survives_losses: bool,
) -> None:
    """Until the server has ended well. Its own deadlines bound this wait."""
    echoes, training = set(), False
    while True:
        party, event = events.get()
        match event:
            case {"event": "log"}:
                log_again(event)
            case {"event": "progress"}:
                training = True
                report(Progress(*event["progress"]))
            case {"event": "port"}:
                for client in processes.keys() - {SERVER}:
                    processes[client].send(event["port"])
            case {"event": "exit", "status": 0}:
                if party == SERVER:
                    return
            case {"event": "error", "echo": True}:
                echoes.add(party)  # the server's own, fuller error is on its way
            case {"event": "error", "code": 2}:
                named = repr(party) in event["text"]
                raise InputError(event["text"] if named else f"party {party!r}: {event['text']}")
            case _ if party not in echoes:
                why = f"party {party!r} failed: {cause_of_failure(event)}"
                if party == SERVER or not (survives_losses and training):
                    raise RunError(
                        f"{why}. The others were stopped; --resume goes on with the run."
                    )
                log.warning("%s", why)
                echoes.add(party)
