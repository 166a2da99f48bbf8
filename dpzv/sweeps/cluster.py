"""A sweep's runs on a Ray cluster whose nodes share the sweep's files.

Ray's driver ends its process when it loses the cluster, and waits long for one that is absent. So
it is a child of the sweep. When the sweep dies it does too, and Ray then ends the runs.
"""

import os
import queue
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from dpzv.errors import InputError, RunError
from dpzv.runs.children import Child, Event, cause_of_failure, end
from dpzv.sweeps.jobs import GRACE_SECONDS, Job

_CONNECT_SECONDS = 60.0


def require_ray(address: str) -> None:
    if find_spec("ray") is None:
        raise InputError("--ray needs the ray extra: pip install '.[ray]' in a clone of dpzv")
    if not isinstance(address, str) or address in ("", "local"):
        raise InputError(
            '--ray needs a running cluster, as HOST:PORT or "auto". On one machine, use --jobs.'
        )


class RayPool:
    """Without a `size`, there is a place for each of the cluster's GPUs, or else for each core.

    A node takes a run only if it sees `folders`, and the locks on their files.
    """

    def __init__(
        self, address: str, size: int | None, folders: Collection[Path], gpus: bool
    ) -> None:
        self._address = address
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        quiet = {"RAY_USAGE_STATS_ENABLED": "0"}
        self._driver = Child("dpzv.sweeps.ray_driver", (), quiet, self._events.put)
        shared = [os.path.realpath(folder) for folder in folders]
        self._driver.send({"address": address, "size": size, "folders": shared, "gpus": gpus})
        try:
            self.size: int = self._connected()["size"]
        except BaseException:
            end([self._driver], 1.0)
            raise

    def start(self, place: int, job: Job) -> None:
        self._driver.send({"place": place, "job": job})

    def hear(self) -> tuple[int, Event]:
        event = self._events.get()
        if event["event"] != "run":
            raise RunError(
                f"lost the Ray cluster at {self._address}: {cause_of_failure(event)}. The same "
                "command goes on with the sweep."
            )
        return event["place"], event["heard"]

    def close(self) -> None:
        end([self._driver], GRACE_SECONDS + 10)

    def _connected(self) -> Event:
        try:
            event = self._events.get(timeout=_CONNECT_SECONDS)
        except queue.Empty:
            event = {"event": "error", "text": f"no answer in {_CONNECT_SECONDS:g} s"}
        if event["event"] != "ready":
            raise RunError(
                f"cannot use the Ray cluster at {self._address}: {cause_of_failure(event)}"
            )
        return event
