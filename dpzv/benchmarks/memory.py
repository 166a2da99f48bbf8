"""Each party's peak memory, in a fresh process."""

import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from dpzv.benchmarks.runs import Bench, Cell, table
from dpzv.config import SERVER

_IDLE = "import {}; from dpzv.runs.process import peak_memory; print(peak_memory())"
_CLIENT_IMPORTS = "dpzv.vertical.deployment, dpzv.vertical.client, dpzv.transport.grpc_client"
_SERVER_IMPORTS = "dpzv.vertical.deployment, dpzv.vertical.server, dpzv.vertical.serve"


def idle_memory(imports: str) -> int:
    """The peak of a process that has done a party's imports, and holds no weights or data."""
    command = [sys.executable, "-c", _IDLE.format(imports)]
    return int(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)


def measure_memory(bench: Bench, methods: Sequence[str]) -> dict[str, Any]:
    idle_client, idle_server = idle_memory(_CLIENT_IMPORTS), idle_memory(_SERVER_IMPORTS)
    # A step's memory does not depend on how many steps there are.
    short = {"network.transport": "grpc", "train.epochs": min(bench.config.train.epochs or 1, 1)}
    rows: list[list[Cell]] = []
    for method in methods:
        for name, party in bench.run({"method": method} | short)["parties"].items():
            peak, idle = party["peak_memory_bytes"], idle_server if name == SERVER else idle_client
            over = None if peak is None else peak - idle  # a client under upload noise tells none
            rows.append([method, name, party["device"], peak, over, party["peak_cuda_bytes"]])
    columns = dict.fromkeys(("method", "party", "device"), "text")
    columns |= dict.fromkeys(("peak", "over idle", "CUDA peak"), "bytes")
    note = (
        "Resident memory of the whole process over one epoch, with its data, and at the server the "
        "refit head. CUDA's peak is what torch allocated."
    )
    idle_rows: list[list[Cell]] = [["client", idle_client], [SERVER, idle_server]]
    idle_note = "Imports done, with no weights or data."
    return bench.write(
        "memory",
        "Peak memory",
        [
            table("Peak memory by party", note, columns, rows, ["over idle"]),
            table("Idle processes", idle_note, {"party": "text", "peak": "bytes"}, idle_rows),
        ],
    )
