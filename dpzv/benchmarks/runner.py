"""What every benchmark needs: runs of one config under other settings, fresh processes, a file."""

import os
import platform
import queue
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from dpzv import storage
from dpzv.config import SERVER, Config, build_config
from dpzv.config.loading import to_toml
from dpzv.errors import InputError, RunError
from dpzv.runs.bench_results import Benchmark, BenchTable
from dpzv.runs.children import Child, Event, Parent, cause_of_failure, end, work_for_parent
from dpzv.runs.directory import BENCH_FILE, claim
from dpzv.runs.process import thread_share
from dpzv.runs.results import VerticalParty, VerticalResult

Job = Mapping[str, Any]

_GRACE_SECONDS = 5.0
DEFAULT_CONFIG = {
    "method": "dpzv",
    "data": {"dataset": "mnist", "clients": 4},
    "model": {"embedding_dim": 4, "init": "random"},
    "train": {"batch_size": 4096},
}


def claim_folder(out: Path) -> None:
    if (out / BENCH_FILE).exists():
        raise InputError(f"{out} already holds a benchmark. Choose another --out.")
    claim(out, BENCH_FILE).close()


def write_benchmark(
    out: Path, name: str, title: str, notes: list[str], tables: list[BenchTable]
) -> Benchmark:
    import torch

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    cores = f"{thread_share(1)} of {os.cpu_count()} cores"
    machine = f"{cores}, {platform.machine()}, {gpu}, torch {torch.__version__}"
    benchmark = Benchmark(benchmark=name, title=title, machine=machine, notes=notes, tables=tables)
    storage.write_json(out / BENCH_FILE, benchmark.as_dict())
    return benchmark


@dataclass
class BenchRunner:
    """Runs of one vertical config. It claims `out` at once, before anything is measured."""

    config: Config
    out: Path
    announce: Callable[[str], None]

    def __post_init__(self) -> None:
        claim_folder(self.out)

    def variant(self, settings: Mapping[str, Any]) -> Config:
        return build_config(tomllib.loads(to_toml(self.config)), settings)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A run directory that is removed again. It lies in `out`, so that syncs reach a disk."""
        with tempfile.TemporaryDirectory(dir=self.out) as folder:
            yield Path(folder)

    def run(self, settings: Mapping[str, Any]) -> VerticalResult:
        self.announce("running " + ", ".join(f"{key}={value}" for key, value in settings.items()))
        with self.scratch() as folder:
            return simulate_in(folder, self.variant(settings))

    def write(self, name: str, title: str, tables: list[BenchTable]) -> Benchmark:
        data = self.config.data.dataset or "the config's tables"
        notes = [
            f"On {data}, with {len(self.config.client_names)} clients, at "
            f"ε = {self.config.privacy.epsilon:g}.",
            "Each run of a benchmark spends its own ε on the same labels.",
        ]
        return write_benchmark(self.out, name, title, notes, tables)


def simulate_in(folder: Path, config: Config) -> VerticalResult:
    # Imported here, so that a measured child process does not count it.
    from dpzv.vertical.simulation import simulate

    return simulate(config, folder)


def clients_of(result: VerticalResult) -> list[VerticalParty]:
    return [party for name, party in result.parties.items() if name != SERVER]


def measure_in_child(module: str, job: Job, what: str, timeout: float) -> dict[str, Any]:
    """What `module` measures in a fresh process, through `serve_measurement`."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    child, deadline = Child(module, (), {}, events.put), time.monotonic() + timeout
    try:
        child.send(job)
        while (event := events.get(timeout=max(deadline - time.monotonic(), 0)))["event"] == "log":
            pass
    except queue.Empty:
        raise RunError(f"{what} took over {timeout:g} s") from None
    finally:
        end([child], _GRACE_SECONDS)
    if event["event"] == "measured":
        return dict(event["figures"])
    if event.get("code") == InputError.exit_code:
        raise InputError(event["text"])
    advice = ". If memory ran out, lower train.batch_size." * (event["event"] == "exit")
    raise RunError(f"{what} failed: {cause_of_failure(event)}{advice}")


def serve_measurement(measure: Callable[[Job], Mapping[str, Any]]) -> NoReturn:
    """The whole life of the process that `measure_in_child` starts."""

    def work(parent: Parent) -> None:
        parent.tell("measured", figures=measure(parent.inbox.get(timeout=60)))

    work_for_parent(work, _GRACE_SECONDS)
