"""Peak memory in fresh processes: each party's, or that of a client with a large encoder."""

import math
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from dpzv.benchmarks.runner import (
    BenchRunner,
    measure_in_child,
)
from dpzv.config import SERVER
from dpzv.config.backbones import BACKBONES
from dpzv.config.loading import to_toml
from dpzv.config.methods import is_external
from dpzv.runs.bench_results import Benchmark, BenchTable, Unit, Value
from dpzv.text import size
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.vafl import FirstOrder

_INFERENCE, _OURS = "inference", "dpzv"
_PEAKS: dict[str, Unit] = {"peak": "bytes", "over idle": "bytes", "CUDA peak": "bytes"}
_IDLE = "import {}; from dpzv.runs.process import peak_memory; print(peak_memory())"
_CLIENT_IMPORTS = "dpzv.vertical.deployment, dpzv.vertical.client, dpzv.transport.grpc_client"
_SERVER_IMPORTS = "dpzv.vertical.deployment, dpzv.vertical.server, dpzv.vertical.serve"


@cache
def _idle_memory(imports: str) -> int:
    """The peak of a process that has done a party's imports, and holds no weights or data."""
    command = [sys.executable, "-c", _IDLE.format(imports)]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)


def measure_memory(bench: BenchRunner, methods: Sequence[str]) -> Benchmark:
    idle_client, idle_server = _idle_memory(_CLIENT_IMPORTS), _idle_memory(_SERVER_IMPORTS)
    # A step's memory does not depend on how many steps there are.
    short = {"network.transport": "grpc", "train.epochs": min(bench.config.train.epochs or 1, 1)}
    rows: list[list[Value]] = []
    for method in methods:
        for name, party in bench.run({"method": method} | short).parties.items():
            peak, idle = party.peak_memory_bytes, idle_server if name == SERVER else idle_client
            over = None if peak is None else peak - idle  # a client under upload noise tells none
            rows.append([method, name, party.device, peak, over, party.peak_cuda_bytes])
    columns: dict[str, Unit] = {"method": "text", "party": "text", "device": "text", **_PEAKS}
    note = (
        "Resident memory of the whole process over one epoch, with its data, and at the server the "
        "refit head. CUDA's peak is what torch allocated."
    )
    idle_rows: list[list[Value]] = [["client", idle_client], [SERVER, idle_server]]
    idle_note = "Imports done, with no weights or data."
    return bench.write(
        "memory",
        "Peak memory",
        [
            BenchTable.build("Peak memory by party", note, columns, rows, ["over idle"]),
            BenchTable.build(
                "Idle processes", idle_note, {"party": "text", "peak": "bytes"}, idle_rows
            ),
        ],
    )


def measure_backbone(bench: BenchRunner, methods: Sequence[str], steps: int) -> Benchmark:
    """Of the first client that has a backbone: beside inference and first order, and its time."""
    config = bench.config
    client = next(name for name in config.client_names if config.client(name).encoder in BACKBONES)
    found = {}
    for title, settings in _variants(methods, client, config.client(client).tune):
        bench.announce(f"measuring {title}")
        found[title] = run = probe_client(bench, client, settings, steps, timed=title == _OURS)
        run["over"] = run["peak_memory_bytes"] - _idle_memory(run["libraries"])
        bench.announce(f"  {size(run['over'])} over idle")
    used = {title: max(run["peak_cuda_bytes"] or run["over"], 1) for title, run in found.items()}
    rows: list[list[Value]] = []
    for title, run in found.items():
        rival = _OURS in used and title not in (_INFERENCE, _OURS)
        saved = 1 - used[_OURS] / used[title] if rival else None
        amounts = (run[key] for key in ("peak_memory_bytes", "over", "peak_cuda_bytes"))
        rows.append([title, *amounts, used[title] / used[_INFERENCE], saved])
    columns: dict[str, Unit] = {"client": "text", **_PEAKS}
    columns |= {"against inference": "ratio", "dpzv saves": "fraction"}
    note = (
        f"Resident memory of a fresh process in which {client!r} reads its data, takes steps "
        f"({steps}) and writes checkpoints. Its server is scripted. Idle is a process that has "
        f"only run `import {found[_INFERENCE]['libraries']}`. Inference is the frozen control, in "
        "the same micro-batches. On a GPU the last two columns compare CUDA's peaks."
    )
    tables = [BenchTable.build("A client's peak memory", note, columns, rows, ["over idle"])]
    if _OURS in found:
        tables.append(_step_time(found[_OURS], steps))
    return bench.write("memory", "Peak memory", tables)


def _variants(
    methods: Sequence[str], client: str, tune: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    yield _INFERENCE, {"method": "frozen", "train.recompute": True}
    tunings: dict[str, dict[str, Any]] = {"": {}}
    if tune != "lora":
        tunings[", LoRA"] = {f"clients.{client}.tune": "lora"}
    for method in methods:
        if (
            is_external(method)
            or tune == "head"
            or not issubclass(method_class(method), FirstOrder)
        ):
            yield method, {"method": method, "train.recompute": False}
            continue
        for name, tuning in tunings.items():
            for batch, recompute in ("whole batch", False), ("micro-batches", True):
                settings = {"train.optimizer": "adamw", "train.recompute": recompute}
                yield f"{method}, AdamW{name}, {batch}", {"method": method} | settings | tuning


def probe_client(
    bench: BenchRunner, client: str, settings: Mapping[str, Any], steps: int, timed: bool
) -> dict[str, Any]:
    # No server answers, so no noise need be planned.
    fixed = {"privacy.epsilon": math.inf, "train.steps": steps, "train.epochs": steps}
    config = bench.variant({**fixed, **settings})
    with bench.scratch() as folder:
        job = {"config": to_toml(config), "client": client, "out": str(folder)}
        return measure_in_child(
            "dpzv.benchmarks.probe",
            job | {"steps": steps, "timed": timed},
            f"client {client!r} under {dict(settings)}",
            config.network.timeout,
        )


def _step_time(run: Mapping[str, Any], steps: int) -> BenchTable:
    return BenchTable.build(
        "A step of dpzv, against one forward pass",
        f"Medians of {steps}, on {run['rows']} rows in the same micro-batches. A step is every "
        "perturbed pass and the update. On a CPU, these are one thread's processor seconds.",
        {"step": "seconds", "forward pass": "seconds", "ratio": "ratio"},
        [[run["step"], run["forward"], run["step"] / run["forward"]]],
    )
