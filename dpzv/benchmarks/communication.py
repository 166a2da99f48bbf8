"""Bytes up and down: for a step, for a run, and to reach a target score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dpzv.benchmarks.runs import Bench, Cell, clients_of, table
from dpzv.benchmarks.sockets import count_on_sockets
from dpzv.config import SERVER
from dpzv.vertical.open.methods import method_class

_Result = Mapping[str, Any]
_HEADS = {"private": "validation", "refit": "validation_refit"}
_FEWEST_EPOCHS = 0.25


@dataclass(frozen=True)
class Link:
    bits_per_second: float
    round_trip: float

    def seconds(self, result: _Result) -> float:
        """The busiest client's time on its own link: a round trip a step, and two more uploads."""
        seconds: float = max(
            8 * (party["bytes_sent"] + party["bytes_received"]) / self.bits_per_second
            + (party["steps"] + 2) * self.round_trip
            for party in clients_of(result)
        )
        return seconds


def measure_communication(
    bench: Bench, methods: Sequence[str], directions: Sequence[int], target: float, link: Link
) -> dict[str, Any]:
    variants: list[dict[str, Any]] = [{"method": method} for method in methods]
    variants += [{"method": "dpzv", "train.directions": count} for count in directions]
    costs, reached = [], []
    for settings in variants:
        runs = _ladder(bench, settings | {"network.transport": "memory"}, target)
        costs.append(_costs(runs[0], link))
        reached += [_cheapest(runs, head, target, link) for head in _HEADS]
    named = {"method": "text", "K": "text"}
    network = f"{link.bits_per_second / 1e6:g} Mbit/s and {link.round_trip * 1e3:g} ms a round trip"
    cost_table = table(
        "A run at the method's default length",
        f"Steps are per client, totals over all clients, in {bench.config.train.codec}. "
        f"Totals include the cache fill and the last upload, but not evaluation. Time is the "
        f"network's alone, at {network}.",
        named
        | dict.fromkeys(("up a step", "down a step", "up in all", "down in all"), "bytes")
        | {"time": "seconds", "private head": "fraction", "refit head": "fraction"},
        costs,
        ["up in all", "down in all"],
    )
    target_table = table(
        f"Bytes to reach a validation score of {target:.1%}",
        "The score is accuracy, or R² for a regression. A run is halved for as long as a head "
        "still reaches the target. Each length is a whole run with its own plan for the same ε.",
        named
        | {"head": "text", "epochs": "count", "score": "fraction", "bytes": "bytes"}
        | {"time": "seconds"},
        reached,
        ["bytes"],
    )
    return bench.write("communication", "Communication", [cost_table, target_table, _kernel(bench)])


def _score(result: _Result, head: str) -> float:
    figures = result[_HEADS[head]]
    return float(figures.get("accuracy") or figures.get("r2") or 0.0)


def _epochs(result: _Result) -> float:
    schedule = result["plan"]["schedule"]
    return float(schedule["steps"] / schedule["batches"])


def _total(result: _Result) -> int:
    server = result["parties"][SERVER]
    return int(server["bytes_sent"] + server["bytes_received"])


def _name(result: _Result) -> list[Cell]:
    method = method_class(result["method"])
    scalars = _epochs(result) and not method.replies_by_row
    return [result["method"], str(result["plan"]["directions"]) if scalars else ""]


def _ladder(bench: Bench, settings: dict[str, Any], target: float) -> list[_Result]:
    runs: list[_Result] = [bench.run(settings)]
    while max(_score(runs[-1], head) for head in _HEADS) >= target:
        epochs = _epochs(runs[-1])
        # Part of an epoch costs as much privacy as a whole one, so lengths above 1 stay whole.
        shorter = epochs // 2 if epochs >= 2 else epochs / 2
        if shorter < _FEWEST_EPOCHS or runs[-1]["plan"]["schedule"]["steps"] == 1:
            break
        runs.append(bench.run(settings | {"train.epochs": shorter}))
    return runs


def _costs(result: _Result, link: Link) -> list[Cell]:
    clients, server = clients_of(result), result["parties"][SERVER]
    steps = sum(party["steps"] for party in clients)
    each = [
        sum(party[f"step_bytes_{side}"] for party in clients) / steps if steps else None
        for side in ("sent", "received")
    ]
    totals = server["bytes_received"], server["bytes_sent"], link.seconds(result)
    return [*_name(result), *each, *totals, *(_score(result, head) for head in _HEADS)]


def _cheapest(runs: Sequence[_Result], head: str, target: float, link: Link) -> list[Cell]:
    good = [result for result in runs if _score(result, head) >= target]
    if not good:
        best = max(runs, key=lambda result: _score(result, head))
        return [*_name(best), head, _epochs(best), _score(best, head), "not reached", None]
    best = min(good, key=_total)
    return [*_name(best), head, _epochs(best), _score(best, head), _total(best), link.seconds(best)]


def _kernel(bench: Bench) -> dict[str, Any]:
    bench.announce("counting one epoch on real sockets")
    with bench.scratch() as folder:
        ours, kernel = count_on_sockets(bench.variant({"train.epochs": 1}), folder)
    rows: list[list[Cell]] = [
        [side, counted, seen or None, seen / counted or None]
        for side, counted, seen in zip(("up", "down"), ours, kernel, strict=True)
    ]
    return table(
        "Our counts against the kernel's",
        "One epoch over gRPC on loopback, set-up and evaluation included. The kernel's TCP_INFO "
        "also counts HTTP/2's headers, window updates and pings. It is read on Linux only.",
        {"direction": "text", "counted": "bytes", "kernel": "bytes", "kernel / counted": "ratio"},
        rows,
    )
