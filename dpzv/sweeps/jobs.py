"""Runs in processes of their own, several at a time, with the cores and GPUs shared out."""

import os
import queue
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol, TypedDict, TypeVar

from dpzv.errors import RunError
from dpzv.runs.children import Child, Event, cause_of_failure, end, log_again
from dpzv.runs.process import core_limits, thread_share
from dpzv.runs.progress import Progress, ignore

GRACE_SECONDS = 60.0  # a large model's checkpoint takes long to write

_Name = TypeVar("_Name")


class Job(TypedDict):
    """All that `worker` needs. Paths are absolute."""

    config: str  # TOML, with an `[audit]` table for an audit
    out: str
    names_gpu: bool  # as in "cuda:1", whose number hiding a GPU would change


class Pool(Protocol):
    """`size` places, each for one run at a time."""

    size: int

    def start(self, place: int, job: Job) -> None: ...

    def hear(self) -> tuple[int, Event]:
        """The next event of any place. A run's last is "exit", and its own deadlines bound this."""

    def close(self) -> None:
        """Stop the runs that are left, which write their checkpoints."""


def start_worker(job: Job, environment: Mapping[str, str], hear: Callable[[Event], None]) -> Child:
    child = Child("dpzv.sweeps.worker", (), environment, hear)
    child.send(job)
    return child


class LocalPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        self._children: dict[int, Child] = {}
        self._gpus = _visible_gpus() if size > 1 else []

    def start(self, place: int, job: Job) -> None:
        environment = core_limits(thread_share(self.size)) if self.size > 1 else {}
        if self._gpus and not job["names_gpu"]:
            own = self._gpus[place :: self.size] or [self._gpus[place % len(self._gpus)]]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        self._children[place] = start_worker(
            job, environment, lambda event: self._events.put((place, event))
        )

    def hear(self) -> tuple[int, Event]:
        place, event = self._events.get()
        if event["event"] == "exit":
            end([self._children.pop(place)], GRACE_SECONDS)
        return place, event

    def close(self) -> None:
        end(self._children.values(), GRACE_SECONDS)


def run_jobs(
    pool: Pool, jobs: Iterable[tuple[_Name, Job]], report: Callable[[Progress], None] = ignore
) -> Iterator[tuple[_Name, RunError | None]]:
    """Each job's name and its failure, if any, as it ends. A job is drawn when a place is free."""
    waiting = iter(jobs)
    running: dict[int, _Name] = {}
    causes: dict[int, str] = {}
    while True:
        free = [place for place in range(pool.size) if place not in running]
        for place, (name, job) in zip(free, waiting, strict=False):
            running[place] = name
            pool.start(place, job)
        if not running:
            return
        place, event = pool.hear()
        match event["event"]:
            case "log":
                log_again(event)
            case "progress":
                report(Progress(*event["progress"]))
            case "error":
                causes[place] = cause_of_failure(event)
            case _:
                cause = causes.pop(place, None)
                failure = RunError(cause or cause_of_failure(event)) if event["status"] else None
                yield running.pop(place), failure


def _visible_gpus() -> list[str]:
    import torch

    count = torch.cuda.device_count()
    stated = os.environ.get("CUDA_VISIBLE_DEVICES")
    return stated.split(",")[:count] if stated else [str(index) for index in range(count)]
