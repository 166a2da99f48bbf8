"""The process that talks to Ray for a sweep, and what it starts on a node for each run."""

import fcntl
import logging
import os
import queue
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray

from dpzv import storage
from dpzv.errors import RunError
from dpzv.runs.children import Child, Event, Parent, end, work_for_parent
from dpzv.runs.process import core_limits
from dpzv.sweeps.jobs import GRACE_SECONDS, Job, start_worker
from dpzv.text import cause

_PLACING_SECONDS = 3600.0  # others may be using the cluster
_ANSWER_SECONDS = 300.0
_POLL_SECONDS = 1.0


class Node:
    """A Ray actor that lives as long as one run. Without it, the run's process stops."""

    def __init__(self) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._children: list[Child] = []

    def start(
        self, job: Job, environment: Mapping[str, str], release: str, witnesses: Sequence[str]
    ) -> str | None:
        """Why this node cannot take the run, if it cannot."""
        node = f"node {socket.gethostname()}"
        if version("dpzv") != release:
            return f"{node} has dpzv {version('dpzv')}, and the sweep has {release}"
        for witness in witnesses:
            if not _is_locked(witness):
                return (
                    f"{node} does not share {Path(witness).parent} with the sweep. Every node "
                    "needs that folder at that path, on a file system whose locks work across them."
                )
        self._children.append(start_worker(job, environment, self._events.put))
        return None

    def heard(self) -> list[Event]:
        with suppress(queue.Empty):
            first = self._events.get(timeout=_POLL_SECONDS)
            return [first, *(self._events.get() for _ in range(self._events.qsize()))]
        return []

    def stop(self) -> None:
        end(self._children, GRACE_SECONDS)


def _is_locked(path: str) -> bool:
    """On a node with its own copy of a folder, a lifetime budget could be spent once more."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


@contextmanager
def _witness(folder: str) -> Iterator[str]:
    """A locked file, which a node that shares `folder` finds locked."""
    with storage.writing(folder):
        os.makedirs(folder, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".witness-") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file.name


def shares(
    nodes: Sequence[Mapping[str, float]], size: int | None, use_gpus: bool
) -> tuple[int, int, float]:
    """How many runs go at once, and the cores and GPUs of each. Every node has room for one."""
    with_gpus = [node for node in nodes if node.get("GPU") and use_gpus]
    usable = [node for node in with_gpus or nodes if node.get("CPU", 0) >= 1]
    if not usable:
        raise RunError("none of its nodes has a core to give")
    cores, gpus = (sum(int(node.get(kind, 0)) for node in usable) for kind in ("CPU", "GPU"))
    size = min(size or (gpus if with_gpus else cores), cores)
    each = min(cores // size, *(int(node["CPU"]) for node in usable))
    size = min(size, sum(int(node["CPU"]) // each for node in usable))
    # Ray counts in steps of 10⁻⁴, and never splits a fraction over two GPUs.
    return size, each, (10_000 // -(-size // gpus)) / 10_000 if with_gpus else 0.0


def _follow(sweep: Parent, place: int, node: Any, started: Any) -> None:
    last: Event = {"event": "exit", "status": 1}
    try:
        last["text"] = ray.get(started, timeout=_PLACING_SECONDS)
        while not last["text"]:
            for event in ray.get(node.heard.remote(), timeout=_ANSWER_SECONDS):
                if event["event"] == "exit":
                    last = event
                    return
                sweep.tell("run", place=place, heard=event)
    except Exception as error:
        last["text"] = f"Ray could not start or keep it: {cause(error)}"
    finally:
        with suppress(Exception):
            ray.kill(node)
        sweep.tell("run", place=place, heard=last)


def _drive(sweep: Parent) -> None:
    setup = sweep.inbox.get(timeout=60)
    try:
        ray.init(setup["address"], logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise RunError(cause(error)) from error
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    size, cores, gpus = shares(alive, setup["size"], setup["gpus"])
    actor = ray.remote(num_cpus=cores, num_gpus=gpus)(Node)
    data = {name: os.path.abspath(os.environ[name]) for name in {"DPZV_DATA"} & os.environ.keys()}
    nodes: dict[int, Any] = {}
    with ExitStack() as stack:
        terms = version("dpzv"), [stack.enter_context(_witness(each)) for each in setup["folders"]]
        sweep.tell("ready", size=size)
        try:
            while True:  # until the sweep ends this process, or dies
                with suppress(queue.Empty):
                    order = sweep.inbox.get(timeout=_POLL_SECONDS)
                    node = nodes[order["place"]] = actor.remote()
                    started = node.start.remote(order["job"], core_limits(cores) | data, *terms)
                    following = sweep, order["place"], node, started
                    threading.Thread(target=_follow, args=following, daemon=True).start()
        finally:
            stopping = [node.stop.remote() for node in nodes.values()]
            ray.wait(stopping, num_returns=len(stopping), timeout=GRACE_SECONDS)


if __name__ == "__main__":
    work_for_parent(_drive, GRACE_SECONDS)
