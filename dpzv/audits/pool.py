"""An audit's attack runs, shared between its own process and workers.

The audit takes them in order, and workers take them from the end. Whatever a worker fails at, the
audit runs itself, so every error is met and reported as it would be without workers.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from dpzv.audits.runner import AuditRunner
from dpzv.config import SERVER, Config
from dpzv.config.loading import to_toml
from dpzv.runs.children import Child, Event, end
from dpzv.runs.process import core_limits, peak_memory, thread_share
from dpzv.runs.usage import party_device

Found = dict[str, Any]  # plain JSON
Attack = Callable[[AuditRunner, Config, Sequence[str], int], Found]  # with the clients, and `known`

GRACE_SECONDS = 5.0
_LEAST_PATIENCE_SECONDS = 60.0
_MOST_JOBS = 4
_MEMORY_SHARE = 0.25  # of the machine's, for all the processes as they stand before any training


def default_jobs(config: Config) -> int:
    """Each process holds every party's data. Call it once this one does."""
    devices = {party_device(config, party).type for party in (SERVER, *config.client_names)}
    if config.has_backbone or devices != {"cpu"}:
        return 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(min(thread_share(1), _MOST_JOBS, int(memory * _MEMORY_SHARE / peak_memory())), 1)


class AttackPool:
    def __init__(self, runner: AuditRunner) -> None:
        self.runner = runner
        self._waiting: list[tuple[Found, Future[Found | None]]] = []
        self._workers: dict[int, Child] = {}
        self._running: dict[int, Future[Found | None]] = {}
        self._lock = threading.Lock()
        self._started = time.monotonic()

    def submit(
        self, attack: Attack, config: Config, clients: Sequence[str], known: int, charged: bool
    ) -> Callable[[], Found]:
        """Call what it returns for the result. `worker` must list `attack`.

        A run that is `charged` to a lifetime budget stays here: it must never be made twice.
        """
        future: Future[Found | None] = Future()
        if not charged:
            job = {"attack": attack.__name__, "config": to_toml(config)}
            self._waiting.append((job | {"clients": list(clients), "known": known}, future))

        def result() -> Found:
            found = None
            if not future.cancel():
                with suppress(TimeoutError):
                    spent = time.monotonic() - self._started
                    found = future.result(max(spent, _LEAST_PATIENCE_SECONDS))
            return attack(self.runner, config, clients, known) if found is None else found

        return result

    @contextmanager
    def working(self, jobs: int) -> Iterator[None]:
        """Inside it, up to `jobs` processes share the cores. This one is among them."""
        with ExitStack() as stack:
            if workers := min(jobs - 1, len(self._waiting)):
                threads = thread_share(workers + 1)
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(min(threads, torch.get_num_threads()))
                stack.callback(self.runner.remove_scratch)
                stack.callback(end, self._workers.values(), GRACE_SECONDS)
                stack.callback(self._withdraw)
                for place in range(1, workers + 1):
                    self._start(place, threads)
            yield

    def _start(self, place: int, threads: int) -> None:
        arguments = str(self.runner.out.absolute()), str(place)
        with self._lock:
            self._workers[place] = Child(
                "dpzv.audits.worker", arguments, core_limits(threads), partial(self._hear, place)
            )

    def _withdraw(self) -> None:
        with self._lock:
            self._waiting.clear()

    def _hear(self, place: int, event: Event) -> None:
        """A worker says "free" when it has started, and then with what each run found."""
        if event["event"] not in ("free", "exit"):
            return
        with self._lock:
            if future := self._running.pop(place, None):
                future.set_result(event.get("found"))
            while event["event"] == "free" and self._waiting:
                job, future = self._waiting.pop()
                if future.set_running_or_notify_cancel():
                    self._running[place] = future
                    self._workers[place].send(job)
                    return
