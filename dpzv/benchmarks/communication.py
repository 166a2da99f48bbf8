"""Bytes up and down: for a step, for a run, and to reach a target score."""

import itertools
import os
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpzv.benchmarks.runner import BenchRunner, clients_of
from dpzv.config import SERVER, Config
from dpzv.config.methods import SEALED, is_external
from dpzv.runs.bench_results import Benchmark, BenchTable, Unit, Value
from dpzv.runs.results import OpenPlan, VerticalResult
from dpzv.transport.channel import Address
from dpzv.transport.grpc_client import run_client
from dpzv.transport.messages import Caller, Conversation
from dpzv.vertical import serve
from dpzv.vertical.in_memory import open_parties
from dpzv.vertical.open.methods import method_class
from dpzv.vertical.open.methods.vafl import Vafl

_HEADS = ("private", "refit")
_FEWEST_EPOCHS = 0.25
_BYTES_RECEIVED = struct.Struct("128xQ")  # tcpi_bytes_received in Linux's struct tcp_info
_COST_COLUMNS: dict[str, Unit] = {
    "method": "text",
    "K": "text",
    "up a step": "bytes",
    "down a step": "bytes",
    "up in all": "bytes",
    "down in all": "bytes",
    "time": "seconds",
    "private head": "fraction",
    "refit head": "fraction",
}
_SMALL_CODECS = ("int4", "int2")
_CODEC_COLUMNS: dict[str, Unit] = {
    "method": "text",
    "K": "text",
    "codec": "text",
    "up in all": "bytes",
    "down in all": "bytes",
    "private head": "fraction",
    "refit head": "fraction",
}
_TARGET_COLUMNS: dict[str, Unit] = {
    "method": "text",
    "K": "text",
    "head": "text",
    "epochs": "count",
    "score": "fraction",
    "bytes": "bytes",
    "time": "seconds",
}


@dataclass(frozen=True)
class Link:
    """A client's connection to the server."""

    bits_per_second: float
    round_trip: float

    def seconds(self, result: VerticalResult) -> float:
        """The busiest client's time on its own link: a round trip a step, and two more uploads."""
        return max(
            8 * (party.bytes_sent + party.bytes_received) / self.bits_per_second
            + (party.steps + 2) * self.round_trip
            for party in clients_of(result)
        )


def measure_communication(
    bench: BenchRunner, methods: Sequence[str], directions: Sequence[int], target: float, link: Link
) -> Benchmark:
    variants: list[dict[str, Any]] = [{"method": method} for method in methods]
    variants += [{"method": "dpzv", "train.directions": count} for count in directions]
    costs, reached = [], []
    for settings in variants:
        runs = _halving_runs(bench, settings | {"network.transport": "memory"}, target)
        costs.append(_costs(runs[0], link))
        reached += [_cheapest(runs, head, target, link) for head in _HEADS]
    network = f"{link.bits_per_second / 1e6:g} Mbit/s and {link.round_trip * 1e3:g} ms a round trip"
    codec = bench.config.train.codec or "each method's default codec"
    cost_table = BenchTable.build(
        "A run at the method's default length",
        f"Steps are per client, totals over all clients, in {codec}. "
        f"Totals include the cache fill and the last upload, but not evaluation. Time is the "
        f"network's alone, at {network}.",
        _COST_COLUMNS,
        costs,
        ["up in all", "down in all"],
    )
    target_table = BenchTable.build(
        f"Bytes to reach a validation score of {target:.1%}",
        "The score is accuracy, or R² for a regression. A run is halved for as long as a head "
        "still reaches the target. Each length is a whole run with its own plan for the same ε.",
        _TARGET_COLUMNS,
        reached,
        ["bytes"],
    )
    tables = [cost_table, target_table, _kernel(bench)]
    if open_methods := [method for method in methods if method != SEALED]:
        tables.append(_codecs(bench, open_methods))
    return bench.write("communication", "Communication", tables)


def _score(result: VerticalResult, head: str) -> float:
    figures = result.validation_refit if head == "refit" else result.validation
    return float(figures.get("accuracy") or figures.get("r2") or 0.0)


def _epochs(result: VerticalResult) -> float | None:
    """None for sealed training, which has rounds and no epochs."""
    plan = result.plan
    return plan.schedule.steps / plan.schedule.batches if isinstance(plan, OpenPlan) else None


def _total(result: VerticalResult) -> int:
    server = result.parties[SERVER]
    return server.bytes_sent + server.bytes_received


def _name(result: VerticalResult) -> list[Value]:
    """The method, and K unless it replies with each row's gradient, as VAFL and its kin do."""
    plan, steps = result.plan, _epochs(result)
    if not (isinstance(plan, OpenPlan) and steps):
        return [result.method, ""]
    by_row = not is_external(result.method) and issubclass(method_class(result.method), Vafl)
    return [result.method, "" if by_row else str(plan.directions)]


def _halving_runs(
    bench: BenchRunner, settings: dict[str, Any], target: float
) -> list[VerticalResult]:
    """A whole run, and ever shorter ones until no head reaches the target."""
    runs = [bench.run(settings)]
    while max(_score(runs[-1], head) for head in _HEADS) >= target:
        plan = runs[-1].plan
        if not isinstance(plan, OpenPlan):
            break
        epochs = plan.schedule.steps / plan.schedule.batches
        # Part of an epoch costs as much privacy as a whole one, so lengths above 1 stay whole.
        shorter = epochs // 2 if epochs >= 2 else epochs / 2
        if shorter < _FEWEST_EPOCHS or plan.schedule.steps == 1:
            break
        runs.append(bench.run(settings | {"train.epochs": shorter}))
    return runs


def _costs(result: VerticalResult, link: Link) -> list[Value]:
    clients, server = clients_of(result), result.parties[SERVER]
    steps = sum(party.steps for party in clients)
    up, down = sum(c.step_bytes_sent for c in clients), sum(c.step_bytes_received for c in clients)
    each = (up / steps, down / steps) if up else (None, None)
    totals = server.bytes_received, server.bytes_sent, link.seconds(result)
    return [*_name(result), *each, *totals, *(_score(result, head) for head in _HEADS)]


def _cheapest(runs: Sequence[VerticalResult], head: str, target: float, link: Link) -> list[Value]:
    good = [result for result in runs if _score(result, head) >= target]
    if not good:
        best = max(runs, key=lambda result: _score(result, head))
        return [*_name(best), head, _epochs(best), _score(best, head), "not reached", None]
    best = min(good, key=_total)
    return [*_name(best), head, _epochs(best), _score(best, head), _total(best), link.seconds(best)]


def _codecs(bench: BenchRunner, methods: Sequence[str]) -> BenchTable:
    rows: list[list[Value]] = []
    for method, codec in itertools.product(methods, _SMALL_CODECS):
        result = bench.run({"method": method, "train.codec": codec, "network.transport": "memory"})
        server, scores = result.parties[SERVER], (_score(result, head) for head in _HEADS)
        rows.append([*_name(result), codec, server.bytes_received, server.bytes_sent, *scores])
    return BenchTable.build(
        "Every method under the same small codecs",
        "Runs of the default length. These codecs also round the replies of a method that sends "
        "a gradient for each row.",
        _CODEC_COLUMNS,
        rows,
        ["up in all", "down in all"],
    )


def _kernel(bench: BenchRunner) -> BenchTable:
    bench.announce("counting one epoch on real sockets")
    with bench.scratch() as folder:
        ours, kernel = _count_on_sockets(bench.variant({"train.epochs": 1}), folder)
    rows: list[list[Value]] = [
        [side, counted, seen or None, seen / counted or None]
        for side, counted, seen in zip(("up", "down"), ours, kernel, strict=True)
    ]
    return BenchTable.build(
        "Our counts against the kernel's",
        "One epoch over gRPC on loopback, set-up and evaluation included. The kernel's TCP_INFO "
        "also counts HTTP/2's headers, window updates and pings. It is read on Linux only.",
        {"direction": "text", "counted": "bytes", "kernel": "bytes", "kernel / counted": "ratio"},
        rows,
    )


class _Staying:
    """A client that keeps its socket open at the end, until all have been read."""

    def __init__(self, caller: Caller, barrier: threading.Barrier) -> None:
        self.name, self.limit = caller.name, caller.limit
        self._caller = caller
        self._barrier = barrier

    def converse(self) -> Conversation:
        yield from self._caller.converse()
        self._barrier.wait()


def _count_on_sockets(config: Config, out: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """(up, down) by our count, and by the kernel's. Every party is a thread of this process."""
    names, timeout, kernel = config.client_names, config.network.timeout, []
    with (
        open_parties(config, out) as (server, clients),
        ThreadPoolExecutor(len(names)) as pool,
        serve.listening(server, names, server.traffic, Address("127.0.0.1", 0), None) as listener,
    ):
        port = listener.address.port
        barrier = threading.Barrier(len(names), lambda: kernel.append(_received(port)), timeout)
        dialling = [
            pool.submit(
                run_client,
                _Staying(client, barrier),
                listener.address,
                None,
                5,
                False,
                lambda: False,
            )
            for client in clients
        ]
        serve.wait_for_clients(listener, server, timeout)
        for client in dialling:
            client.result(timeout)
    up, down = (
        sum(c.total() for c in side.values()) for side in (server.traffic.up, server.traffic.down)
    )
    return (up, down), kernel[0]


def _received(port: int) -> tuple[int, int]:
    """What this process's sockets have received at the server's port, and from it."""
    totals = [0, 0]
    if sys.platform == "linux":
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with (
                suppress(OSError),
                socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as s,
            ):
                info = s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                ports = s.getsockname()[1], s.getpeername()[1]
                if port in ports:
                    totals[ports.index(port)] += _BYTES_RECEIVED.unpack(info)[0]
    return totals[0], totals[1]
