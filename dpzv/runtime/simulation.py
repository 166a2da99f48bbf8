"""Simulation on one machine: start a process for each party, and end them all if one fails."""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dpzv import storage
from dpzv.config import SERVER, Config
from dpzv.config.loading import to_toml
from dpzv.errors import InputError, RunError
from dpzv.runtime.budget import require_room
from dpzv.runtime.deployment import require_clients
from dpzv.runtime.folder import RESULT_FILE, Folder, holds_run, require_usable
from dpzv.runtime.process import thread_share
from dpzv.runtime.progress import Progress, ignore

log = logging.getLogger("dpzv.launcher")

_GRACE_SECONDS = 5.0
_Events = queue.SimpleQueue[tuple[str, dict[str, Any]]]


def simulate(
    config: Config, out: Path, resume: bool = False, report: Callable[[Progress], None] = ignore
) -> dict[str, Any]:
    """Run every party, and return `result.json`."""
    require_files(config)
    if (finished := admit(config, out, resume)) is not None:
        return finished
    if config.network.transport == "memory":
        from dpzv.runtime.local import run_locally

        return run_locally(config, out, resume, report)
    with Folder(out, SERVER, resume):  # so that a crash at any moment can be resumed
        pass
    events: _Events = queue.SimpleQueue()
    processes: dict[str, subprocess.Popen[bytes]] = {}
    job = {"config": to_toml(config), "out": str(out.absolute()), "resume": resume}
    try:
        for party in (SERVER, *config.client_names):
            threads = config.party(party).threads or thread_share(len(config.client_names) + 1)
            processes[party] = _start(party, threads, events)
            _send(processes[party], job)
        _supervise(processes, events, report, config.network.on_lost == "continue")
    finally:
        _end(list(processes.values()))
    return storage.read_json(out / RESULT_FILE)


def admit(config: Config, out: Path, resume: bool) -> dict[str, Any] | None:
    """Refuse a run that cannot start in `out`. Returns the result of one that has finished."""
    require_clients(config)
    for party in (SERVER, *config.client_names):
        require_usable(out, party, resume)
    if not holds_run(out, SERVER):
        require_room(config)
    elif (out / RESULT_FILE).exists():
        with Folder(out, SERVER, resume) as folder:
            folder.stored(config)
        return storage.read_json(out / RESULT_FILE)
    return None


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


def _start(party: str, threads: int, events: _Events) -> "subprocess.Popen[bytes]":
    reading, writing = os.pipe()
    limits = dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads)
    )
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "dpzv.runtime.worker", party, str(writing)],
        stdin=subprocess.PIPE,
        bufsize=0,
        pass_fds=[writing],
        env=os.environ | limits | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # Ctrl-C reaches the launcher alone, which ends them in order
    )
    os.close(writing)
    log.info("started %s as process %s", party, process.pid)

    def relay() -> None:
        with open(reading, "rb") as lines:
            for line in lines:
                with suppress(ValueError):  # a killed process may leave half a line
                    events.put((party, json.loads(line)))
        events.put((party, {"event": "exit", "status": process.wait()}))

    threading.Thread(target=relay, daemon=True).start()
    return process


def _send(process: "subprocess.Popen[bytes]", value: Any) -> None:
    assert process.stdin is not None
    with suppress(OSError):  # its death arrives as an event
        storage.append(process.stdin, json.dumps(value).encode() + b"\n")


def _supervise(
    processes: dict[str, "subprocess.Popen[bytes]"],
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
                logging.getLogger(event["name"]).log(event["level"], "%s", event["text"])
            case {"event": "progress"}:
                training = True
                report(Progress(*event["progress"]))
            case {"event": "port"}:
                for client in processes.keys() - {SERVER}:
                    _send(processes[client], event["port"])
            case {"event": "exit", "status": 0}:
                if party == SERVER:
                    return
            case {"event": "error", "echo": True}:
                echoes.add(party)  # the server's own, fuller error is on its way
            case {"event": "error", "code": 2}:
                named = repr(party) in event["text"]
                raise InputError(event["text"] if named else f"party {party!r}: {event['text']}")
            case _ if party not in echoes:
                why = f"party {party!r} failed: {event.get('text') or _death(event['status'])}"
                if party == SERVER or not (survives_losses and training):
                    raise RunError(
                        f"{why}. The others were stopped; --resume goes on with the run."
                    )
                log.warning("%s", why)
                echoes.add(party)


def _death(status: int) -> str:
    if status > 0:
        return f"it exited with status {status}"
    return f"it was killed by signal {-status} ({signal.Signals(-status).name})"


def _end(processes: list["subprocess.Popen[bytes]"]) -> None:
    """SIGTERM lets each write its checkpoint; one that does not end in time is killed."""
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait(_GRACE_SECONDS)
        assert process.stdin is not None
        process.stdin.close()
